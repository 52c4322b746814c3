#pragma once

#include <string>
#include <vector>

#include "transport/ucx/library.h"

namespace gradwire::ucx {

/// A scoped collector of the warnings and errors that UCX would print on this thread. They hold the
/// cause of a failure, of which UCX's status gives only the kind.
class LogCapture {
 public:
  explicit LogCapture(const Library& ucx);
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;
  ~LogCapture();

  /// Throws an Error with what has been taken, unless `status` is UCS_OK.
  void check(ucs_status_t status) const;
  const std::vector<std::string>& lines() const { return lines_; }

 private:
  const Library& ucx_;
  std::vector<std::string> lines_;
};

}  // namespace gradwire::ucx
