#pragma once

#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/ucx/fabric.h"
#include "transport/ucx/ucp_worker.h"

namespace gradwire::ucx {

/// One UCP worker with its endpoints and pending requests, and the loop that makes progress on
/// them. It implements Fabric's operations with tagged messages. For the thread of `loop`.
class ProgressEngine {
 public:
  using Done = Fabric::Done;
  using Piece = Fabric::Piece;

  ProgressEngine(const UcpContext& context, EventLoop& loop);
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  ~ProgressEngine();

  const UcpWorker& worker() const { return worker_; }

  void connect(PeerId peer, const std::string& address, const Done& failed);
  void send(PeerId self, PeerId to, Piece piece, const Done& done);
  void receive(PeerId from, Piece piece, const Done& done);
  /// Returns whether the peer had reached this UCP worker. If not, it may yet.
  bool disconnect(PeerId peer);
  /// Disconnects every peer, and waits until `deadline` for UCX to finish that. Only the
  /// destructor, which does not wait, may follow.
  void close(TimePoint deadline);

 private:
  struct Connection {
    ucp_ep_h endpoint;
    Done failed;
    bool reached = false;  // a piece has come in, so the peer's side is set up
  };
  struct Operation {
    ProgressEngine* engine;
    PeerId peer;
    Done done;
    Piece piece = {};
    std::list<Operation>::iterator place = {};
    void* request = nullptr;
    bool is_receive = false;
    bool abandoned = false;
    ucs_status_t status = UCS_INPROGRESS;
  };

  void close_endpoint(ucp_ep_h endpoint);
  Operation& add(PeerId peer, Done done, Piece piece = {});
  ucp_request_param_t parameters(Operation& operation) const;
  void started(Operation& operation, ucs_status_ptr_t request);
  void finish(Operation& operation, ucs_status_t status);
  void report();
  void discard_unexpected(ucp_tag_t tag, ucp_tag_t mask);
  Job while_alive(Job job) const;
  void wake();
  void drive();
  void note_activity();
  bool is_awaited() const;
  Duration poll_backoff() const;
  void drive_after(Duration longest);

  const UcpContext& context_;
  const Library& ucx_ = context_.library();
  EventLoop& loop_;
  const std::shared_ptr<void> alive_ = std::make_shared<char>();
  std::list<Operation> running_;  // before `worker_`, to own its bytes until that is gone
  std::list<Operation> finished_;
  const UcpWorker worker_{context_};
  std::unordered_map<PeerId, Connection> connections_;
  std::deque<ucp_ep_h> half_open_;  // the oldest first
  std::vector<void*> closing_;      // requests
  std::optional<EventLoop::Watch> watch_;
  bool watching_ = false;
  bool woken_ = false;
  TimePoint last_activity_ = Clock::now();
  TimePoint next_poll_ = kNever;
  int idle_rounds_ = 0;
};

}  // namespace gradwire::ucx
