#include "autograd/recorder.h"

#include <algorithm>
#include <optional>

#include "autograd/context_state.h"
#include "autograd/remote_edge_codec.h"
#include "device/devices.h"
#include "torch_internals/engine.h"
#include "torch_internals/leaves.h"

namespace gradwire {
namespace {

/// How a tensor that requires a gradient arrives.
enum class Arrival : uint8_t { kLeaf, kCutOff, kRecorded };

GlobalId read_lease(Reader& section) {
  return section.at_end() ? 0 : section.get<GlobalId>();
}

/// The hook of a leaf that had a history on the worker that it came from.
class CutOffWarning final : public torch::autograd::FunctionPreHook {
 public:
  explicit CutOffWarning(std::shared_ptr<std::atomic<bool>> warned) : warned_(std::move(warned)) {}

  variable_list operator()(const variable_list& gradients) override {
    if (!warned_->exchange(true)) {
      TORCH_WARN(
          "gradwire: gradients stop at a tensor that came from another worker outside any autograd "
          "context. Make the call inside `with autograd.context():` to let them flow back, or "
          "detach the tensor before sending it.");
    }
    return gradients;
  }

 private:
  const std::shared_ptr<std::atomic<bool>> warned_;
};

/// The builder of the dependency edges for the Recvs of one message, with one Junction for each
/// group.
class DependencyBuilder {
 public:
  struct Dependencies {
    edge_list edges;
    /// If not 0, an edge is missing because this context had been released.
    GlobalId missing_context = 0;
  };

  DependencyBuilder(PeerId self, Contexts& contexts) : self_(self), contexts_(contexts) {}

  Dependencies dependencies_of(const RemoteEdge& remote_edge) {
    walk_groups(
        remote_edge.groups, [this](GlobalId id) { return junctions_.try_emplace(id).second; },
        [this](const SendGroup& group) {
          if (group.worker != self_) return;
          Dependencies dependencies = dependencies_on(group.send_ids, group.groups);
          if (!dependencies.edges.empty()) {
            dependencies.edges = {Edge(make_node<Junction>(std::move(dependencies.edges)), 0)};
          }
          junctions_[group.id] = std::move(dependencies);
        });
    return dependencies_on(remote_edge.frontier, remote_edge.groups);
  }

 private:
  Dependencies dependencies_on(const Frontier& send_ids, const SendGroups& groups) const {
    Dependencies dependencies;
    for (const SendId& send_id : send_ids) {
      if (creator_of(send_id.id) != self_) continue;
      const std::shared_ptr<ContextState> state = contexts_.state_of(send_id);
      if (NodePtr send = state ? state->find_send(send_id.id) : NodePtr()) {
        dependencies.edges.emplace_back(std::move(send), 0);
      } else {
        dependencies.missing_context = send_id.context;
      }
    }
    // Ids depend on timing and depths do not, which matters to a deterministic pass.
    std::ranges::stable_sort(dependencies.edges, {},
                             [](const Edge& edge) { return priority_of(*edge.function); });
    for (const auto& group : groups) {
      const Dependencies& junction = junctions_.at(group->id);
      std::ranges::copy(junction.edges, std::back_inserter(dependencies.edges));
      if (junction.missing_context != 0) dependencies.missing_context = junction.missing_context;
    }
    return dependencies;
  }

  const PeerId self_;
  Contexts& contexts_;
  /// For each group, the edge to its Junction, or none if it has no Send here.
  std::unordered_map<GlobalId, Dependencies> junctions_;
};

}  // namespace

Recorder::Recorder(const Environment& env, Peers& peers, MessageCodec& codec, Contexts& contexts,
                   NodeActions& actions)
    : env_(env),
      self_(peers.self().id),
      contexts_(contexts),
      actions_(actions),
      upstream_cache_(std::make_shared<UpstreamCache>()) {
  codec.add(*this);
}

void Recorder::attach(PeerId to, CallScope scope, const Payload& payload, Writer& section) {
  if (scope.context != 0) contexts_.note_outgoing(to, scope.context);
  std::shared_ptr<ContextState> state;
  Frontiers::Message message(self_, next_number_, payload.tensors.size());
  RemoteEdgeWriter writer;
  std::optional<GlobalId> lease;
  const auto begin_entry = [&](uint32_t index, Arrival arrival) -> Writer& {
    if (!lease) {
      // The ids after a lease's are for its Sends.
      lease = is_implicit(scope.context)
                  ? make_id(self_, next_number_.fetch_add(payload.tensors.size() + 1))
                  : 0;
      section.put(*lease);
    }
    return section.put(index).put(arrival);
  };
  for (uint32_t index = 0; index < payload.tensors.size(); ++index) {
    const at::Tensor& tensor = payload.tensors[index];
    if (!tensor.defined()) continue;
    if (scope.context != 0 && has_tangent(tensor)) {
      throw Error("cannot send a dual tensor: forward-mode gradients do not cross workers");
    }
    if (!tensor.requires_grad()) continue;
    if (scope.context == 0) {
      const bool cut_off = scope.grad_enabled && !tensor.is_leaf();
      begin_entry(index, cut_off ? Arrival::kCutOff : Arrival::kLeaf);
    } else {
      // Also under no_grad, which leaves a tensor its history: the receiver may turn gradients on.
      Edge history = gradient_edge_of(tensor);
      if (!history.is_valid()) continue;  // a view made under no_grad only claims to need one
      begin_entry(index, Arrival::kRecorded).put(id_of(tensor.device()));
      if (!state)
        state = *lease != 0 ? std::make_shared<ContextState>(upstream_cache_)
                            : contexts_.find(scope.context);
      // In a released context the Send is dropped at once, and a pass that needs it says so.
      if (!state) state = std::make_shared<ContextState>();
      const SendId send_id{*lease != 0 ? *lease + 1 + index : make_id(self_, next_number_++),
                           scope.context};
      RemoteEdge remote_edge = state->frontiers.remote_edge(send_id, history.function, message);
      writer.write(remote_edge, section);
      state->add_send(send_id.id, make_node<Send>(env_.share(&actions_), std::move(remote_edge), to,
                                                  std::move(history)));
    }
  }
  if (lease.value_or(0) != 0) contexts_.leases.grant(*lease, scope.context, to, std::move(state));
}

void Recorder::withdraw(PeerId to, Reader section) {
  if (const GlobalId lease = read_lease(section)) contexts_.leases.revoke(lease, to);
}

void Recorder::arrive(PeerId from, CallScope scope, Reader section, Payload& payload) {
  if (scope.context == 0) return;
  contexts_.note_incoming(from, scope.context);
  if (const GlobalId lease = read_lease(section)) {
    if (creator_of(lease) != from) throw ProtocolError("a lease on another worker's Sends");
    payload.lease = contexts_.leases.accept(lease);
  }
}

void Recorder::open(CallScope scope, Reader section, Payload& payload) {
  read_lease(section);
  const std::shared_ptr<void> lease = std::move(payload.lease);
  RemoteEdgeReader reader;
  DependencyBuilder builder(self_, contexts_);
  while (!section.at_end()) {
    const auto index = section.get<uint32_t>();
    const Arrival arrival = section.get_enum(Arrival::kRecorded);
    if (index >= payload.tensors.size() || !payload.tensors[index].defined() ||
        payload.tensors[index].requires_grad()) {
      throw ProtocolError("a gradient for a tensor that is not there");
    }
    at::Tensor& tensor = payload.tensors[index];
    if (arrival == Arrival::kRecorded) {
      const DeviceId origin = read_device(section);
      RemoteEdge remote_edge = reader.read(scope.context, section);
      DependencyBuilder::Dependencies dependencies = builder.dependencies_of(remote_edge);
      torch::autograd::create_gradient_edge(
          tensor, make_node<Recv>(env_.share(&actions_), std::move(remote_edge),
                                  std::move(dependencies.edges), dependencies.missing_context,
                                  origin, lease));
      continue;
    }
    tensor.set_requires_grad(true);
    if (arrival == Arrival::kCutOff) {
      add_gradient_hook(tensor, std::make_unique<CutOffWarning>(warned_));
    }
  }
}

}  // namespace gradwire
