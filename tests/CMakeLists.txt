# Each c/test_*.c is one executable. The other files in c/ are shared by all of them.
file(GLOB test_sources CONFIGURE_DEPENDS c/test_*.c)
file(GLOB support_sources CONFIGURE_DEPENDS c/*.c)
list(REMOVE_ITEM support_sources ${test_sources})

# The executables carry kernels/ as text, so that they can be copied to a machine with a GPU.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*)
string(REPLACE ";" "," kernel_list "${kernels}")
add_custom_command(
  OUTPUT kernels.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DFILES=${kernel_list}
          -DOUTPUT=kernels.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernels}
  VERBATIM)
set_property(SOURCE kernels.c PROPERTY COMPILE_DEFINITIONS embedded_files=test_kernel_files)

add_library(balun_test_support STATIC ${support_sources} kernels.c)
target_include_directories(balun_test_support PUBLIC c)
target_link_libraries(balun_test_support PUBLIC balun_core)

# The simulator needs a C++ compiler for the machine that runs it. Without it, CUDA's tests skip.
set(simulator "")
if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(simulator)
  add_dependencies(balun_test_support balun_simulator)
  set(simulator $<TARGET_FILE:balun_simulator>)
endif()
set_property(SOURCE c/gpu.c PROPERTY COMPILE_DEFINITIONS SIMULATOR_LIBRARY="${simulator}")

foreach(source IN LISTS test_sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE balun_test_support balun_core)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT
                       BALUN_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache)
endforeach()

# The narrower instruction sets. The one with four lanes also stands in for NEON.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  foreach(target x86-64-v3 x86-64)
    foreach(name test_cpu_convolutions test_cpu_math test_cpu_products test_cpu_templates)
      add_test(NAME ${name}_${target} COMMAND ${name})
      set_property(TEST ${name}_${target} PROPERTY ENVIRONMENT BALUN_CPU_TARGET=${target}
                   BALUN_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache)
    endforeach()
    add_test(NAME test_attention_${target} COMMAND test_attention on_cpu)
    set_property(TEST test_attention_${target} PROPERTY ENVIRONMENT BALUN_CPU_TARGET=${target}
                 BALUN_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache)
  endforeach()
endif()

target_compile_definitions(test_operator_manual PRIVATE
                           OPERATOR_MANUAL="${PROJECT_SOURCE_DIR}/docs/operators.md")

# PyTorch's wheel brings an NVRTC, for machines with no CUDA toolkit.
file(GLOB wheel_nvrtc ${PROJECT_SOURCE_DIR}/.venv/lib/python*/site-packages/nvidia/*/lib/libnvrtc.so.*)
if(wheel_nvrtc)
  list(GET wheel_nvrtc 0 wheel_nvrtc)
  get_filename_component(wheel_libraries ${wheel_nvrtc} DIRECTORY)
  set_property(TEST test_cuda_nvrtc APPEND PROPERTY ENVIRONMENT LD_LIBRARY_PATH=${wheel_libraries})
endif()

add_subdirectory(fuzz)

add_executable(write_kernel_units lint/write_kernel_units.c)
target_link_libraries(write_kernel_units PRIVATE balun_test_support balun_core)

add_executable(print_launches replay/print_launches.c)
target_link_libraries(print_launches PRIVATE balun_test_support balun_core)

# These tests stand between the library and the functions that they name.
function(wrap test)
  list(TRANSFORM ARGN PREPEND LINKER:--wrap=)
  target_link_options(${test} PRIVATE ${ARGN})
endfunction()
wrap(test_scale malloc calloc free compiler_build library_load)
wrap(test_faults openat write statvfs)
wrap(test_allocation malloc calloc posix_memalign free mmap pthread_create posix_spawnp memfd_create
     open openat mkdir write fdopendir scandirat arena_alloc arena_copy arena_grow arena_child
     arena_defer)
