#include "optim/coordinator.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "base/text.h"
#include "optim/clipping.h"
#include "optim/embedder_objects.h"
#include "optim/state_merging.h"

namespace gradwire {
namespace {

template <class... Items>
ShardRequest request_to(const ShardLayout& shard, const Items&... arguments) {
  return {{{shard.reference}, to_value(arguments)...}, shard.of_embedder};
}

template <class... Items>
std::vector<ShardRequest> request_to_all(const OptimizerLayout& layout, const Items&... arguments) {
  std::vector<ShardRequest> requests;
  requests.reserve(layout.shards.size());
  for (const ShardLayout& shard : layout.shards) {
    requests.push_back(request_to(shard, arguments...));
  }
  return requests;
}

/// Whether the owner may have done the work, or may yet do it, although the call failed.
bool is_unanswered(std::optional<Failure::Kind> failure) {
  return failure == Failure::Kind::kTimeout || failure == Failure::Kind::kLost;
}

std::string inconsistency_message(std::string_view activity, std::string_view outcome) {
  return concat("an earlier ", activity, " of this optimizer ", outcome,
                ", so its owners' parameters and state may not belong together. It takes no more "
                "steps until you load a checkpoint into it; load the model's too");
}

Record snapshot_of(Record options) {
  for (auto& [name, value] : options) value = snapshot(std::move(value));
  return options;
}

}  // namespace

OptimizerCoordinator::OptimizerCoordinator(const ShardClient& client,
                                           std::shared_ptr<const OptimizerSpec> spec,
                                           OptimizerLayout layout)
    : worker_(client.service.references.env().owner.lock()),
      client_(client),
      spec_(std::move(spec)),
      layout_(std::make_shared<OptimizerLayout>(std::move(layout))),
      sent_(std::make_shared<std::vector<Record>>(layout_->groups)) {}

std::shared_ptr<const OptimizerLayout> OptimizerCoordinator::layout() const {
  const MutexLock lock(mutex_);
  return layout_;
}

const std::string& OptimizerCoordinator::owner_name(const ShardLayout& shard) const {
  return references().peers().member(shard.reference->owner()).name;
}

/// A group's options for `shard`. libtorch's defaults are not Python's, so its shards get all.
Record OptimizerCoordinator::options_for(const ShardLayout& shard, Record options) const {
  if (shard.of_embedder) return options;
  options.merge(spec_->libtorch_defaults(owner_name(shard)));
  return spec_->libtorch_options(owner_name(shard), std::move(options));
}

Value OptimizerCoordinator::groups_for(const ShardLayout& shard,
                                       const std::vector<ParameterGroup>& groups) const {
  std::vector<Record> records;
  for (const ParameterGroup& group : groups) {
    Record& record = records.emplace_back(options_for(shard, group.options));
    Value::List parameters;
    for (const auto& parameter : group.parameters) parameters.push_back({parameter});
    record["params"] = {std::move(parameters)};
    if (shard.of_embedder && !group.names.empty()) record["param_names"] = {group.names};
  }
  return to_value(records);
}

OptimizerCoordinator::AddedGroups OptimizerCoordinator::add_groups(
    const std::vector<ParameterGroup>& groups) {
  finish_interrupted_steps();
  const CallScopeGuard outside_context(CallScope::with_context(0));
  const std::shared_ptr<const OptimizerLayout> before = layout();
  const size_t old_shards = before->shards.size();
  Partition partition =
      partition_by_owner(client_, *before, groups, is_embedder_object(spec_->embedder_optimizer()));
  AddedGroups added{std::move(partition.kept), {}, std::vector<Record>(groups.size())};
  std::vector<ShardRequest> additions;
  for (size_t i = 0; i < old_shards; ++i) {
    const ShardLayout& shard = partition.layout.shards[i];
    if (partition.added[i].empty()) continue;
    additions.push_back(request_to(shard, groups_for(shard, partition.added[i])));
  }
  check_separable(partition, old_shards);
  // New owners go first, since nothing is left behind if one of them refuses.
  create_shards(partition, old_shards, added);
  update_all("add_groups", "addition of a group", std::move(additions),
             AfterTotalFailure::kConsistent);

  edit_sent_options([&](std::vector<Record>& sent) { sent.resize(partition.layout.groups); });
  const MutexLock lock(mutex_);
  layout_ = std::make_shared<OptimizerLayout>(std::move(partition.layout));
  return added;
}

/// Runs on all owners at once, so that an optimizer whose instances talk to each other can.
void OptimizerCoordinator::check_separable(const Partition& partition, size_t old_shards) const {
  const std::vector<ShardLayout>& shards = partition.layout.shards;
  if (shards.size() < 2) return;
  std::set<size_t> groups;
  bool splits_group = false;
  for (const ShardLayout& shard : shards) {
    for (const size_t group : shard.groups) splits_group |= !groups.insert(group).second;
  }
  const bool starts_late = old_shards > 0 && shards.size() > old_shards;
  std::vector<ShardRequest> requests;
  for (size_t i = 0; i < shards.size(); ++i) {
    if (!shards[i].of_embedder || partition.added[i].empty()) continue;
    requests.push_back(request_to(shards[i], spec_->embedder_optimizer(),
                                  groups_for(shards[i], partition.added[i]), splits_group,
                                  starts_late));
  }
  call_all(client_, "check_separable", std::move(requests));
}

void OptimizerCoordinator::create_shards(Partition& partition, size_t old_shards,
                                         AddedGroups& added) const {
  std::vector<ShardLayout>& shards = partition.layout.shards;
  std::vector<ShardRequest> requests;
  for (size_t i = old_shards; i < shards.size(); ++i) {
    const Value optimizer = shards[i].of_embedder
                                ? spec_->embedder_optimizer()
                                : to_value(spec_->algorithm(owner_name(shards[i])));
    requests.push_back(request_to(shards[i], optimizer, groups_for(shards[i], partition.added[i])));
  }
  const std::vector<Value> results = call_all(client_, "create", std::move(requests));
  const size_t first_group = partition.layout.groups - added.options.size();
  for (size_t i = old_shards; i < shards.size(); ++i) {
    ShardLayout& shard = shards[i];
    auto [reference, defaults, options] =
        from_value<std::tuple<Value, Record, std::vector<Record>>>(results[i - old_shards]);
    shard.reference = reference.as<std::shared_ptr<Reference>>();
    added.defaults.merge(shard.of_embedder ? std::move(defaults)
                                           : spec_->libtorch_defaults(owner_name(shard)));
    for (size_t own = 0; own < options.size(); ++own) {
      added.options.at(shard.groups.at(own) - first_group).merge(options[own]);
    }
  }
}

std::vector<Record> OptimizerCoordinator::sent_options() const {
  const MutexLock lock(mutex_);
  return *sent_;
}

void OptimizerCoordinator::set_sent_options(size_t first_group, std::vector<Record> options) {
  for (Record& group : options) group = snapshot_of(std::move(group));
  edit_sent_options([&](std::vector<Record>& sent) {
    for (size_t i = 0; i < options.size(); ++i) sent.at(first_group + i).swap(options[i]);
  });
}

void OptimizerCoordinator::edit_sent_options(
    const std::function<void(std::vector<Record>&)>& edit) {
  std::shared_ptr<const std::vector<Record>> old;  // dropped after the lock: it may hold tensors
  const MutexLock lock(mutex_);
  auto edited = std::make_shared<std::vector<Record>>(*sent_);
  edit(*edited);
  old = std::exchange(sent_, std::move(edited));
}

OptionChanges OptimizerCoordinator::changed_options(const std::vector<Record>& options) const {
  MutexLock lock(mutex_);
  const std::shared_ptr<const std::vector<Record>> sent = sent_;
  lock.unlock();
  if (options.size() != sent->size()) {
    throw Error("the number of param_groups has changed: use add_param_group");
  }
  OptionChanges changes;
  for (size_t group = 0; group < options.size(); ++group) {
    const Record& known = (*sent)[group];
    for (const auto& [name, value] : options[group]) {
      const auto old = known.find(name);
      if (old != known.end() && same_value(old->second, value, OpaqueObjects::kCompare)) continue;
      changes.emplace_back(group, name, snapshot(value));
    }
  }
  return changes;
}

void OptimizerCoordinator::step(GlobalId context, const std::vector<Record>& options) {
  check_consistent();
  const std::shared_ptr<const OptimizerLayout> current = layout();
  const OptionChanges changes = changed_options(options);
  std::vector<ShardRequest> requests;
  for (const ShardLayout& shard : current->shards) {
    OptionChanges own;
    for (const auto& [group, name, value] : changes) {
      const auto place = std::ranges::lower_bound(shard.groups, group);
      if (place == shard.groups.end() || *place != group) continue;
      // A copy, since a direct call leaves the tensor itself in the shard.
      Record option{{name, snapshot(value)}};
      if (!shard.of_embedder)
        option = spec_->libtorch_options(owner_name(shard), std::move(option));
      if (!option.empty()) own.emplace_back(place - shard.groups.begin(), name, option.at(name));
    }
    requests.push_back(request_to(shard, own));
  }
  // The call brings the context to an owner that the forward pass never reached.
  const CallScopeGuard scope(CallScope::with_context(context));
  try {
    update_all("step", "step", std::move(requests), AfterTotalFailure::kConsistent);
  } catch (...) {
    // Each owner may have the old value or the new one.
    edit_sent_options([&](std::vector<Record>& sent) {
      for (const auto& [group, name, value] : changes) sent[group].erase(name);
    });
    throw;
  }
  if (changes.empty()) return;
  edit_sent_options([&](std::vector<Record>& sent) {
    for (const auto& [group, name, value] : changes) sent[group][name] = value;
  });
}

void OptimizerCoordinator::zero_grad(bool set_to_none) {
  finish_interrupted_steps();
  call_all(client_, "zero_grad", request_to_all(*layout(), set_to_none));
}

/// Of each parameter's gradient, in the order of the parameters. Every piece of a distributed
/// tensor reports the norm of the whole, so only the piece of the lowest rank counts.
at::Tensor OptimizerCoordinator::norms(const OptimizerLayout& layout, double norm_type) const {
  const std::vector<Value> answers = call_all(client_, "norms", request_to_all(layout, norm_type));
  std::vector<at::Tensor> vectors;
  std::vector<int64_t> order(layout.parameters);
  TensorPieces pieces;
  std::map<std::string, int64_t> lowest_ranks;
  int64_t offset = 0;
  for (size_t i = 0; i < answers.size(); ++i) {
    const auto [own, own_pieces] = from_value<std::pair<at::Tensor, TensorPieces>>(answers[i]);
    const std::vector<size_t>& indices = layout.shards[i].parameters;
    if (std::cmp_not_equal(own.numel(), indices.size())) {
      throw Error(concat("the optimizer on '", owner_name(layout.shards[i]), "' has ", own.numel(),
                         " parameters, not ", indices.size(),
                         ": another handle has added a group, or adding one has failed"));
    }
    for (size_t k = 0; k < indices.size(); ++k) {
      order[indices[k]] = offset + static_cast<int64_t>(k);
    }
    for (const auto& [index, key, rank] : own_pieces) {
      pieces.emplace_back(indices.at(index), key, rank);
      int64_t& lowest = lowest_ranks.try_emplace(key, rank).first->second;
      lowest = std::min(lowest, rank);
    }
    offset += own.numel();
    vectors.push_back(own.cpu());  // wherever a device map has put it
  }
  at::Tensor all = at::cat(vectors).index_select(0, at::tensor(order));
  for (const auto& [index, key, rank] : pieces) {
    if (rank != lowest_ranks[key]) all[static_cast<int64_t>(index)].fill_(kNoGradient);
  }
  return all;
}

at::Tensor OptimizerCoordinator::clip(GlobalId context, double max_norm, double norm_type,
                                      bool error_if_nonfinite) {
  if (!(max_norm >= 0)) {
    throw InvalidArgument(concat("max_norm must not be negative, but is ", max_norm));
  }
  finish_interrupted_steps();
  const CallScopeGuard scope(CallScope::with_context(context));
  const std::shared_ptr<const OptimizerLayout> current = layout();
  at::Tensor total = total_norm(norms(*current, norm_type), norm_type);
  if (error_if_nonfinite && !std::isfinite(total.item<double>())) {
    throw Error(concat("the gradients' norm is non-finite (", total.item<double>(), ")"));
  }
  if (const double factor = clipping_factor(total, max_norm); factor != 1) {
    call_all(client_, "scale", request_to_all(*current, factor));
  }
  return total;
}

std::optional<bool> OptimizerCoordinator::unscale(GlobalId context, double factor) {
  finish_interrupted_steps();
  const CallScopeGuard scope(CallScope::with_context(context));
  const std::shared_ptr<const OptimizerLayout> current = layout();
  const at::Tensor largest = norms(*current, HUGE_VAL);
  if (largest.eq(kNoGradient).all().item<bool>()) return std::nullopt;
  call_all(client_, "scale", request_to_all(*current, factor));
  return largest.isfinite().all().item<bool>();
}

OptimizerState OptimizerCoordinator::state(const std::vector<Record>& options) {
  finish_interrupted_steps();
  const CallScopeGuard outside_context(CallScope::with_context(0));
  const std::shared_ptr<const OptimizerLayout> current = layout();
  const OptionChanges pending = changed_options(options);
  std::vector<OptimizerState> parts;
  std::vector<std::string> owners;
  for (const Value& part : call_all(client_, "state", request_to_all(*current))) {
    owners.push_back(owner_name(current->shards[parts.size()]));
    parts.push_back(from_value<OptimizerState>(part));
  }
  return merge_states(*current, std::move(parts), owners, pending);
}

std::vector<Record> OptimizerCoordinator::load(const OptimizerState& state) {
  finish_interrupted_steps();
  const CallScopeGuard outside_context(CallScope::with_context(0));
  const std::shared_ptr<const OptimizerLayout> current = layout();
  const std::vector<ShardLayout>& shards = current->shards;
  std::vector<ShardRequest> requests;
  for (const ShardLayout& shard : shards) {
    OptimizerState part = state_of_shard(state, shard);
    for (Record& group : part.groups) group = options_for(shard, std::move(group));
    requests.push_back(request_to(shard, part));
  }
  const std::vector<Value> prepared = call_all(client_, "prepare_load", std::move(requests));
  std::vector<ShardRequest> commits;
  commits.reserve(shards.size());
  for (size_t i = 0; i < shards.size(); ++i) commits.push_back(request_to(shards[i], prepared[i]));
  const std::vector<Value> results =
      update_all("commit_load", "load", std::move(commits), AfterTotalFailure::kInconsistent);

  std::vector<Record> options(current->groups);
  for (size_t i = 0; i < shards.size(); ++i) {
    auto reported = from_value<std::vector<Record>>(results[i]);
    for (size_t own = 0; own < shards[i].groups.size(); ++own) {
      options[shards[i].groups[own]].merge(shards[i].of_embedder
                                               ? reported.at(own)
                                               : spec_->libtorch_defaults(owner_name(shards[i])));
    }
  }
  set_sent_options(0, std::vector<Record>(options.size()));
  const MutexLock lock(mutex_);
  inconsistency_.reset();
  return options;
}

/// As call_all, for an operation that must change all of its shards or none.
std::vector<Value> OptimizerCoordinator::update_all(std::string_view operation,
                                                    std::string_view activity,
                                                    std::vector<ShardRequest> requests,
                                                    AfterTotalFailure after) {
  auto calls = std::make_unique<ShardCalls>(client_, operation, std::move(requests));
  try {
    calls->wait();
  } catch (...) {
    const MutexLock lock(mutex_);
    if (operation == "step") {
      interrupted_.push_back(std::move(calls));
    } else if (!inconsistency_) {  // the caller's own view of the groups has stayed behind
      inconsistency_ = Failure{.message = inconsistency_message(activity, "was interrupted")};
    }
    throw;
  }
  note_outcome(*calls, activity, after);
  return calls->take_results();
}

void OptimizerCoordinator::note_outcome(const ShardCalls& calls, std::string_view activity,
                                        AfterTotalFailure after) {
  std::vector<size_t> failed;
  for (size_t i = 0; i < calls.size(); ++i) {
    if (calls.failure(i)) failed.push_back(i);
  }
  if (failed.empty()) return;
  const auto unanswered = [&](size_t i) { return is_unanswered(calls.failure(i)); };
  const std::shared_ptr<const OptimizerLayout> current = layout();
  // An optimizer in one process may go on after an error too.
  if (after == AfterTotalFailure::kConsistent && failed.size() == calls.size() &&
      (current->shards.size() == 1 || std::ranges::none_of(failed, unanswered))) {
    return;
  }
  const auto lost = std::ranges::find_if(
      failed, [&](size_t i) { return calls.failure(i) == Failure::Kind::kLost; });
  const std::string& worker = calls.owner_name(lost != failed.end() ? *lost : failed.front());
  const Failure failure =
      lost != failed.end()
          ? Failure{Failure::Kind::kLost,
                    concat("Lost worker '", worker, "' in an earlier ", activity,
                           " of this optimizer. Make a new optimizer, and load a checkpoint"),
                    worker}
          : Failure{.message = inconsistency_message(activity, concat("failed on '", worker, "'"))};
  {
    const MutexLock lock(mutex_);
    if (!inconsistency_) inconsistency_ = failure;
  }
  // The shards refuse too, for the sake of other handles. One that has not answered would not now.
  std::vector<ShardRequest> requests;
  for (const ShardLayout& shard : current->shards) {
    const auto has_not_answered = [&](size_t i) {
      return unanswered(i) && calls.owner_name(i) == owner_name(shard);
    };
    if (std::ranges::none_of(failed, has_not_answered)) {
      requests.push_back(request_to(shard, failure.message));
    }
  }
  const CallScopeGuard outside_context(CallScope::with_context(0));
  ShardCalls(client_, "invalidate", std::move(requests)).wait();
}

/// Every operation begins with this. It could otherwise overtake a step on some owners only.
void OptimizerCoordinator::finish_interrupted_steps() {
  for (;;) {
    std::unique_ptr<ShardCalls> last;
    {
      const MutexLock lock(mutex_);
      if (interrupted_.empty()) return;
      last = std::move(interrupted_.back());
      interrupted_.pop_back();
    }
    try {
      last->wait();
    } catch (...) {
      const MutexLock lock(mutex_);
      interrupted_.push_back(std::move(last));
      throw;
    }
    note_outcome(*last, "step", AfterTotalFailure::kConsistent);
  }
}

void OptimizerCoordinator::check_consistent() {
  finish_interrupted_steps();
  MutexLock lock(mutex_);
  const std::optional<Failure> failure = inconsistency_;
  lock.unlock();
  if (failure) references().env().embedder.raise(*failure);
}

}  // namespace gradwire
