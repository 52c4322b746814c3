#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "gradwire/worker.h"

namespace gradwire {

struct BackwardOptions {
  bool retain_graph = false;
  /// Implies `retain_graph`.
  bool create_graph = false;
  /// One for each root. Not needed for scalars.
  std::vector<at::Tensor> grad_tensors = {};
};

/// While this lives, the calls that this thread makes, and those that they make, are recorded for
/// backward. Its end releases the graph and the gradients on every worker. Make and destroy it on
/// one thread.
///
/// Inside it, plain `loss.backward()` crosses workers too, and accumulates into `.grad`.
class GRADWIRE_API Context {
 public:
  /// Throws if this thread is in a Context already.
  explicit Context(Worker& worker);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  /// The same on every worker, and unique in the job.
  int64_t id() const { return id_; }

  /// Adds the gradients of `roots` to this context, on every worker, and leaves `.grad` alone.
  /// Any thread may call it. An error on any worker stops the pass everywhere and is thrown here.
  void backward(const std::vector<at::Tensor>& roots, const BackwardOptions& options = {}) const;
  void backward(const at::Tensor& root, const BackwardOptions& options = {}) const {
    backward(std::vector{root}, options);
  }

  /// The gradient of one of this worker's leaves; undefined if it has none.
  at::Tensor gradient(const at::Tensor& leaf) const;

 private:
  const std::shared_ptr<Runtime> runtime_;
  const int64_t outer_;
  const int64_t id_;
};

/// While this lives, the calls that this thread makes, and those that they make, are recorded for
/// backward without a Context. As in one process, a graph then lives as long as a tensor that leads
/// to it, `loss.backward()` may come at any time, and gradients go to `.grad`.
///
/// It does nothing inside a Context, or if gradients are off when it is made. Make and destroy it
/// on one thread.
class GRADWIRE_API RecordingGuard {
 public:
  explicit RecordingGuard(Worker& worker);
  RecordingGuard(const RecordingGuard&) = delete;
  RecordingGuard& operator=(const RecordingGuard&) = delete;
  ~RecordingGuard();

 private:
  const int64_t outer_;
};

}  // namespace gradwire
