#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "optim/partition.h"

namespace gradwire {

/// The optimizer that each shard runs, as the API of one language names it. Thread-safe.
class OptimizerSpec {
 public:
  virtual ~OptimizerSpec() = default;

  /// An embedder object for the ShardFactory of the embedder's language, or nothing if every owner
  /// is to run libtorch's optimizer.
  virtual Value embedder_optimizer() const { return {}; }

  /// For an owner that runs libtorch's: the Algorithm's name, the defaults of its options, and
  /// `options` as plain values. They throw for what libtorch cannot do.
  virtual std::string algorithm(const std::string& owner) const = 0;
  virtual Record libtorch_defaults(const std::string& /*owner*/) const { return {}; }
  virtual Record libtorch_options(const std::string& /*owner*/, Record options) const {
    return options;
  }
};

/// The trainer's side of a distributed optimizer, under the API of either language. It assigns
/// parameters to shards, and calls all shards at once. The API keeps the groups' options.
///
/// A context of 0 stands for `.grad`. Thread-safe. The GIL must not be held.
class OptimizerCoordinator {
 public:
  struct AddedGroups {
    /// As in Partition.
    std::vector<std::vector<size_t>> kept;
    /// What the shards that are new report: their defaults, and options for each added group.
    Record defaults;
    std::vector<Record> options;
  };

  /// With the layout of another coordinator, this is a second handle on the same shards.
  OptimizerCoordinator(const ShardClient& client, std::shared_ptr<const OptimizerSpec> spec,
                       OptimizerLayout layout = {});

  References& references() const { return client_.service.references; }
  std::shared_ptr<const OptimizerLayout> layout() const;

  AddedGroups add_groups(const std::vector<ParameterGroup>& groups);

  /// A step carries only the options that differ from these, which spares whatever an optimizer
  /// itself keeps in its groups. A group that was just added or loaded has none.
  std::vector<Record> sent_options() const;
  void set_sent_options(size_t first_group, std::vector<Record> options);

  /// One message for each owner. If it may have run on some owners and not on others, it and all
  /// later steps throw, until a load.
  void step(GlobalId context, const std::vector<Record>& options);

  /// Clears `.grad`, and the gradients in this thread's context.
  void zero_grad(bool set_to_none);

  /// Scales the gradients to a norm of at most `max_norm`, and returns the norm that they had.
  at::Tensor clip(GlobalId context, double max_norm, double norm_type, bool error_if_nonfinite);

  /// Multiplies the gradients by `factor`, as a gradient scaler needs. Tells whether all were
  /// finite, or nothing if there are none.
  std::optional<bool> unscale(GlobalId context, double factor);

  /// Its groups have the options that the shards report, and those of `options` that have yet to
  /// be sent. Throws if the shards differ in anything that is saved once for all.
  OptimizerState state(const std::vector<Record>& options);

  /// Returns for each group the options that its shards report. If a shard refuses `state`, none
  /// changes. If the load fails after that, steps throw until another load.
  std::vector<Record> load(const OptimizerState& state);

 private:
  /// What is left when an operation that changes the shards fails on every one.
  enum class AfterTotalFailure : uint8_t { kConsistent, kInconsistent };

  const std::string& owner_name(const ShardLayout& shard) const;
  Record options_for(const ShardLayout& shard, Record options) const;
  Value groups_for(const ShardLayout& shard, const std::vector<ParameterGroup>& groups) const;
  void check_separable(const Partition& partition, size_t old_shards) const;
  void create_shards(Partition& partition, size_t old_shards, AddedGroups& added) const;
  void edit_sent_options(const std::function<void(std::vector<Record>&)>& edit);
  OptionChanges changed_options(const std::vector<Record>& options) const;
  at::Tensor norms(const OptimizerLayout& layout, double norm_type) const;

  std::vector<Value> update_all(std::string_view operation, std::string_view activity,
                                std::vector<ShardRequest> requests, AfterTotalFailure after);
  void note_outcome(const ShardCalls& calls, std::string_view activity, AfterTotalFailure after);
  void finish_interrupted_steps();
  void check_consistent();

  const std::shared_ptr<void> worker_;  // keeps the layers of `client_` in memory
  const ShardClient client_;
  const std::shared_ptr<const OptimizerSpec> spec_;

  mutable Mutex mutex_;
  std::shared_ptr<const OptimizerLayout> layout_ GUARDED_BY(mutex_);
  /// Replaced whole, so that no tensor is compared or dropped under the lock.
  std::shared_ptr<const std::vector<Record>> sent_ GUARDED_BY(mutex_);
  /// Steps whose wait was interrupted, so that their outcome is not known yet.
  std::vector<std::unique_ptr<ShardCalls>> interrupted_ GUARDED_BY(mutex_);
  /// What steps raise while the shards may disagree.
  std::optional<Failure> inconsistency_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
