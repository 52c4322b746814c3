# Halves the time to compile a file that includes torch, and caches the result.

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # The first lets ccache keep what uses a precompiled header. The second lets clones share results.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros
      "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${CCACHE}")
endif()

# Precompiles torch's Tensor and the given headers for a target.
function(precompile_torch target)
  target_precompile_headers(${target} PRIVATE ${ARGN} <ATen/core/Tensor.h> <condition_variable>)
  target_compile_options(${target} PRIVATE
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endfunction()
