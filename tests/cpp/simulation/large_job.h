#pragma once

#include <vector>

#include "simulation/joining.h"

namespace gradwire::simulation {

/// The results of one worker of a large job. Messages are those that it sent.
struct Outcome {
  StoreTraffic store;
  size_t links_after_start = 0;
  size_t messages_of_start = 0;
  size_t links_after_training = 0;
  size_t links_of_shutdown = 0;
  size_t messages_of_shutdown = 0;
  /// Whether its model moved, and exactly as in one process.
  bool trained_exactly = false;
  bool holds_nothing = false;
};

/// Starts `size` workers, 3 or more. All at once, each trains a model whose second layer is on the
/// next worker. Then they shut down. Throws if any of that fails or never ends.
std::vector<Outcome> run_large_job(int size);

}  // namespace gradwire::simulation
