# Finds what the build needs. Whoever comes through pip sees only these errors, so they say what to do.

if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  message(FATAL_ERROR "gradwire runs only on Linux, not on ${CMAKE_SYSTEM_NAME}.")
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "gradwire needs g++ 12 or later, not ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Install one, and name it with CXX=.")
endif()

if(GRADWIRE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

find_package(Libtorch REQUIRED)
file(READ "${PROJECT_SOURCE_DIR}/pyproject.toml" pyproject)
string(REGEX MATCH "torch>=([0-9.]+),<([0-9.]+)" supported_torch "${pyproject}")
if(Libtorch_SERIES VERSION_LESS CMAKE_MATCH_1 OR NOT Libtorch_SERIES VERSION_LESS CMAKE_MATCH_2)
  list(GET Libtorch_FOLDERS 0 folder)
  message(FATAL_ERROR "gradwire needs ${supported_torch}, and ${folder} has ${Libtorch_SERIES}.")
endif()

# What lies beside torch, as conda's OpenSSL does, hides the system's when compiling and running.
list(APPEND CMAKE_PREFIX_PATH ${Libtorch_FOLDERS})

find_package(Threads REQUIRED)
# A process has one libssl.so.3, and Python may have loaded the system's first. So an OpenSSL that
# the user names is linked in, where it has static libraries.
find_library(own_openssl libssl.a PATHS ${OPENSSL_ROOT_DIR} ENV OPENSSL_ROOT_DIR
  PATH_SUFFIXES lib lib64 NO_DEFAULT_PATH NO_CACHE)
if(own_openssl)
  set(OPENSSL_USE_STATIC_LIBS ON)
endif()
find_package(OpenSSL 3)
find_path(ASIO_INCLUDE asio/io_context.hpp DOC "The headers of standalone Asio")
find_path(MSGPACK_INCLUDE msgpack.hpp DOC "The headers of msgpack-cxx")

set(missing "")
if(NOT OpenSSL_FOUND)
  list(APPEND missing "OpenSSL 3")
endif()
if(NOT ASIO_INCLUDE)
  list(APPEND missing Asio)
endif()
if(NOT MSGPACK_INCLUDE)
  list(APPEND missing msgpack-cxx)
endif()
if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR "gradwire needs the headers of ${missing}. Install them with one of:\n"
                      "  apt install libssl-dev libasio-dev libmsgpack-cxx-dev\n"
                      "  conda install -c conda-forge openssl asio msgpack-cxx\n"
                      "If they are in a folder of your own, name it in CMAKE_PREFIX_PATH.")
endif()

if(OPENSSL_VERSION VERSION_LESS 3.1)
  message(STATUS "OpenSSL ${OPENSSL_VERSION} encrypts at under half the speed of 3.1 on CPUs with "
                 "VAES. See \"A faster cipher\" in docs/guide/installing.md.")
endif()
