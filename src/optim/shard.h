#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "optim/shard_protocol.h"
#include "rpc/invocation.h"

namespace gradwire {

/// An optimizer over the parameters of one owner, in either language.
///
/// `parameters` is thread-safe. Everything else is guarded by the lock of StepExecutor::step, and
/// sees the gradients in `.grad`.
class OptimizerShard : public OwnedObject {
 public:
  /// Replaces the state and the options, and returns each group's options as they then are.
  using CommitLoad = std::function<std::vector<Record>()>;

  Payload encode() const final { throw Error("an optimizer's shard cannot leave its worker"); }

  /// Of all groups, in order.
  virtual std::vector<at::Tensor> parameters() = 0;

  virtual void add_group(const Record& group) = 0;
  virtual void set_options(const OptionChanges& changes) = 0;
  virtual void step() = 0;
  virtual void zero_grad(bool set_to_none) = 0;

  virtual TensorPieces pieces() { return {}; }
  /// The value of a gradient's norm that came as a tensor subclass. May run a collective.
  virtual at::Tensor plain_norm(const at::Tensor& norm) { return norm; }

  /// Its tensors are copies, on the CPU.
  virtual OptimizerState state() = 0;
  /// Changes nothing, and throws if it can tell that `state` does not fit.
  virtual CommitLoad prepare_load(OptimizerState state) = 0;

  /// Why this shard may disagree with the others, and so refuses to step. Empty if it does not.
  std::string inconsistency;
};

/// A factory for the shards of one language. Thread-safe.
class ShardFactory {
 public:
  struct Created {
    std::shared_ptr<OptimizerShard> shard;
    /// The optimizer's defaults, and each group's options, where the shard completes them.
    Record defaults = {};
    std::vector<Record> groups = {};
  };

  virtual ~ShardFactory() = default;

  /// A number for each reference, equal for references to one tensor. Waits until the values exist,
  /// and throws for one that cannot be optimized.
  virtual std::vector<int64_t> identify(const Value& references) const = 0;

  /// Throws unless several instances of `optimizer`, each over some parameters, step as one over
  /// all does. The flags tell whether a group is split over instances, and whether one starts late.
  virtual void check_separable(const Value& optimizer, const std::vector<Record>& groups,
                               bool splits_group, bool starts_late) const = 0;

  virtual Created create(const Value& optimizer, const std::vector<Record>& groups) const = 0;
};

}  // namespace gradwire
