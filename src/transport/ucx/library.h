#pragma once

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

namespace gradwire::ucx {

#define GRADWIRE_UCX_FUNCTIONS(X) \
  X(ucp_cleanup)                  \
  X(ucp_config_modify)            \
  X(ucp_config_read)              \
  X(ucp_config_release)           \
  X(ucp_context_query)            \
  X(ucp_ep_close_nbx)             \
  X(ucp_ep_create)                \
  X(ucp_get_version)              \
  X(ucp_init_version)             \
  X(ucp_request_cancel)           \
  X(ucp_request_check_status)     \
  X(ucp_request_free)             \
  X(ucp_tag_msg_recv_nbx)         \
  X(ucp_tag_probe_nb)             \
  X(ucp_tag_recv_nbx)             \
  X(ucp_tag_send_nbx)             \
  X(ucp_worker_arm)               \
  X(ucp_worker_create)            \
  X(ucp_worker_destroy)           \
  X(ucp_worker_get_efd)           \
  X(ucp_worker_progress)          \
  X(ucp_worker_query)             \
  X(ucp_worker_release_address)   \
  X(ucs_log_push_handler)         \
  X(ucs_status_string)

/// The table of UCX's functions, loaded at run time. Merely loading UCX changes a process, so
/// nothing links against it.
struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a name
#define GRADWIRE_UCX_POINTER(name) decltype(&::name) name = nullptr;
  GRADWIRE_UCX_FUNCTIONS(GRADWIRE_UCX_POINTER)
#undef GRADWIRE_UCX_POINTER

  /// Loads UCX for good, and leaves the process's signal handlers as they were. Throws Error.
  /// The first call decides whether UCX may patch mmap and its kin.
  static const Library& load(bool memory_hooks);
};

}  // namespace gradwire::ucx
