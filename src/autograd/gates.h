#pragma once

#include <functional>

#include "autograd/capture.h"
#include "autograd/pass.h"

namespace gradwire {

/// The callbacks of `run_gated`.
struct GateHooks {
  /// Called first thing inside the engine, with the id of its graph task.
  std::function<void(int task)> on_start;
  std::function<at::Tensor(IncomingMessage)> open_gradient;
};

/// Runs one worker's subgraph in a single call of torch's engine, on this thread.
///
/// Each Send gets a private gate node, which blocks until *any* Send's gradient is in, takes over
/// that Send's edge and returns the gradient. The engine only counts dependencies, so every real
/// node runs once, in the order of arrival. Gates run only when nothing else is ready.
///
/// `roots` and their `gradients` are empty except on the root. Without a `capture`, leaves
/// accumulate into `.grad`. The GIL must not be held.
void run_gated(Pass& pass, const LocalSubgraph& subgraph, const edge_list& roots,
               variable_list gradients, Capture* capture, const GateHooks& hooks);

/// After a failed run, this thread's queue still holds tasks, and they hold saved tensors.
void flush_engine_queue();

}  // namespace gradwire
