#pragma once

#include "observe/status/status_service.h"
#include "observe/trace/trace_collector.h"
#include "observe/trace/trace_recorder.h"

namespace gradwire {

/// One worker's part in seeing inside a job. It answers on the thread that reads the question, so
/// it needs neither a pool thread nor the GIL, and a graceful shutdown does not wait for it.
class Observer {
 public:
  Observer(const Environment& env, Peers& peers, const StatusService::Sources& sources);

  StatusService status;
  TraceRecorder recorder;
  TraceCollector collector;
};

}  // namespace gradwire
