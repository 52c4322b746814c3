#ifdef GRADWIRE_UCX

#include "transport/ucx/ucp_context.h"

#include <unistd.h>

#include <atomic>

#include "base/text.h"
#include "gradwire/error.h"

namespace gradwire::ucx {
namespace {

std::atomic<int> live_contexts = 0;
std::atomic<pid_t> owning_process = 0;

using Config = std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)>;

Adapters choose_adapters(const std::string& host) {
  Adapters adapters = Adapters::of(host);
  if (adapters.list().empty()) {
    throw Error(concat("UCX_NET_DEVICES allows neither an active RDMA port nor the interface of ",
                       host, ", which is this worker's address"));
  }
  return adapters;
}

/// The major and the minor version.
std::pair<unsigned, unsigned> version_of(const Library& ucx) {
  std::pair<unsigned, unsigned> version;
  unsigned release = 0;
  ucx.ucp_get_version(&version.first, &version.second, &release);
  return version;
}

/// Older ones serve one GPU, and only on a thread that has its CUDA context.
constexpr std::pair kFirstWithCuda{1U, 19U};
constexpr std::pair kFirstWithIpcLimit{1U, 22U};

Config configure(const Library& ucx, const LogCapture& log, const Adapters& adapters) {
  ucp_config_t* read = nullptr;
  log.check(ucx.ucp_config_read(nullptr, nullptr, &read));
  Config config(read, ucx.ucp_config_release);
  const auto set = [&](const char* name, const std::string& value) {
    log.check(ucx.ucp_config_modify(config.get(), name, value.c_str()));
  };
  const auto unset = [](const char* name) { return !environment(concat("UCX_", name).c_str()); };

  set("NET_DEVICES", adapters.list());
  // UCX's TCP port lets anyone write to this process's memory, and is no faster than the link.
  // Its System V memory is open to the user's whole group.
  if (unset("TLS")) set("TLS", "^tcp,sysv");
  // The link finds dead peers, and an idle worker stays asleep.
  if (unset("KEEPALIVE_INTERVAL")) set("KEEPALIVE_INTERVAL", "inf");
  // Without this, shared memory is not offered to endpoints that outlive their peers.
  if (unset("MM_ERROR_HANDLING")) set("MM_ERROR_HANDLING", "y");
  // One unreachable peer must not block the others. The name depends on UCX's version.
  if (unset("TCP_CONN_NB")) {
    for (const char* name : {"CONN_NB", "TCP_CONN_NB"})
      ucx.ucp_config_modify(config.get(), name, "y");
  }
  // While a peer has a segment of torch's allocator mapped, freeing it returns no memory.
  if (version_of(ucx) >= kFirstWithIpcLimit) {
    if (unset("CUDA_IPC_CACHE_MAX_SIZE")) set("CUDA_IPC_CACHE_MAX_SIZE", "256M");
  } else if (version_of(ucx) >= kFirstWithCuda) {
    if (unset("CUDA_IPC_CACHE")) set("CUDA_IPC_CACHE", "n");
  }
  return config;
}

std::optional<ucs_memory_type_t> find_gpu_memory(const Library& ucx, const LogCapture& log,
                                                 ucp_context_h context) {
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  log.check(ucx.ucp_context_query(context, &attributes));
  const auto has = [&](ucs_memory_type_t type) {
    return (attributes.memory_types >> type & 1U) != 0;
  };
  if (has(UCS_MEMORY_TYPE_CUDA) && version_of(ucx) >= kFirstWithCuda) return UCS_MEMORY_TYPE_CUDA;
  if (has(UCS_MEMORY_TYPE_ROCM)) return UCS_MEMORY_TYPE_ROCM;
  return std::nullopt;
}

}  // namespace

UcpContext::ForkGuard::ForkGuard() {
  if (live_contexts > 0 && owning_process != getpid()) {
    throw Error("this process was forked from one that was using UCX");
  }
  owning_process = getpid();
  ++live_contexts;
}

UcpContext::ForkGuard::~ForkGuard() {
  --live_contexts;
}

UcpContext::UcpContext(const std::string& host) : adapters_(choose_adapters(host)) {
  const LogCapture log(ucx_);
  const Config config = configure(ucx_, log, adapters_);

  ucp_params_t features{};
  features.field_mask = UCP_PARAM_FIELD_FEATURES;
  features.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  log.check(ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &features, config.get(), &context));
  handle_.reset(context);
  gpu_memory_ = find_gpu_memory(ucx_, log, context);
  warnings_ = warnings_in(log);
}

UcpContext::~UcpContext() {
  const LogCapture ignored(ucx_);  // it lists the memory of transfers to lost peers as leaks
  handle_.reset();
}

std::vector<std::string> UcpContext::warnings_in(const LogCapture& log) {
  std::vector<std::string> lines = log.lines();
  std::erase_if(lines, [](const std::string& line) {
    return line.find("CONN_NB") != std::string::npos ||
           line.find("CUDA_IPC_CACHE") != std::string::npos ||
           line.find("MM_ERROR_HANDLING") != std::string::npos;
  });
  return lines;
}

}  // namespace gradwire::ucx

#endif
