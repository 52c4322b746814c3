#pragma once

#include <memory>
#include <string>

#include "observe/trace/trace_collector.h"
#include "observe/trace/trace_file.h"

namespace gradwire {

/// One trace, from its start to its file, under the C++ API and the Python one alike.
class Tracing {
 public:
  /// Throws FileError, with nothing started.
  Tracing(TraceCollector& collector, std::string path, Duration timeout);
  Tracing(const Tracing&) = delete;
  Tracing& operator=(const Tracing&) = delete;
  /// Without a `finish` before it, this writes nothing.
  ~Tracing();

  /// Writes the file, even if its wait is interrupted, and logs whose events are incomplete.
  /// Does nothing a second time, or in a forked child. Throws FileError.
  void finish();

  const Environment& env() const { return collector_->env(); }

 private:
  void write();

  const std::shared_ptr<TraceCollector> collector_;
  TraceFile file_;
  const uint64_t number_;
  bool finished_ = false;
};

}  // namespace gradwire
