#include "torch_future.h"

#include <torch/csrc/jit/python/pybind_utils.h>

namespace gradwire::python {
namespace {

/// torch's own holder needs symbols that it does not export. A future only hands the object back.
class ResultHolder final : public c10::ivalue::PyObjectHolder {
 public:
  ResultHolder(py::object result, std::function<void()> on_read)
      : address_(result.ptr()), result_(std::move(result)), on_read_(std::move(on_read)) {}

  PyObject* getPyObject() override {
    if (on_read_) on_read_();
    return address_;
  }
  c10::InferredType tryToInferType() override { return {std::string(kOpaque)}; }
  c10::IValue toIValue(const c10::TypePtr& /*type*/, std::optional<int32_t> /*size*/) override {
    throw std::runtime_error(kOpaque);
  }
  std::string toStr() override { return "<the result of a call>"; }
  std::vector<at::Tensor> extractTensors() override { return {}; }

 private:
  static constexpr const char* kOpaque = "TorchScript cannot use the result of a gradwire call";

  PyObject* const address_;
  const GilSafeObject result_;
  const std::function<void()> on_read_;
};

}  // namespace

TorchFuture::TorchFuture(py::handle future) {
  const auto& inner = future.cast<torch::jit::PythonFutureWrapper&>().fut;
  future_ = {inner.get(), [inner](c10::ivalue::Future*) {}};
}

bool TorchFuture::is_usable() {
  return py::isinstance<torch::jit::PythonFutureWrapper>(
      py::module_::import("torch.futures").attr("Future")());
}

bool TorchFuture::is_done() const {
  return future_->completed();
}

void TorchFuture::set_result(py::object result, std::function<void()> on_read) const {
  c10::intrusive_ptr<c10::ivalue::PyObjectHolder> holder =
      c10::make_intrusive<ResultHolder>(std::move(result), std::move(on_read));
  future_->markCompleted(std::move(holder));
}

void TorchFuture::set_error(std::exception_ptr error) const {
  future_->setError(std::move(error));
}

void TorchFuture::when_done(std::function<void()> job) const {
  future_->addCallback([job = std::move(job)](c10::ivalue::Future&) { job(); });
}

}  // namespace gradwire::python
