#include "optim/state_merging.h"

#include <map>
#include <optional>

#include "base/text.h"
#include "optim/embedder_objects.h"

namespace gradwire {
namespace {

/// These choose a kernel, which a factory may do by its owner's device.
bool may_differ_by_owner(const std::string& option) {
  return option == "foreach" || option == "fused" || option == "capturable";
}

[[noreturn]] void refuse_to_merge(std::string_view what, const std::string& one,
                                  const std::string& other) {
  throw Error(concat("cannot make one state dict: the optimizers on '", one, "' and '", other,
                     "' differ in ", what,
                     ", which it holds only once. Give each owner's parameters a "
                     "DistributedOptimizer of their own"));
}

}  // namespace

OptimizerState merge_states(const OptimizerLayout& layout, std::vector<OptimizerState> parts,
                            const std::vector<std::string>& owners, const OptionChanges& pending) {
  OptimizerState whole{.groups = std::vector<Record>(layout.groups)};
  // The shard that each option came from; none for a pending one.
  std::map<std::pair<size_t, std::string>, std::optional<size_t>> sources;
  for (const auto& [group, name, value] : pending) {
    whole.groups.at(group)[name] = value;
    sources[{group, name}] = std::nullopt;
  }
  std::optional<size_t> shared_source;
  for (size_t i = 0; i < parts.size(); ++i) {
    const ShardLayout& shard = layout.shards[i];
    if (parts[i].groups.size() != shard.groups.size()) {
      throw Error(concat("the optimizer on '", owners[i], "' has ", parts[i].groups.size(),
                         " parameter groups, not ", shard.groups.size(),
                         ": another handle has added one, or adding one has failed"));
    }
    for (auto& [index, state] : parts[i].parameters) {
      whole.parameters[shard.parameters.at(index)] = std::move(state);
    }
    for (size_t own = 0; own < shard.groups.size(); ++own) {
      const size_t group = shard.groups[own];
      for (const auto& [name, value] : parts[i].groups[own]) {
        const std::optional<size_t> source = sources.try_emplace({group, name}, i).first->second;
        const Value& kept = whole.groups[group].try_emplace(name, value).first->second;
        if (!source || *source == i || may_differ_by_owner(name)) continue;
        if (same_value(kept, value, OpaqueObjects::kIgnore)) continue;
        refuse_to_merge(concat("'", name, "' of group ", group), owners[*source], owners[i]);
      }
    }
    if (!shard.of_embedder) continue;
    if (!shared_source) {
      shared_source = i;
      whole.shared = std::move(parts[i].shared);
    } else if (!same_value(serialize_embedder_objects(whole.shared),
                           serialize_embedder_objects(parts[i].shared), OpaqueObjects::kCompare)) {
      refuse_to_merge("state that belongs to no parameter", owners[*shared_source], owners[i]);
    }
  }
  return whole;
}

OptimizerState state_of_shard(const OptimizerState& whole, const ShardLayout& shard) {
  OptimizerState part{.shared = shard.of_embedder ? whole.shared : Value()};
  for (size_t own = 0; own < shard.parameters.size(); ++own) {
    const auto found = whole.parameters.find(shard.parameters[own]);
    if (found != whole.parameters.end()) part.parameters[own] = found->second;
  }
  for (const size_t group : shard.groups) part.groups.push_back(whole.groups.at(group));
  return part;
}

}  // namespace gradwire
