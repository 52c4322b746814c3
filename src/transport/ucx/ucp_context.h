#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/ucx/adapters.h"
#include "transport/ucx/library.h"
#include "transport/ucx/log_capture.h"

namespace gradwire::ucx {

/// An owned `ucp_context`, configured for gradwire. For one thread.
class UcpContext {
 public:
  /// Throws Error, with what UCX had to say.
  explicit UcpContext(const std::string& host);
  UcpContext(const UcpContext&) = delete;
  UcpContext& operator=(const UcpContext&) = delete;
  ~UcpContext();

  const Library& library() const { return ucx_; }
  ucp_context_h handle() const { return handle_.get(); }
  /// What UCX warned of while starting.
  const std::vector<std::string>& warnings() const { return warnings_; }
  /// The kind of GPU memory that this UCX can move, if any.
  std::optional<ucs_memory_type_t> gpu_memory() const { return gpu_memory_; }

  /// The lines that concern the user: UCX also complains of each of gradwire's settings that none
  /// of its transports took.
  static std::vector<std::string> warnings_in(const LogCapture& log);

 private:
  /// A guard that refuses UCX in a child that was forked while UCX ran, and so lacks its thread.
  struct ForkGuard {
    ForkGuard();
    ForkGuard(const ForkGuard&) = delete;
    ForkGuard& operator=(const ForkGuard&) = delete;
    ~ForkGuard();
  };

  const ForkGuard fork_guard_;
  const Adapters adapters_;
  /// The hooks keep the cache of registered memory right, which only RDMA needs.
  const Library& ucx_ = Library::load(!adapters_.rdma_ports.empty());
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> handle_{nullptr, ucx_.ucp_cleanup};
  std::vector<std::string> warnings_;
  std::optional<ucs_memory_type_t> gpu_memory_;
};

}  // namespace gradwire::ucx
