# One library stands in for both the CUDA driver and NVRTC: see docs/simulator.md.
find_program(BALUN_SIMULATOR_COMPILER NAMES g++ c++ clang++)

set(versioned ptx.cuh instructions.h nvrtc.c)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${versioned})
set(version "")
foreach(file IN LISTS versioned)
  file(READ ${file} text)
  string(SHA1 version "${version}${text}")
endforeach()
string(SUBSTRING ${version} 0 7 version)

# Its own copy, kept out of the compile commands: clang-tidy misreads a file that it sees twice.
file(GLOB base_sources ${PROJECT_SOURCE_DIR}/src/base/*.c)
add_library(balun_simulator_base OBJECT ${base_sources})
set_target_properties(balun_simulator_base PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(balun_simulator_base PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                       ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(balun_simulator_base PUBLIC _GNU_SOURCE)

add_library(balun_simulator SHARED driver.c memory.c nvrtc.c synchronise.c tensor_cores.c threads.c)
set_target_properties(balun_simulator PROPERTIES C_VISIBILITY_PRESET default)
target_link_libraries(balun_simulator PRIVATE balun_simulator_base)
set_property(SOURCE nvrtc.c PROPERTY COMPILE_DEFINITIONS
             SIMULATOR_VERSION=0x${version}
             SIMULATOR_COMPILER="${BALUN_SIMULATOR_COMPILER}"
             SIMULATOR_HEADER="${CMAKE_CURRENT_SOURCE_DIR}/ptx.cuh"
             SIMULATOR_LIBRARY="$<TARGET_FILE:balun_simulator>")
# It runs only where it was built, and most of its time goes to the tensor cores' arithmetic.
target_compile_options(balun_simulator PRIVATE -O3 -march=native -fno-trapping-math
                                               -fno-semantic-interposition)
# Its copy of src/base must not bind to the one in the library under test.
target_link_options(balun_simulator PRIVATE -Wl,-Bsymbolic)
target_link_libraries(balun_simulator PRIVATE m ${CMAKE_DL_LIBS} Threads::Threads)
