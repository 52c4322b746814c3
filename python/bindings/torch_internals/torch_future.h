#pragma once

#include <exception>
#include <functional>
#include <memory>

#include "../gil.h"

namespace c10::ivalue {
struct Future;
}

namespace gradwire::python {

/// The C++ state inside a `torch.futures.Future`, which is all that `wait_all` and `collect_all`
/// look at. It hides torch's slowest headers. Needs the GIL, but not to be dropped.
///
/// Assumes that the Python class wraps a PythonFutureWrapper, and that torch reads a result only
/// through `PyObjectHolder::getPyObject`.
class TorchFuture {
 public:
  explicit TorchFuture(py::handle future);

  /// False if torch was built with a pybind11 that shares no types or errors with this one.
  static bool is_usable();

  bool is_done() const;
  /// `on_read`, if any, runs on each thread that takes the result, by whatever function of torch's.
  void set_result(py::object result, std::function<void()> on_read) const;
  void set_error(std::exception_ptr error) const;
  void when_done(std::function<void()> job) const;

 private:
  std::shared_ptr<c10::ivalue::Future> future_;
};

}  // namespace gradwire::python
