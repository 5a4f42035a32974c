# The shared and static libraries, and what `cmake --install` puts beside them.
add_library(balun SHARED)
target_link_libraries(balun PRIVATE balun_core)
# Its threads outlive any dlclose.
target_link_options(balun PRIVATE LINKER:-z,nodelete)

# An archive has no hidden symbols, so it holds one object, in which they have been made local.
add_custom_command(
  OUTPUT balun.o
  COMMAND ${CMAKE_LINKER} -r $<TARGET_OBJECTS:balun_core> -o balun.o
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden balun.o
  DEPENDS balun_core $<TARGET_OBJECTS:balun_core>
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(balun_static STATIC balun.o)
target_link_libraries(balun_static INTERFACE m ${CMAKE_DL_LIBS} pthread)

foreach(library balun balun_static)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME balun LINKER_LANGUAGE C)
  add_library(balun::${library} ALIAS ${library})
endforeach()

# A wheel installs the same files under the environment's prefix. It can hold no links, so there
# the shared library has one name.
if(SKBUILD)
  set(root ${SKBUILD_DATA_DIR}/)
  set(CMAKE_INSTALL_LIBDIR lib)
else()
  set_target_properties(balun PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()
include(GNUInstallDirs)
install(TARGETS balun balun_static DESTINATION ${root}${CMAKE_INSTALL_LIBDIR})
install(FILES include/balun.h DESTINATION ${root}${CMAKE_INSTALL_INCLUDEDIR})

# Both descriptions find the files from where they are themselves, so a prefix can be moved.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/balun.pc.in package/balun.pc @ONLY)
configure_file(cmake/balun-config.cmake.in package/balun-config.cmake @ONLY)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(package/balun-config-version.cmake COMPATIBILITY SameMinorVersion)
set(package ${PROJECT_BINARY_DIR}/package)
install(FILES ${package}/balun.pc DESTINATION ${root}${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES ${package}/balun-config.cmake ${package}/balun-config-version.cmake
        DESTINATION ${root}${CMAKE_INSTALL_LIBDIR}/cmake/balun)
