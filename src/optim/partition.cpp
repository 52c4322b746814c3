#include "optim/partition.h"

#include <map>

#include "base/text.h"

namespace gradwire {
namespace {

/// The query to one owner about its new parameters, with the answer.
struct OwnerQuery {
  Value::List references = {};
  std::vector<int64_t> identities = {};
  size_t used = 0;
  size_t shard = 0;
};

/// Also adds a shard to `layout` for each owner that is new.
std::map<PeerId, OwnerQuery> identify_all(const ShardClient& client, OptimizerLayout& layout,
                                          const std::vector<ParameterGroup>& groups,
                                          bool prefer_embedder) {
  std::map<PeerId, size_t> shards;
  for (const ShardLayout& shard : layout.shards) {
    shards.emplace(shard.reference->owner(), shards.size());
  }
  std::map<PeerId, OwnerQuery> queries;
  for (const ParameterGroup& group : groups) {
    for (const std::shared_ptr<Reference>& parameter : group.parameters) {
      const auto [shard, is_new] = shards.emplace(parameter->owner(), shards.size());
      if (is_new) layout.shards.push_back({parameter});
      OwnerQuery& query = queries[parameter->owner()];
      query.shard = shard->second;
      query.references.push_back({parameter});
    }
  }
  std::vector<ShardRequest> requests;
  requests.reserve(queries.size());
  for (const auto& [owner, query] : queries) {
    requests.push_back(
        {{query.references.front(), {query.references}, {prefer_embedder}}, prefer_embedder});
  }
  const std::vector<Value> answers = call_all(client, "identify", std::move(requests));
  auto answer = answers.begin();
  for (auto& [owner, query] : queries) {
    std::tie(layout.shards[query.shard].of_embedder, query.identities) =
        from_value<std::pair<bool, std::vector<int64_t>>>(*answer++);
  }
  return queries;
}

}  // namespace

Partition partition_by_owner(const ShardClient& client, OptimizerLayout layout,
                             const std::vector<ParameterGroup>& groups, bool prefer_embedder) {
  std::map<PeerId, OwnerQuery> queries = identify_all(client, layout, groups, prefer_embedder);
  std::vector<std::vector<ParameterGroup>> added(layout.shards.size());
  std::vector<std::vector<size_t>> kept;
  for (const ParameterGroup& group : groups) {
    const size_t index = layout.groups++;
    std::vector<size_t>& positions = kept.emplace_back();
    std::set<std::pair<PeerId, int64_t>> seen;
    for (size_t position = 0; position < group.parameters.size(); ++position) {
      const PeerId owner = group.parameters[position]->owner();
      OwnerQuery& query = queries.at(owner);
      const int64_t identity = query.identities.at(query.used++);
      if (!seen.emplace(owner, identity).second) continue;
      ShardLayout& shard = layout.shards[query.shard];
      if (!shard.identities.insert(identity).second) {
        throw InvalidArgument(concat(
            "some parameters appear in more than one parameter group: parameter ", position,
            " of group ", index, ", on '", client.service.references.peers().member(owner).name,
            "', is in an earlier group too"));
      }
      positions.push_back(position);
      shard.parameters.push_back(layout.parameters++);
      if (shard.groups.empty() || shard.groups.back() != index) {
        shard.groups.push_back(index);
        added[query.shard].push_back({{}, group.options});
      }
      ParameterGroup& part = added[query.shard].back();
      part.parameters.push_back(group.parameters[position]);
      if (!group.names.empty()) part.names.push_back(group.names.at(position));
    }
  }
  return {std::move(layout), std::move(added), std::move(kept)};
}

}  // namespace gradwire
