#pragma once

#include "torch_internals/saved_variables.h"

namespace gradwire {

/// Visits the saved tensors of one of torch's generated backward nodes, without locking it. Other
/// nodes have none.
void visit_saved_fields(Node& node, const SavedVisitor& visit);

}  // namespace gradwire
