#pragma once

#include "rpc/client.h"
#include "rpc/profiler_range.h"

namespace gradwire {

/// A span in traces and in torch's profiler, for this thread's wait for the future of a call.
class CallWait {
 public:
  CallWait(const Environment& env, Peers& peers, const Call& call)
      : span_(env.timeline, mark(call)),
        range_(ProfilerRange::Verb::kWait, call.request, peers, call.callee) {}

  static TracePoint mark(const Call& call) {
    return {TracePoint::Kind::kWait, call.callee, call.number, call.request.name()};
  }

 private:
  const Span span_;
  const ProfilerRange range_;
};

}  // namespace gradwire
