# Builds the extension. For pip it installs that; otherwise it assembles an importable package in
# the build folder, with links to the sources.

set(package "${PROJECT_BINARY_DIR}/python/gradwire")

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
Python_add_library(gradwire_python MODULE WITH_SOABI ${binding_sources})
target_link_libraries(gradwire_python PRIVATE gradwire_core Libtorch::python)
target_link_options(gradwire_python PRIVATE LINKER:--exclude-libs,ALL)
precompile_torch(gradwire_python <pybind11/pybind11.h>)
unity_build(gradwire_python)
set_target_properties(gradwire_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY "${package}")

# The bindings share objects with torch, so its own pybind11 comes first.
get_target_property(torch_includes Libtorch::core INTERFACE_INCLUDE_DIRECTORIES)
find_file(torch_pybind11 pybind11/pybind11.h PATHS ${torch_includes} NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_pybind11)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import pybind11; print(pybind11.get_include())"
    OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT pybind11_include)
    message(FATAL_ERROR "This torch has no headers of pybind11. Run: pip install pybind11")
  endif()
  target_include_directories(gradwire_python SYSTEM PRIVATE "${pybind11_include}")
endif()

file(CONFIGURE OUTPUT "${package}/_built_for.py" CONTENT "TORCH_SERIES = \"${Libtorch_SERIES}\"\n")

if(SKBUILD)
  # Importing torch first loads its libraries, so the installed extension needs no search path.
  install(TARGETS gradwire_python LIBRARY DESTINATION gradwire)
  install(FILES "${package}/_built_for.py" DESTINATION gradwire)
  return()
endif()

file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/gradwire" gradwire/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry IN LISTS entries)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/gradwire/${entry}" "${package}/${entry}" SYMBOLIC)
endforeach()
# Links to sources that have since moved.
file(GLOB links "${package}/*")
foreach(link IN LISTS links)
  if(NOT EXISTS "${link}")
    file(REMOVE "${link}")
  endif()
endforeach()
