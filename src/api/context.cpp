#include "gradwire/context.h"

#include "autograd/backward.h"
#include "autograd/context_state.h"
#include "runtime/runtime.h"

namespace gradwire {

Context::Context(Worker& worker)
    : runtime_(runtime_of(worker).shared_from_this()),
      outer_(static_cast<int64_t>(CallScope::current_context())),
      id_(static_cast<int64_t>(runtime_->contexts.enter())) {}

Context::~Context() {
  runtime_->contexts.leave(id_, outer_);
}

void Context::backward(const std::vector<at::Tensor>& roots, const BackwardOptions& options) const {
  runtime_->backward().run(id_, roots, options.grad_tensors, options.retain_graph,
                           options.create_graph);
}

at::Tensor Context::gradient(const at::Tensor& leaf) const {
  return runtime_->contexts.get(id_)->gradients.of(leaf);
}

RecordingGuard::RecordingGuard(Worker& worker)
    : outer_(static_cast<int64_t>(runtime_of(worker).contexts.enter_implicit())) {}

RecordingGuard::~RecordingGuard() {
  CallScope::exchange_context(outer_);
}

at::Tensor Worker::gradient(int64_t context_id, const at::Tensor& leaf) const {
  return runtime_of(*this).contexts.get(context_id)->gradients.of(leaf);
}

}  // namespace gradwire
