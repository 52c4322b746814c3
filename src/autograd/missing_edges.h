#pragma once

#include <memory>

namespace gradwire {

class NodeObserver;

/// Returns the observer that each Recv with a missing dependency edge holds.
///
/// A full pass runs such a Recv, and fails there. Under `inputs=` or `autograd.grad` the engine
/// sees no path from the Recv to an input, and would skip it. The observer fails those passes,
/// unless all their inputs are downstream of the Recv. Only a root needs the check, since a
/// frontier keeps the root's Sends whichever workers it passes through.
std::shared_ptr<const NodeObserver> missing_edge_observer();

}  // namespace gradwire
