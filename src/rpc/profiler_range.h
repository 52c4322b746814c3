#pragma once

#include <cstdint>
#include <memory>

#include "cluster/peers.h"
#include "rpc/request.h"

namespace at {
struct RecordFunction;
}

namespace gradwire {

/// A range in torch's profiler, if the profiler is recording this thread, with a name like
/// those of PyTorch's RPC: `rpc_sync#function(caller -> callee)`.
class ProfilerRange {
 public:
  enum class Verb : uint8_t { kSync, kAsync, kRemote, kWait, kServe };

  /// `other` is the caller for kServe, and else the callee.
  ProfilerRange(Verb verb, const Request& request, Peers& peers, PeerId other);
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

}  // namespace gradwire
