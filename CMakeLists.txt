cmake_minimum_required(VERSION 3.21)
project(balun VERSION 0.1.0 LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
find_package(Threads REQUIRED)

# Kernel templates are compiled at run time, so the library carries them as text.
file(GLOB templates CONFIGURE_DEPENDS src/*/kernels/*.c src/*/kernels/*.h src/*/kernels/*.cu
     src/*/kernels/*.cuh)
string(REPLACE ";" "," template_list "${templates}")
add_custom_command(
  OUTPUT embedded.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -DFILES=${template_list}
          -DOUTPUT=embedded.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${templates} cmake/embed.cmake
  VERBATIM)

file(GLOB sources CONFIGURE_DEPENDS src/*/*.c)
add_library(balun_core OBJECT ${sources} embedded.c)
target_include_directories(balun_core PUBLIC include src)
target_compile_definitions(balun_core PUBLIC _GNU_SOURCE)
target_link_libraries(balun_core PUBLIC m ${CMAKE_DL_LIBS} Threads::Threads)
include(cmake/sanitizers.cmake)

set_property(SOURCE src/model/kernels.c runner/main.c
             PROPERTY COMPILE_DEFINITIONS BALUN_VERSION="${PROJECT_VERSION}")

include(cmake/libraries.cmake)

add_library(balun_npy OBJECT runner/npy.c)
target_link_libraries(balun_npy PRIVATE balun_core)
add_executable(balun-run runner/main.c)
target_link_libraries(balun-run PRIVATE balun_npy balun_core)
set_target_properties(balun-run PROPERTIES RUNTIME_OUTPUT_DIRECTORY bin)
if(SKBUILD)
  install(TARGETS balun-run DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS balun-run)
endif()

option(BALUN_PYTHON "Build the Python package" ${PROJECT_IS_TOP_LEVEL})
if(BALUN_PYTHON)
  include(cmake/python.cmake)
endif()

option(BALUN_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
if(BALUN_TESTS)
  enable_testing()
  add_subdirectory(tests)

  add_executable(example_mlp examples/mlp.c)
  target_link_libraries(example_mlp PRIVATE balun)
  add_executable(example_classify examples/classify.c)
  target_link_libraries(example_classify PRIVATE balun)
  add_test(NAME example_mlp COMMAND example_mlp)
  set_tests_properties(example_mlp PROPERTIES
                       PASS_REGULAR_EXPRESSION [[y = ..4\.5, 7., .0, 1..]]
                       ENVIRONMENT BALUN_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache)
endif()
