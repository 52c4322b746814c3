#pragma once

#include <functional>
#include <memory>

#include "torch_internals/node_ptr.h"

namespace gradwire {

/// A scoped callback that torch's engine calls before it runs a node. The callback cannot stop the
/// node: what it throws, the task throws when it ends.
class NodeObserver {
 public:
  /// `inner` says that the node is part of a task that the backward of another node started.
  using Function = std::function<void(Node&, bool inner)>;

  enum class Reach : uint8_t {
    /// Each node of the constructing thread's tasks. The observer must end on that thread.
    kThread,
    /// Each node of every task.
    kProcess,
    /// The root of every task, even one that executes no node. `inner` is false. torch then calls
    /// back before every operator too, which costs each a fraction of a microsecond.
    kRoots,
  };

  NodeObserver(Reach reach, Function function);
  NodeObserver(const NodeObserver&) = delete;
  NodeObserver& operator=(const NodeObserver&) = delete;
  ~NodeObserver();

 private:
  const Reach reach_;
  const std::shared_ptr<const Function> function_;
};

}  // namespace gradwire
