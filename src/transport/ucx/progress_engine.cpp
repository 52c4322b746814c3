#ifdef GRADWIRE_UCX

#include "transport/ucx/progress_engine.h"

#include <algorithm>
#include <utility>

#include "gradwire/error.h"
#include "transport/ucx/log_capture.h"
#include "transport/ucx/pages.h"

namespace gradwire::ucx {
namespace {

constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};
constexpr ucp_tag_t kSenderOfTag = ~(Fabric::kNumbers - 1);
static_assert(kMaxPeers - 1 <= kWholeTag / Fabric::kNumbers);

/// How often UCX is driven before other jobs get a turn.
constexpr int kProgressBudget = 64;
/// UCX refuses to sleep while a peer's queue is full, which a dead peer's is for ever. After so
/// many idle rounds the engine backs off, and for longer if no operation is pending.
constexpr int kIdleRounds = 256;
constexpr Duration kShortestBackoff = std::chrono::milliseconds(1);
constexpr Duration kLongestBackoff = std::chrono::seconds(1);
/// Bounds what peers that come and go during set-up can cost.
constexpr size_t kMaxHalfOpen = 64;

ucp_tag_t tag_of(PeerId sender, uint64_t number) {
  return sender * Fabric::kNumbers + number;
}

}  // namespace

ProgressEngine::ProgressEngine(const UcpContext& context, EventLoop& loop)
    : context_(context), loop_(loop), watch_(std::in_place, loop, worker_.descriptor()) {
  wake();
}

ProgressEngine::~ProgressEngine() {
  close(Clock::now());
  for (ucp_ep_h endpoint : half_open_) close_endpoint(endpoint);  // UCX is not driven after this
  report();
  for (const Operation& operation : running_) ucx_.ucp_request_free(operation.request);
}

void ProgressEngine::close(TimePoint deadline) {
  watch_.reset();
  while (!connections_.empty()) disconnect(connections_.begin()->first);
  for (bool busy = true; busy;) {
    busy = ucx_.ucp_worker_progress(worker_.handle()) != 0;
    discard_unexpected(0, 0);
    report();
    busy = (busy || !closing_.empty()) && Clock::now() < deadline;
  }
}

void ProgressEngine::connect(PeerId peer, const std::string& address, const Done& failed) {
  ucp_ep_params_t endpoint{};
  endpoint.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
  endpoint.address = reinterpret_cast<const ucp_address_t*>(address.data());
  endpoint.err_mode = UCP_ERR_HANDLING_MODE_PEER;  // else a peer's death aborts this process
  endpoint.err_handler.arg = this;
  endpoint.err_handler.cb = [](void* self, ucp_ep_h broken, ucs_status_t status) {
    auto& engine = *static_cast<ProgressEngine*>(self);
    for (auto& [id, connection] : engine.connections_) {
      if (connection.endpoint != broken || !connection.failed) continue;
      engine.finish(engine.add(id, std::exchange(connection.failed, nullptr)), status);
    }
  };
  try {
    ucp_ep_h made = nullptr;
    const LogCapture log(ucx_);
    log.check(ucx_.ucp_ep_create(worker_.handle(), &endpoint, &made));
    connections_[peer] = {made, failed};
  } catch (const Error& error) {
    failed(error.what());
  }
  wake();
}

void ProgressEngine::send(PeerId self, PeerId to, Piece piece, const Done& done) {
  Operation& operation = add(to, done, piece);
  const auto found = connections_.find(to);
  if (found == connections_.end()) return started(operation, UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED));
  ucp_request_param_t request = parameters(operation);
  request.cb.send = [](void* /*request*/, ucs_status_t status, void* data) {
    auto& ended = *static_cast<Operation*>(data);
    ended.engine->finish(ended, status);
  };
  started(operation,
          ucx_.ucp_tag_send_nbx(found->second.endpoint, piece.bytes.data(), piece.bytes.size(),
                                tag_of(self, piece.number), &request));
}

void ProgressEngine::receive(PeerId from, Piece piece, const Done& done) {
  Operation& operation = add(from, done, piece);
  if (!connections_.contains(from))
    return started(operation, UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED));
  operation.is_receive = true;
  ucp_request_param_t request = parameters(operation);
  request.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;  // only the callback learns the size
  request.cb.recv = [](void* /*request*/, ucs_status_t status, const ucp_tag_recv_info_t* info,
                       void* data) {
    auto& ended = *static_cast<Operation*>(data);
    const bool is_short = status == UCS_OK && info->length != ended.piece.bytes.size();
    ended.engine->finish(ended, is_short ? UCS_ERR_MESSAGE_TRUNCATED : status);
  };
  started(operation, ucx_.ucp_tag_recv_nbx(worker_.handle(), piece.bytes.data(), piece.bytes.size(),
                                           tag_of(from, piece.number), kWholeTag, &request));
}

bool ProgressEngine::disconnect(PeerId peer) {
  const auto entry = connections_.extract(peer);
  if (!entry) return false;
  const Connection& connection = entry.mapped();
  std::vector<void*> receives;
  for (Operation& operation : running_) {
    if (operation.peer != peer) continue;
    // UCX never ends them if the peer has died with its queue in shared memory full.
    operation.abandoned = true;
    release_pages(operation.piece.bytes, operation.piece.device);
    if (operation.is_receive) receives.push_back(operation.request);
  }
  for (void* request : receives) ucx_.ucp_request_cancel(worker_.handle(), request);

  if (connection.reached) {
    close_endpoint(connection.endpoint);
  } else {
    // The peer's request to connect may yet come. If that finds no endpoint, UCX makes a second
    // one, and aborts on hearing of both.
    half_open_.push_back(connection.endpoint);
    if (half_open_.size() > kMaxHalfOpen) {
      close_endpoint(half_open_.front());
      half_open_.pop_front();
    }
  }
  discard_unexpected(tag_of(peer, 0), kSenderOfTag);
  wake();
  return connection.reached;
}

void ProgressEngine::close_endpoint(ucp_ep_h endpoint) {
  ucp_request_param_t force{};
  force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  force.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* request = ucx_.ucp_ep_close_nbx(endpoint, &force);
  if (UCS_PTR_IS_PTR(request)) closing_.push_back(request);
}

ProgressEngine::Operation& ProgressEngine::add(PeerId peer, Done done, Piece piece) {
  const auto place = running_.insert(running_.end(), {this, peer, std::move(done), piece});
  place->place = place;
  return *place;
}

ucp_request_param_t ProgressEngine::parameters(Operation& operation) const {
  ucp_request_param_t request{};
  request.op_attr_mask =
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  request.user_data = &operation;
  request.memory_type =
      operation.piece.device == kHostMemory ? UCS_MEMORY_TYPE_HOST : *context_.gpu_memory();
  return request;
}

void ProgressEngine::started(Operation& operation, ucs_status_ptr_t request) {
  if (UCS_PTR_IS_PTR(request)) {
    operation.request = request;
  } else {
    finish(operation, UCS_PTR_STATUS(request));
  }
  note_activity();
  wake();
}

/// May be called from inside UCX, so it leaves the rest to `report`.
void ProgressEngine::finish(Operation& operation, ucs_status_t status) {
  if (operation.abandoned) status = UCS_ERR_CANCELED;
  // What is not abandoned has a connection.
  if (operation.is_receive && status == UCS_OK) connections_.at(operation.peer).reached = true;
  if (std::exchange(operation.status, status) != UCS_INPROGRESS) return;
  finished_.splice(finished_.end(), running_, operation.place);
}

void ProgressEngine::report() {
  for (; !finished_.empty(); finished_.pop_front()) {
    const Operation& operation = finished_.front();
    if (operation.request != nullptr) ucx_.ucp_request_free(operation.request);
    operation.done(operation.status == UCS_OK ? "" : ucx_.ucs_status_string(operation.status));
  }
  std::erase_if(closing_, [&](void* request) {
    if (ucx_.ucp_request_check_status(request) == UCS_INPROGRESS) return false;
    ucx_.ucp_request_free(request);
    return true;
  });
}

/// Frees what has come and will never be asked for.
void ProgressEngine::discard_unexpected(ucp_tag_t tag, ucp_tag_t mask) {
  ucp_tag_recv_info_t info{};
  const ucp_request_param_t plain{};
  while (ucp_tag_message_h message = ucx_.ucp_tag_probe_nb(worker_.handle(), tag, mask, 1, &info)) {
    void* request = ucx_.ucp_tag_msg_recv_nbx(worker_.handle(), nullptr, 0, message, &plain);
    if (UCS_PTR_IS_PTR(request)) ucx_.ucp_request_free(request);
  }
}

Job ProgressEngine::while_alive(Job job) const {
  return [alive = std::weak_ptr(alive_), job = std::move(job)] {
    if (!alive.expired()) job();
  };
}

void ProgressEngine::wake() {
  if (!watch_ || std::exchange(woken_, true)) return;
  loop_.post(while_alive([this] {
    woken_ = false;
    drive();
  }));
}

void ProgressEngine::drive() {
  int steps = 0;
  while (steps < kProgressBudget && ucx_.ucp_worker_progress(worker_.handle()) != 0) {
    ++steps;
    report();
  }
  report();
  if (steps > 0) note_activity();
  if (steps < kProgressBudget && ucx_.ucp_worker_arm(worker_.handle()) == UCS_OK) {
    // UCX's shared memory wakes a peer by a socket, which no other network namespace can reach.
    if (is_awaited()) drive_after(poll_backoff());
    if (std::exchange(watching_, true)) return;
    watch_->when_readable([this] {
      watching_ = false;
      drive();
    });
  } else if (idle_rounds_ < kIdleRounds) {
    ++idle_rounds_;
    wake();
  } else {
    drive_after(is_awaited() ? kShortestBackoff : poll_backoff());
  }
}

void ProgressEngine::note_activity() {
  idle_rounds_ = 0;
  last_activity_ = Clock::now();
}

bool ProgressEngine::is_awaited() const {
  return !std::ranges::all_of(running_, &Operation::abandoned);
}

Duration ProgressEngine::poll_backoff() const {
  return std::clamp(Clock::now() - last_activity_, kShortestBackoff, kLongestBackoff);
}

/// Drives UCX again after `longest`, if nothing does so sooner.
void ProgressEngine::drive_after(Duration longest) {
  const TimePoint end = Clock::now() + longest;
  if (end >= next_poll_) return;
  next_poll_ = end;
  const auto awake = [this, end] {
    if (end != next_poll_) return;
    next_poll_ = kNever;
    drive();
  };
  loop_.at(end, while_alive(awake));
}

}  // namespace gradwire::ucx

#endif
