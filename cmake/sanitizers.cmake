# Instruments the library and all that links it. The make targets sanitize, tsan and fuzz use this.
set(BALUN_SANITIZE "" CACHE STRING "As in -fsanitize=, such as address,undefined")
if(BALUN_SANITIZE)
  # The lowest level that keeps variables in registers: checks make optimising slow.
  set(CMAKE_C_FLAGS_RELEASE "-Og -g1 -fno-omit-frame-pointer")
  target_compile_options(balun_core PUBLIC -fsanitize=${BALUN_SANITIZE} -fno-sanitize-recover=all)
  # But for the interpreter, where the tests spend their time.
  set_property(SOURCE src/ir/interpret.c src/ir/evaluate.c src/ir/dtype.c src/ir/shape.c
               APPEND PROPERTY COMPILE_OPTIONS -O2)
  add_link_options(-fsanitize=${BALUN_SANITIZE})
endif()
if(BALUN_SANITIZE MATCHES undefined)
  target_compile_options(balun_core PUBLIC -fsanitize=float-cast-overflow) # GCC leaves it out.
endif()
if(BALUN_SANITIZE MATCHES address)
  target_compile_definitions(balun_core PUBLIC __SANITIZE_ADDRESS__) # Clang leaves it out.
endif()
