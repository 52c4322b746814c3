#pragma once

#include <compare>
#include <memory>
#include <vector>

#include "autograd/node_ptr.h"
#include "base/bytes.h"
#include "base/ids.h"
#include "transport/blob.h"

/// The two nodes by which a tensor's history crosses workers. See docs/internals/backward.md.
namespace gradwire {

/// The id's creator is the worker that has the Send.
struct SendName {
  GlobalId id;
  GlobalId context;

  auto operator<=>(const SendName&) const = default;
};

/// For each worker, the nearest Sends upstream of a tensor; a few farther ones do no harm. Sorted.
/// From these, a worker finds all its part of the tensor's history without asking anyone.
using Frontier = std::vector<SendName>;

void write_frontier(const Frontier& frontier, Writer& out);
Frontier read_frontier(Reader& in);

/// What a Send and its Recv both know.
struct Crossing {
  SendName send;
  /// Includes `send` itself.
  Frontier frontier;
  /// The most crossings on any path from here to a leaf, this one included.
  uint64_t depth;
};

class Send;
class Recv;

/// What the nodes do when the engine runs them.
class NodeActions {
 public:
  virtual ~NodeActions() = default;
  virtual at::Tensor run(const Send& send) = 0;
  virtual void run(Recv& recv, const at::Tensor& gradient) = 0;
};

/// Stands for one tensor that left this worker. Its one edge leads into that tensor's history.
///
/// Its sequence number is its depth: above the gates, usually below the real nodes, and such that a
/// worker always waits for its deepest Send first.
class Send final : public Node {
 public:
  Send(std::shared_ptr<NodeActions> actions, Crossing crossing, PeerId receiver, Edge history);

  std::string name() const override { return "gradwire::Send"; }

  const std::shared_ptr<NodeActions> actions;
  const Crossing crossing;
  const PeerId receiver;

 private:
  variable_list apply(variable_list&& inputs) override;
};

/// The `grad_fn` of one tensor that arrived. It runs before any other node that is ready.
///
/// Its edges, the links, lead to this worker's Sends in its frontier. They carry no gradient; they
/// show the local engine, and DDP, what depends on what by way of other workers.
class Recv final : public Node {
 public:
  Recv(std::shared_ptr<NodeActions> actions, Crossing crossing, edge_list links,
       GlobalId missing_context, DeviceId origin);

  std::string name() const override { return "gradwire::Recv"; }

  const std::shared_ptr<NodeActions> actions;
  const Crossing crossing;
  /// If not 0, a link is missing because this context had been released.
  const GlobalId missing_context;
  /// Where the tensor was on its sender, and so where its gradient goes.
  const DeviceId origin;

 private:
  variable_list apply(variable_list&& inputs) override;
};

}  // namespace gradwire
