# Defines the targets Libtorch::core (c10 and torch_cpu) and, if torch has it, Libtorch::python.
#
# Looks in TORCH_ROOT, a folder with include/ and lib/, else asks Python where its torch is. Torch's
# own package file is not used: with pip's default wheel it demands a CUDA toolkit.

set(TORCH_ROOT "$ENV{TORCH_ROOT}" CACHE PATH "A libtorch, or the folder of the torch package")

set(torch_roots "${TORCH_ROOT}")
if(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT torch_package)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it, or set TORCH_ROOT.")
  endif()
  # conda keeps the headers and most libraries in the environment's prefix.
  get_filename_component(torch_prefix "${torch_package}/../../../.." ABSOLUTE)
  set(torch_roots "${torch_package}" "${torch_prefix}")
endif()

set(where PATHS ${torch_roots} NO_DEFAULT_PATH NO_CACHE)
find_path(torch_include torch/csrc/autograd/engine.h PATH_SUFFIXES include ${where} REQUIRED)
find_library(torch_c10 c10 PATH_SUFFIXES lib ${where} REQUIRED)
find_library(torch_cpu torch_cpu PATH_SUFFIXES lib ${where} REQUIRED)
find_library(torch_python torch_python PATH_SUFFIXES lib ${where})

add_library(Libtorch::core INTERFACE IMPORTED)
target_include_directories(Libtorch::core INTERFACE
  "${torch_include}" "${torch_include}/torch/csrc/api/include")
target_link_libraries(Libtorch::core INTERFACE "${torch_c10}" "${torch_cpu}")

if(torch_python)
  add_library(Libtorch::python INTERFACE IMPORTED)
  target_link_libraries(Libtorch::python INTERFACE Libtorch::core "${torch_python}")
  # The bindings share objects with torch, so its own pybind11 comes first.
  if(NOT EXISTS "${torch_include}/pybind11/pybind11.h")
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c "import pybind11; print(pybind11.get_include())"
      OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    target_include_directories(Libtorch::python INTERFACE "${pybind11_include}")
  endif()
endif()

set(Libtorch_FOUND TRUE)
