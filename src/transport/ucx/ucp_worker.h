#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/ucx/ucp_context.h"

namespace gradwire::ucx {

/// An owned `ucp_worker`: an address, and the queues behind it. For its context's thread.
class UcpWorker {
 public:
  /// Throws Error, with what UCX had to say.
  explicit UcpWorker(const UcpContext& context);
  UcpWorker(const UcpWorker&) = delete;
  UcpWorker& operator=(const UcpWorker&) = delete;
  ~UcpWorker();

  ucp_worker_h handle() const { return handle_.get(); }
  /// Readable when an armed UCP worker has something to do.
  int descriptor() const { return descriptor_; }
  const std::string& address() const { return address_; }
  /// Whether it has a transport that is not a network, such as shared memory.
  bool has_local_transport() const { return has_local_transport_; }
  /// What UCX warned of while making it.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  const Library& ucx_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> handle_{nullptr, ucx_.ucp_worker_destroy};
  int descriptor_ = -1;
  std::string address_;
  bool has_local_transport_ = false;
  std::vector<std::string> warnings_;
};

}  // namespace gradwire::ucx
