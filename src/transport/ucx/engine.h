#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/ucx/fabric.h"
#include "transport/ucx/mailbox.h"

namespace gradwire::ucx {

/// Does what Fabric promises, with the tagged messages of one mailbox. For the thread of `loop`.
class Engine {
 public:
  using Done = Fabric::Done;
  using Piece = Fabric::Piece;

  Engine(const Session& session, EventLoop& loop);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  const Mailbox& mailbox() const { return mailbox_; }
  /// Whether a piece has come in, which shows that its sender has opened the mailbox.
  bool was_reached() const { return was_reached_; }

  void connect(PeerId peer, const std::string& address, const Done& failed);
  void send(PeerId self, PeerId to, Piece piece, const Done& done);
  void receive(PeerId from, Piece piece, const Done& done);
  void disconnect(PeerId peer);
  /// Disconnects every peer, and waits until `deadline` for UCX to finish that. The destructor
  /// does not wait.
  void close(TimePoint deadline);

 private:
  struct Connection {
    ucp_ep_h endpoint;
    Done failed;
  };
  struct Operation {
    Engine* engine;
    PeerId peer;
    Done done;
    Piece piece = {};
    std::list<Operation>::iterator place = {};
    void* request = nullptr;
    bool is_receive = false;
    bool abandoned = false;
    ucs_status_t status = UCS_INPROGRESS;
  };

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
  Duration growing_nap() const;
  void nap(Duration longest);

  const Session& session_;
  const Library& ucx_ = session_.library();
  EventLoop& loop_;
  const std::shared_ptr<void> alive_ = std::make_shared<char>();
  std::list<Operation> running_;  // before `mailbox_`, to own its bytes until that is gone
  std::list<Operation> finished_;
  const Mailbox mailbox_{session_};
  std::unordered_map<PeerId, Connection> connections_;
  std::vector<void*> closing_;  // requests
  std::optional<EventLoop::Watch> watch_;
  bool was_reached_ = false;
  bool watching_ = false;
  bool woken_ = false;
  TimePoint last_activity_ = Clock::now();
  TimePoint nap_end_ = kNever;
  int idle_rounds_ = 0;
};

}  // namespace gradwire::ucx
