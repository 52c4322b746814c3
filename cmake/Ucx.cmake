# UCX is loaded at run time, by a worker that asks for it, so the build needs only its headers.
if(NOT GRADWIRE_UCX)
  message(STATUS "Building without UCX: GRADWIRE_UCX is off")
  return()
endif()

find_path(UCX_INCLUDE ucp/api/ucp.h DOC "UCX 1.13 or later (Debian: libucx-dev)")
if(NOT UCX_INCLUDE)
  message(STATUS "Building without UCX: its headers were not found")
  # Whoever installs them later only has to build again.
  foreach(folder IN LISTS CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    file(GLOB awaited CONFIGURE_DEPENDS "${folder}/ucp/api/ucp.h")
  endforeach()
  return()
endif()

set(ucx_version_file "${UCX_INCLUDE}/ucp/api/ucp_version.h")
if(NOT EXISTS "${ucx_version_file}")
  message(FATAL_ERROR "UCX_INCLUDE is ${UCX_INCLUDE}, which has no ucp/api/ucp_version.h. "
                      "Name another folder, or set GRADWIRE_UCX to OFF.")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${ucx_version_file}")
file(STRINGS "${ucx_version_file}" ucx_minor REGEX "define UCP_API_MINOR")
string(REGEX MATCH "[0-9]+" ucx_minor "${ucx_minor}")
if(ucx_minor LESS 13)
  message(STATUS "Building without UCX: ${UCX_INCLUDE} has 1.${ucx_minor}, and it takes 1.13")
  return()
endif()

target_compile_definitions(gradwire_network PRIVATE GRADWIRE_UCX)
target_include_directories(gradwire_network SYSTEM PRIVATE "${UCX_INCLUDE}")
