# torch's backward nodes keep their saved tensors in fields that only the generated header lists.
# This writes that list for src/torch_internals/saved_fields.cpp, and a copy of the header that leaves out
# the declarations of all operators, which take ten times as long to parse.

get_target_property(torch_includes Libtorch::core INTERFACE_INCLUDE_DIRECTORIES)
find_file(node_header torch/csrc/autograd/generated/Functions.h
  PATHS ${torch_includes} NO_DEFAULT_PATH NO_CACHE REQUIRED)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${node_header}")

file(STRINGS "${node_header}" lines
  REGEX "^struct TORCH_API |^  (SavedVariable|std::vector<SavedVariable>) [A-Za-z0-9_]+;")
set(fields "")
foreach(line IN LISTS lines)
  if(line MATCHES "^struct TORCH_API ([A-Za-z0-9_]+)")
    set(node ${CMAKE_MATCH_1})
  elseif(line MATCHES "SavedVariable>? ([A-Za-z0-9_]+)")
    string(APPEND fields "GRADWIRE_SAVED_FIELD(${node}, ${CMAKE_MATCH_1})\n")
  endif()
endforeach()
if(NOT fields MATCHES "AddmmBackward0")
  message(FATAL_ERROR "Found no saved tensors of backward nodes in ${node_header}")
endif()

file(READ "${node_header}" nodes)
string(REPLACE "<ATen/ATen.h>" "<ATen/core/Tensor.h>" nodes "${nodes}")

set(generated "${PROJECT_BINARY_DIR}/generated")
file(CONFIGURE OUTPUT "${generated}/torch_saved_fields.inc" CONTENT "@fields@" @ONLY)
file(CONFIGURE OUTPUT "${generated}/torch_nodes.h" CONTENT "@nodes@" @ONLY)
target_include_directories(gradwire_core SYSTEM PRIVATE "${generated}")
