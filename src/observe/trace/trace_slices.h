#pragma once

#include "observe/trace/recording.h"
#include "observe/trace/trace_json.h"

namespace gradwire {

/// Writes each worker as a process, with its trace points paired into the slices that
/// docs/guide/observing.md lists. What began before the trace is left out, and what outlasts it is
/// cut at its end.
void write_trace(const Recording& recording, TraceJson& json);

}  // namespace gradwire
