#include "autograd/recorder.h"

#include <algorithm>

#include "autograd/context_state.h"
#include "device/devices.h"

namespace gradwire {
namespace {

/// How a tensor that requires a gradient arrives.
enum class Arrival : uint8_t { kLeaf, kCutOff, kRecorded };

/// On a leaf that had a history on the worker that it came from.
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

}  // namespace

Recorder::Recorder(const Environment& env, Peers& peers, Courier& courier, Contexts& contexts,
                   NodeActions& actions)
    : env_(env), self_(peers.self().id), contexts_(contexts), actions_(actions) {
  courier.add(*this);
}

void Recorder::attach(PeerId to, Scope scope, const Payload& payload, Writer& section) {
  if (scope.context != 0) contexts_.note_outgoing(to, scope.context);
  std::shared_ptr<ContextState> state;
  for (uint32_t index = 0; index < payload.tensors.size(); ++index) {
    const at::Tensor& tensor = payload.tensors[index];
    if (!tensor.defined()) continue;
    if (scope.context != 0 && tensor._fw_grad(/*level=*/0).defined()) {
      throw Error("cannot send a dual tensor: forward-mode gradients do not cross workers");
    }
    if (!tensor.requires_grad()) continue;
    if (scope.context == 0) {
      const bool cut_off = scope.grad_enabled && !tensor.is_leaf();
      section.put(index).put(cut_off ? Arrival::kCutOff : Arrival::kLeaf);
    } else {
      // Also under no_grad, which leaves a tensor its history: the receiver may turn gradients on.
      Edge history = torch::autograd::impl::gradient_edge(tensor);
      if (!history.is_valid()) continue;  // a view made under no_grad only claims to need one
      if (!state) state = contexts_.find(scope.context);
      // In a released context the Send is dropped at once, and a pass that needs it says so.
      if (!state) state = std::make_shared<ContextState>();
      record_send(to, scope.context, *state, std::move(history),
                  section.put(index).put(Arrival::kRecorded).put(id_of(tensor.device())));
    }
  }
}

void Recorder::record_send(PeerId to, GlobalId context, ContextState& state, Edge history,
                           Writer& section) {
  const GlobalId id = make_id(self_, next_number_++);
  Crossing crossing = state.frontiers.crossing({id, context}, history.function);
  write_frontier(crossing.frontier, section.put(id).put(crossing.depth));
  state.add_send(
      id, make_node<Send>(env_.share(&actions_), std::move(crossing), to, std::move(history)));
}

void Recorder::arrive(PeerId from, Scope scope, Reader /*section*/, Payload& /*payload*/) {
  if (scope.context != 0) contexts_.note_incoming(from, scope.context);
}

void Recorder::open(Scope scope, Reader section, Payload& payload) {
  while (!section.at_end()) {
    const auto index = section.get<uint32_t>();
    const Arrival arrival = section.get_enum(Arrival::kRecorded);
    if (index >= payload.tensors.size() || !payload.tensors[index].defined() ||
        payload.tensors[index].requires_grad()) {
      throw ProtocolError("a gradient for a tensor that is not there");
    }
    at::Tensor& tensor = payload.tensors[index];
    if (arrival == Arrival::kRecorded) {
      record_recv(scope.context, section, tensor);
      continue;
    }
    tensor.set_requires_grad(true);
    if (arrival == Arrival::kCutOff) {
      torch::autograd::impl::add_hook(tensor, std::make_unique<CutOffWarning>(warned_));
    }
  }
}

void Recorder::record_recv(GlobalId context, Reader& section, at::Tensor& tensor) {
  const DeviceId origin = read_device(section);
  const SendName send{section.get<GlobalId>(), context};
  const auto depth = section.get<uint64_t>();
  Crossing crossing{send, read_frontier(section), depth};

  edge_list links;
  GlobalId missing_context = 0;
  for (const SendName& name : crossing.frontier) {
    if (creator_of(name.id) != self_) continue;
    const std::shared_ptr<ContextState> state = contexts_.find(name.context);
    if (NodePtr linked = state ? state->find_send(name.id) : NodePtr()) {
      links.emplace_back(std::move(linked), 0);
    } else {
      missing_context = name.context;
    }
  }
  // Ids depend on timing and depths do not, which matters to a deterministic pass.
  std::ranges::stable_sort(links, {},
                           [](const Edge& link) { return link.function->sequence_nr(); });
  torch::autograd::create_gradient_edge(
      tensor, make_node<Recv>(env_.share(&actions_), std::move(crossing), std::move(links),
                              missing_context, origin));
}

}  // namespace gradwire
