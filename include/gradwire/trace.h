#pragma once

#include <memory>
#include <string>

#include "gradwire/options.h"

namespace gradwire {

class Tracing;
class Worker;

/// Records what all the workers of a job do while it lives, and writes that as one file that
/// Perfetto opens. Traces may overlap, and may outlive their worker. For one thread at a time.
class GRADWIRE_API Trace {
 public:
  /// Every worker is recording when this returns, except those that were silent for `timeout`.
  /// Throws Error, with nothing started, if `path` cannot be written.
  Trace(const Worker& worker, const std::string& path, Timeout timeout = std::chrono::seconds(5));
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Finishes, and logs an error instead of throwing it.
  ~Trace();

  /// Stops recording and writes the file; throws Error if that fails. Does nothing a second time.
  void finish();

 private:
  const std::unique_ptr<Tracing> tracing_;
};

}  // namespace gradwire
