#ifdef GRADWIRE_UCX

#include "transport/ucx/ucp_worker.h"

#include "transport/ucx/log_capture.h"

namespace gradwire::ucx {
namespace {

std::string address_of(const Library& ucx, const LogCapture& log, ucp_worker_h worker,
                       uint32_t flags) {
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
  attributes.address_flags = flags;
  log.check(ucx.ucp_worker_query(worker, &attributes));
  std::string address(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucx.ucp_worker_release_address(worker, attributes.address);
  return address;
}

}  // namespace

UcpWorker::UcpWorker(const UcpContext& context) : ucx_(context.library()) {
  const LogCapture log(ucx_);
  ucp_worker_params_t threading{};
  threading.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  threading.thread_mode = UCS_THREAD_MODE_SINGLE;
  ucp_worker_h made = nullptr;
  log.check(ucx_.ucp_worker_create(context.handle(), &threading, &made));
  handle_.reset(made);
  log.check(ucx_.ucp_worker_get_efd(made, &descriptor_));
  address_ = address_of(ucx_, log, made, 0);
  has_local_transport_ =
      address_of(ucx_, log, made, UCP_WORKER_ADDRESS_FLAG_NET_ONLY).size() < address_.size();
  warnings_ = UcpContext::warnings_in(log);
}

UcpWorker::~UcpWorker() {
  const LogCapture ignored(ucx_);  // it lists each transfer to a lost peer as a leak
  handle_.reset();
}

}  // namespace gradwire::ucx

#endif
