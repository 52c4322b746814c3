# Assembles an importable package in the build folder: the extension, and links to the sources.

set(package "${PROJECT_BINARY_DIR}/python/gradwire")

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
Python_add_library(gradwire_python MODULE WITH_SOABI ${binding_sources})
target_link_libraries(gradwire_python PRIVATE gradwire gradwire_internal Libtorch::python)
precompile_torch(gradwire_python <pybind11/pybind11.h>)
set_target_properties(gradwire_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY "${package}")

file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/gradwire" gradwire/*)
list(REMOVE_ITEM entries __pycache__)
file(MAKE_DIRECTORY "${package}")
foreach(entry IN LISTS entries)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/gradwire/${entry}" "${package}/${entry}" SYMBOLIC)
endforeach()

# Importing torch first loads its libraries, so the installed extension needs no search path.
install(TARGETS gradwire_python LIBRARY DESTINATION gradwire COMPONENT python)
