# Defines the targets Libtorch::core (c10 and torch_cpu) and, if torch has it, Libtorch::python.
# Sets Libtorch_SERIES, such as 2.14, and Libtorch_FOLDERS, where it looked.
#
# Looks in TORCH_ROOT, a folder with include/ and lib/, else in Libtorch_FOLDERS, else asks Python
# where its torch is. Torch's own package file is not used: with pip's default wheel it demands a
# CUDA toolkit.

set(TORCH_ROOT "$ENV{TORCH_ROOT}" CACHE PATH "A libtorch, or the folder of the torch package")

function(find_libtorch)
  set(folders ${Libtorch_FOLDERS})
  if(TORCH_ROOT)
    set(folders "${TORCH_ROOT}")
  elseif(NOT folders)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(NOT package)
      set(Libtorch_FAILURE "${Python_EXECUTABLE} has no torch. Install it, or set TORCH_ROOT." PARENT_SCOPE)
      return()
    endif()
    # conda keeps the headers and most libraries in the environment's prefix.
    get_filename_component(prefix "${package}/../../../.." ABSOLUTE)
    set(folders "${package}" "${prefix}")
  endif()

  set(where PATHS ${folders} NO_DEFAULT_PATH NO_CACHE)
  find_path(libtorch_include torch/csrc/autograd/engine.h PATH_SUFFIXES include ${where})
  find_library(libtorch_c10 c10 PATH_SUFFIXES lib ${where})
  find_library(libtorch_cpu torch_cpu PATH_SUFFIXES lib ${where})
  find_library(libtorch_python torch_python PATH_SUFFIXES lib ${where})
  if(NOT libtorch_include OR NOT libtorch_c10 OR NOT libtorch_cpu)
    list(GET folders 0 folder)
    set(Libtorch_FAILURE "There is no libtorch in ${folder}. Set TORCH_ROOT to a folder with its include/ and lib/."
        PARENT_SCOPE)
    return()
  endif()

  set(api_include "${libtorch_include}/torch/csrc/api/include")
  find_file(libtorch_version_file version.h REQUIRED NO_DEFAULT_PATH NO_CACHE
            PATHS "${libtorch_include}/torch/headeronly" "${api_include}/torch")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${libtorch_version_file}")
  file(STRINGS "${libtorch_version_file}" numbers REGEX "^#define TORCH_VERSION_M(AJ|IN)OR ")
  string(REGEX MATCHALL "[0-9]+" numbers "${numbers}")
  list(JOIN numbers . series)
  set(Libtorch_SERIES "${series}" PARENT_SCOPE)
  set(Libtorch_FOLDERS "${folders}" PARENT_SCOPE)
  if(TARGET Libtorch::core)
    return()
  endif()

  # conda's package has only links. A library finds those that it needs beside its real file.
  foreach(library IN ITEMS libtorch_c10 libtorch_cpu libtorch_python)
    if(IS_SYMLINK "${${library}}")
      file(REAL_PATH "${${library}}" ${library})
    endif()
  endforeach()
  add_library(Libtorch::core INTERFACE IMPORTED)
  target_include_directories(Libtorch::core INTERFACE "${libtorch_include}" "${api_include}")
  target_link_libraries(Libtorch::core INTERFACE "${libtorch_c10}" "${libtorch_cpu}")
  # conda's torch needs the libstdc++ beside it, which is often newer than the compiler's.
  get_filename_component(beside "${libtorch_cpu}" DIRECTORY)
  if(EXISTS "${beside}/libstdc++.so.6")
    target_link_libraries(Libtorch::core INTERFACE "${beside}/libstdc++.so.6")
  endif()
  if(libtorch_python)
    add_library(Libtorch::python INTERFACE IMPORTED)
    target_link_libraries(Libtorch::python INTERFACE Libtorch::core "${libtorch_python}")
  endif()
endfunction()

unset(Libtorch_SERIES)
find_libtorch()
include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(Libtorch
  REQUIRED_VARS Libtorch_SERIES REASON_FAILURE_MESSAGE "${Libtorch_FAILURE}")
