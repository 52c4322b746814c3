#include "saved_hooks.h"

#include <ATen/ops/linspace.h>

#include <atomic>

#include "errors.h"
#include "rpc/call_scope.h"
#include "torch_internals/default_hooks.h"

namespace gradwire::python {
namespace {

/// No shorter type of number holds these.
at::Tensor probe_values() {
  return at::linspace(-3.1, 2.7, 64, at::kFloat);
}

bool has_users_saved_hooks() {
  const py::handle pack = innermost_pack_hook();
  if (!pack) return false;
  const std::string module = py::str(py::getattr(pack, "__module__", py::none()));
  return !module.starts_with("torch.");
}

}  // namespace

struct SavedHooksProbe::Saved {
  const std::function<at::Tensor()> unpack = save_with_default_hooks(probe_values());
  std::atomic<bool> passed = false;

  /// Unpacks only once, since hooks may free what they return.
  void check() {
    if (passed.exchange(true)) return;
    const at::Tensor unpacked = unpack();
    if (unpacked.scalar_type() == at::kFloat && unpacked.cpu().equal(probe_values())) return;
    passed = false;
    throw Error(
        "a remote call was made under saved-tensor hooks that change the values they save. Hooks "
        "do not follow a call, so the gradients would differ from those of one process. Make the "
        "call outside the hooks, and enter them inside the remote function");
  }
};

SavedHooksProbe SavedHooksProbe::of_this_thread() {
  SavedHooksProbe probe;
  if (has_users_saved_hooks() && c10::GradMode::is_enabled() && CallScope::current_context() != 0) {
    probe.saved_ = std::make_shared<Saved>();
  }
  return probe;
}

void SavedHooksProbe::attach_to(const Payload& reply) const {
  if (!saved_) return;
  for (const at::Tensor& tensor : reply.tensors) {
    if (!tensor.defined() || !tensor.grad_fn()) continue;
    tensor.register_hook([saved = saved_](const at::Tensor&) { saved->check(); });
  }
}

void SavedHooksProbe::check_now() const {
  if (!saved_) return;
  try {
    saved_->check();
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    // Some hooks can unpack only in a backward pass. `to_here` under them still checks.
    const py::object error = to_exception(std::current_exception());
    if (PyErr_GivenExceptionMatches(error.ptr(), PyExc_Exception) == 0) {
      std::rethrow_exception(to_exception_ptr(error));
    }
  }
}

}  // namespace gradwire::python
