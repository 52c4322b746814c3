#pragma once

#include <exception>
#include <memory>
#include <string_view>

#include "base/failure.h"
#include "base/unobserved_error.h"
#include "gil.h"

/// Errors between C++ and Python. Everything here needs the GIL.
namespace gradwire::python {

/// Bytes that are not UTF-8 are escaped rather than refused.
py::str to_text(std::string_view text);

py::object to_exception(const Failure& failure);
py::object to_exception(const std::exception_ptr& error);

/// As Embedder::describe. `function` is the one that raised it, if known.
Failure describe(py::handle exception, py::handle function = py::none());

/// In the form in which torch's engine carries a Python exception.
std::exception_ptr to_exception_ptr(py::handle exception);

/// The error of a failed future. Each wait raises a fresh exception from it: a stored one would
/// hold the waiter's frames, and they the future, in a cycle that Python's collector cannot see.
class StoredFailure : public std::runtime_error {
 public:
  StoredFailure(Failure failure, std::shared_ptr<UnobservedError> unobserved)
      : std::runtime_error(failure.message),
        failure_(std::move(failure)),
        unobserved_(std::move(unobserved)) {}

  /// For raising it to the user.
  const Failure& read() const {
    unobserved_->mark_observed();
    return failure_;
  }

 private:
  Failure failure_;
  std::shared_ptr<UnobservedError> unobserved_;
};

void register_error_translation();

}  // namespace gradwire::python
