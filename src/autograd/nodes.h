#pragma once

#include <compare>
#include <memory>
#include <unordered_set>
#include <vector>

#include "base/bytes.h"
#include "base/ids.h"
#include "torch_internals/node_ptr.h"
#include "transport/blob.h"

/// The nodes by which a tensor's history crosses workers. See docs/internals/backward.md.
namespace gradwire {

/// The identity of a Send. The creator of `id` is the worker that has the node.
struct SendId {
  GlobalId id;
  GlobalId context;

  auto operator<=>(const SendId&) const = default;
};

/// A sorted list of each worker's nearest Sends upstream of a tensor; a few farther ones do no
/// harm. From its own Sends, a worker finds its subgraph of the tensor's history without a message.
using Frontier = std::vector<SendId>;

void write_frontier(const Frontier& frontier, Writer& out);
Frontier read_frontier(Reader& in);

struct SendGroup;
/// Sorted by id.
using SendGroups = std::vector<std::shared_ptr<const SendGroup>>;

/// A set of one worker's Sends that many frontiers have in common. A message carries it once, and
/// the frontiers refer to it. It keeps its id as it is passed on, and never changes.
struct SendGroup {
  SendGroup(GlobalId id, PeerId worker, Frontier send_ids, SendGroups groups)
      : id(id), worker(worker), send_ids(std::move(send_ids)), groups(std::move(groups)) {}
  SendGroup(const SendGroup&) = delete;
  SendGroup& operator=(const SendGroup&) = delete;
  ~SendGroup();

  const GlobalId id;
  const PeerId worker;
  const Frontier send_ids;
  /// Further members.
  SendGroups groups;
};

/// Calls `visit` with each of `groups`, and of the groups in those, whose id `is_new` accepts. A
/// group comes after its members. Once it has been visited, `is_new` must reject it.
template <class IsNew, class Visit>
void walk_groups(const SendGroups& groups, const IsNew& is_new, const Visit& visit) {
  std::vector<std::pair<const SendGroup*, size_t>> path;  // each with its next member
  for (const auto& top : groups) {
    if (is_new(top->id)) path.emplace_back(top.get(), 0);
    while (!path.empty()) {
      const SendGroup* group = path.back().first;
      if (const size_t next = path.back().second++; next == group->groups.size()) {
        path.pop_back();
        visit(*group);
      } else if (is_new(group->groups[next]->id)) {
        path.emplace_back(group->groups[next].get(), 0);
      }
    }
  }
}

/// Appends the Sends of `groups` to `send_ids`, except for the groups in `seen`, to which it adds.
void append_members(const SendGroups& groups, std::unordered_set<GlobalId>& seen,
                    Frontier& send_ids);

/// An edge of the graph between two workers, as both its Send and its Recv store it.
struct RemoteEdge {
  SendId send;
  /// Includes `send` itself.
  Frontier frontier;
  /// The most remote edges on any path from here to a leaf, this one included.
  uint64_t depth;
  /// The rest of the frontier.
  SendGroups groups = {};
};

class NodeObserver;
class Send;
class Recv;

/// The interface that a Send or a Recv calls when the engine runs it.
class NodeActions {
 public:
  virtual ~NodeActions() = default;
  virtual at::Tensor run(const Send& send) = 0;
  virtual void run(Recv& recv, const at::Tensor& gradient) = 0;
};

/// The autograd node of one tensor that left this worker. Its one edge leads into that tensor's
/// history.
///
/// Its sequence number is its depth: above the gates, usually below the real nodes, and such that a
/// worker always waits for its deepest Send first.
class Send final : public Node {
 public:
  Send(std::shared_ptr<NodeActions> actions, RemoteEdge remote_edge, PeerId receiver, Edge history);

  std::string name() const override { return "gradwire::Send"; }

  const std::shared_ptr<NodeActions> actions;
  const RemoteEdge remote_edge;
  const PeerId receiver;

 private:
  variable_list apply(variable_list&& inputs) override;
};

/// The `grad_fn` of one tensor that arrived. It runs before any other node that is ready.
///
/// Its dependency edges lead to this worker's Sends in its frontier, directly or through
/// Junctions. They carry no gradient; they show the local engine, and DDP, what depends on what by
/// way of other workers.
class Recv final : public Node {
 public:
  Recv(std::shared_ptr<NodeActions> actions, RemoteEdge remote_edge, edge_list dependencies,
       GlobalId missing_context, DeviceId origin, std::shared_ptr<void> lease);

  std::string name() const override { return "gradwire::Recv"; }

  const std::shared_ptr<NodeActions> actions;
  const RemoteEdge remote_edge;
  /// If not 0, a dependency edge is missing because this context had been released.
  const GlobalId missing_context;
  /// Where the tensor was on its sender, and so where its gradient goes.
  const DeviceId origin;

 private:
  variable_list apply(variable_list&& inputs) override;

  /// Null unless `missing_context` is set.
  const std::shared_ptr<const NodeObserver> observer_;
  /// Keeps the Send of an implicit context alive; see SendLeases.
  const std::shared_ptr<void> lease_;
};

/// An autograd node that holds the dependency edges to one SendGroup of this worker, for all the
/// Recvs of a message that have the group in their frontiers. It computes nothing, and runs before
/// any Send that is ready.
class Junction final : public Node {
 public:
  explicit Junction(edge_list dependencies) : Node(UINT64_MAX - 1, std::move(dependencies)) {
    add_input_metadata(undefined_input{});
  }

  std::string name() const override { return "gradwire::Junction"; }

 private:
  variable_list apply(variable_list&& /*inputs*/) override { return variable_list(num_outputs()); }
};

}  // namespace gradwire
