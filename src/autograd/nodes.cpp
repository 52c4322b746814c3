#include "autograd/nodes.h"

#include <algorithm>

#include "autograd/missing_edges.h"

namespace gradwire {

void write_frontier(const Frontier& frontier, Writer& out) {
  out.put_count(frontier.size());
  for (const SendId& send_id : frontier) out.put(send_id.id).put(send_id.context);
}

Frontier read_frontier(Reader& in) {
  Frontier frontier(in.get_count(sizeof(SendId)));
  for (SendId& send_id : frontier) send_id = {in.get<GlobalId>(), in.get<GlobalId>()};
  if (!std::ranges::is_sorted(frontier)) throw ProtocolError("a frontier is out of order");
  return frontier;
}

/// Frees a long chain of groups without recursion.
SendGroup::~SendGroup() {
  thread_local SendGroups* outermost = nullptr;
  if (outermost != nullptr) {
    std::ranges::move(groups, std::back_inserter(*outermost));
    return;
  }
  outermost = &groups;
  while (!groups.empty()) {
    const auto last = std::move(groups.back());
    groups.pop_back();
  }
  outermost = nullptr;
}

void append_members(const SendGroups& groups, std::unordered_set<GlobalId>& seen,
                    Frontier& send_ids) {
  walk_groups(
      groups, [&](GlobalId id) { return seen.insert(id).second; },
      [&](const SendGroup& group) {
        std::ranges::copy(group.send_ids, std::back_inserter(send_ids));
      });
}

Send::Send(std::shared_ptr<NodeActions> actions, RemoteEdge remote_edge, PeerId receiver,
           Edge history)
    : Node(remote_edge.depth, {std::move(history)}),
      actions(std::move(actions)),
      remote_edge(std::move(remote_edge)),
      receiver(receiver) {
  add_input_metadata(undefined_input{});
}

variable_list Send::apply(variable_list&& /*inputs*/) {
  return {actions->run(*this)};
}

Recv::Recv(std::shared_ptr<NodeActions> actions, RemoteEdge remote_edge, edge_list dependencies,
           GlobalId missing_context, DeviceId origin, std::shared_ptr<void> lease)
    : Node(UINT64_MAX, std::move(dependencies)),
      actions(std::move(actions)),
      remote_edge(std::move(remote_edge)),
      missing_context(missing_context),
      origin(origin),
      observer_(missing_context != 0 ? missing_edge_observer() : nullptr),
      lease_(std::move(lease)) {}

variable_list Recv::apply(variable_list&& inputs) {
  actions->run(*this, inputs.front());
  return variable_list(num_outputs());
}

}  // namespace gradwire
