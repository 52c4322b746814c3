#pragma once

namespace gradwire {

class Functions;

/// Defines what an optimizer of either language calls on the owners of its parameters.
/// docs/internals/protocol.md lists those functions.
void define_optimizer_functions(Functions& functions);

}  // namespace gradwire
