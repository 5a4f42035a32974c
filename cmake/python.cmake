# The extension module, and a package in <build>/python that PYTHONPATH can name in place of an
# installed one: it needs no network, and follows edits to python/ without a rebuild.
if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

set(staged ${PROJECT_BINARY_DIR}/python)
file(GLOB extension_sources CONFIGURE_DEPENDS python/extension/*.c)
Python_add_library(balun_extension MODULE ${extension_sources})
target_link_libraries(balun_extension PRIVATE balun_core)
target_compile_definitions(balun_extension PRIVATE Py_LIMITED_API=0x030A0000)
set_target_properties(balun_extension PROPERTIES OUTPUT_NAME _core SUFFIX .abi3.so
                                                 LIBRARY_OUTPUT_DIRECTORY ${staged}/balun)

if(SKBUILD)
  install(TARGETS balun_extension LIBRARY DESTINATION balun)
  return()
endif()

file(CONFIGURE OUTPUT ${staged}/balun/__init__.py CONTENT [[
"""Loads the package from the source tree, with the extension module from this folder."""

import importlib.util
import sys

source = "@PROJECT_SOURCE_DIR@/python/balun"
spec = importlib.util.spec_from_file_location(
    __name__, f"{source}/__init__.py", submodule_search_locations=[source, *__path__]
)
sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
]])

set(metadata ${staged}/balun-${PROJECT_VERSION}.dist-info)
file(CONFIGURE OUTPUT ${metadata}/METADATA CONTENT [[
Metadata-Version: 2.1
Name: balun
Version: @PROJECT_VERSION@
]])
file(CONFIGURE OUTPUT ${metadata}/entry_points.txt CONTENT [[
[torch_dynamo_backends]
balun = balun.backend:backend

[console_scripts]
balun = balun.tools.cli:main
]])

file(CONFIGURE OUTPUT bin/balun @ONLY CONTENT [[
#!/bin/sh
PYTHONPATH='@staged@'${PYTHONPATH:+:$PYTHONPATH} exec '@Python_EXECUTABLE@' -m balun "$@"
]])
file(CHMOD ${PROJECT_BINARY_DIR}/bin/balun PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE
     GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
