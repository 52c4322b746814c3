#pragma once

#include "observe/status/status_service.h"
#include "observe/trace/trace_collector.h"
#include "observe/trace/trace_recorder.h"

namespace gradwire {

/// One worker's status and trace services. They answer on the thread that reads the query, so they
/// need neither a pool thread nor the GIL, and a graceful shutdown does not wait for them.
class Observer {
 public:
  Observer(const Environment& env, Peers& peers, const StatusService::Sources& sources);

  StatusService status;
  TraceRecorder recorder;
  TraceCollector collector;
};

}  // namespace gradwire
