#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "gradwire/detail/export.h"

namespace gradwire {

/// The base of everything that gradwire throws. Thrown as such for misuse and for a failed start.
class GRADWIRE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An error that concerns one worker.
class GRADWIRE_API WorkerError : public Error {
 public:
  WorkerError(const std::string& message, std::string worker)
      : Error(message), worker_(std::move(worker)) {}

  const std::string& worker() const { return worker_; }

 private:
  std::string worker_;
};

/// The function, or a backward pass, threw on `worker()`. That worker lives on.
class GRADWIRE_API RemoteError : public WorkerError {
 public:
  using WorkerError::WorkerError;
};

/// No answer came in time. The function may still run, once.
class GRADWIRE_API CallTimeout : public WorkerError {
 public:
  using WorkerError::WorkerError;
};

/// `worker()` died, left or cannot be reached. Its values are gone; retrying cannot help.
class GRADWIRE_API WorkerLost : public WorkerError {
 public:
  using WorkerError::WorkerError;
};

}  // namespace gradwire
