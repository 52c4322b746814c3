# Shortens the build. Parsing torch's headers is most of the work, so they are precompiled, and the
# sources of a folder are compiled together. ccache keeps the results.

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # The first lets ccache keep what uses a precompiled header. The second lets clones share results.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros
      "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${CCACHE}")
endif()

option(GRADWIRE_UNITY "Compile the sources of each folder as one translation unit" ON)

# Precompiles the given headers for a target, with the parts of torch and of the standard library
# that most sources use.
function(precompile_torch target)
  target_precompile_headers(${target} PRIVATE ${ARGN}
    <ATen/core/Tensor.h> <torch/csrc/autograd/engine.h> <condition_variable> <deque> <span>)
  target_compile_options(${target} PRIVATE
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endfunction()

# Makes one translation unit of a target's sources in each folder.
# The names that are local to a file must therefore differ from those of its neighbours.
function(unity_build target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" EXCEPT)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${GRADWIRE_UNITY} UNITY_BUILD_MODE GROUP)
  # GCC takes the sources for headers, in which an anonymous namespace would be a mistake.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  list(REMOVE_ITEM sources "" ${arg_EXCEPT})
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE relative)
    cmake_path(GET relative PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "in_${folder}" group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
