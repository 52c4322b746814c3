# Halves the time to compile a file that includes torch, and caches the result.

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these, ccache caches nothing that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros "${CCACHE}")
endif()

# Precompiles torch's Tensor and the given headers for a target.
function(precompile_torch target)
  target_precompile_headers(${target} PRIVATE ${ARGN} <ATen/core/Tensor.h> <condition_variable>)
  target_compile_options(${target} PRIVATE
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endfunction()
