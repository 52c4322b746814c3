#pragma once

namespace gradwire {

class Worker;

/// Defines what Optimizer calls on the owners of its parameters.
void define_optimizer_functions(Worker& worker);

}  // namespace gradwire
