#include "autograd/remote_edge_codec.h"

#include <algorithm>

namespace gradwire {
namespace {

void write_references(const SendGroups& groups, Writer& out) {
  out.put_count(groups.size());
  for (const auto& group : groups) out.put(group->id);
}

}  // namespace

void RemoteEdgeWriter::write(const RemoteEdge& remote_edge, Writer& out) {
  write_frontier(remote_edge.frontier, out.put(remote_edge.send.id).put(remote_edge.depth));
  walk_groups(
      remote_edge.groups, [this](GlobalId id) { return written_.insert(id).second; },
      [&](const SendGroup& group) {
        write_frontier(group.send_ids, out.put(true).put(group.id).put(group.worker));
        write_references(group.groups, out);
      });
  write_references(remote_edge.groups, out.put(false));
}

RemoteEdge RemoteEdgeReader::read(GlobalId context, Reader& in) {
  const SendId send{in.get<GlobalId>(), context};
  const auto depth = in.get<uint64_t>();
  Frontier frontier = read_frontier(in);
  while (in.get<bool>()) read_group(in);
  return {send, std::move(frontier), depth, read_references(in)};
}

void RemoteEdgeReader::read_group(Reader& in) {
  const auto id = in.get<GlobalId>();
  const auto worker = in.get<PeerId>();
  Frontier send_ids = read_frontier(in);
  SendGroups members = read_references(in);
  if (std::ranges::any_of(send_ids,
                          [&](SendId send_id) { return creator_of(send_id.id) != worker; }) ||
      std::ranges::any_of(members, [&](const auto& group) { return group->worker != worker; })) {
    throw ProtocolError("a group has the Sends of several workers");
  }
  auto group =
      std::make_shared<const SendGroup>(id, worker, std::move(send_ids), std::move(members));
  if (!groups_.emplace(id, std::move(group)).second) throw ProtocolError("a group comes twice");
}

SendGroups RemoteEdgeReader::read_references(Reader& in) const {
  SendGroups groups(in.get_count(sizeof(GlobalId)));
  for (auto& group : groups) {
    const auto known = groups_.find(in.get<GlobalId>());
    if (known == groups_.end()) throw ProtocolError("a frontier has an unknown group");
    group = known->second;
  }
  return groups;
}

}  // namespace gradwire
