#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/environment.h"
#include "base/mutex.h"
#include "cluster/failure_detector.h"
#include "cluster/link_stats.h"
#include "cluster/member_directory.h"
#include "protocol/router.h"
#include "transport/link.h"

namespace gradwire {

/// A worker's connection table: the links to each member of the job, and which members are lost.
/// The layers above send and receive through it. Thread-safe once started.
///
/// A link that breaks or stays silent ends that incarnation of the peer for this worker, for good.
/// A layer that keeps state for a peer checks `is_lost` under its own lock before it adds any, and
/// drops it in its `on_lost` callback, which runs after the peer's last frame.
class Peers final : private Network::Listener, private FailureDetector::Links {
 public:
  Peers(const Environment& env, Network& network, MemberList member_list, Duration failure_timeout);

  /// These three are for the time before `start`.
  void handle(MessageType type, Router::Handler handler) {
    router_.handle(type, std::move(handler));
  }
  void on_lost(std::function<void(PeerId)> callback);
  /// Runs after `admit`, under the rules of Network::Listener.
  void on_admitted(std::function<void(PeerId)> callback) { on_admitted_ = std::move(callback); }

  void start();
  /// Closes all links, then runs the `on_lost` callbacks for every member, this one too.
  void stop();

  const Member& self() const { return self_; }
  bool is_dynamic() const { return dynamic_; }

  /// The newest incarnation. Throws if there never was one.
  const Member& find(std::string_view name);
  const Member& find(int rank);
  /// Throws if there is no such member.
  const Member& member(PeerId id);
  /// The members that can be found, by id. Of a dynamic group, only those that are still in it.
  std::vector<const Member*> members();

  /// Opens a link if there is none. Drops the frame if the peer is lost. A frame to this worker
  /// itself is handled before `send` returns, so hold no lock that its handler takes.
  void send(PeerId to, FrameView frame);
  void send(PeerId to, const Writer& head) { send(to, FrameView{head.view()}); }
  /// Messages that are made under a lock, and sent once it is released.
  using Deferred = std::vector<std::pair<PeerId, Writer>>;
  void send(const Deferred& messages);
  /// `frame` as it would arrive, in memory of its own.
  Frame copy(FrameView frame);
  /// Sends a result of `copy`. To this worker itself that takes no more memory.
  void send_copy(PeerId to, Frame frame);

  /// Gives a peer up. Both ends see the other as lost, for this reason.
  void disconnect(PeerId id, const std::string& reason) override;

  /// Opens a link if there is none, so as to see the peer die. False if it is lost already.
  bool watch(PeerId id);
  bool is_lost(PeerId id);
  /// True from the start of `stop`. From then on nobody is lost until all links have closed, and
  /// then everybody is.
  bool is_stopping() const { return stopping_; }
  /// Why `operation` cannot go on with a peer that is lost or leaving.
  Failure loss(PeerId id, std::string_view operation);

  /// In a dynamic group: makes a member findable, or notes that it takes no more calls.
  void admit(PeerId id);
  void note_leaving(PeerId id);
  bool takes_calls(PeerId id);

  /// As Link::kind; empty without a link.
  std::string link_kind(PeerId id);

  struct LinkState {
    const Member* peer;
    /// As Link::kind, or "closed".
    std::string kind;
    const LinkStats::Flows* traffic;
  };
  /// One for each peer that this worker has, or once had, a link to. By id.
  std::vector<LinkState> links();
  /// Why a peer is lost, or about to be.
  std::optional<std::string> end_reason(PeerId id);

 private:
  struct Peer {
    const Member& member;
    /// The first is the one to send on. There are two if both ends dialled at once.
    std::vector<std::shared_ptr<Link>> links = {};
    std::optional<std::string> end_reason = std::nullopt;
    bool lost = false;
    bool leaving = false;
    /// How many of the directory's records the peer has been sent, or does not need.
    size_t records_sent = 0;
  };

  bool on_accept(PeerId id, std::string_view greeting, std::shared_ptr<Link> link) override;
  std::string why_refused(PeerId id) override;
  void on_frame(PeerId from, Frame frame) override;
  void on_closed(PeerId id, const Link& link, const std::string& reason) override;

  std::optional<std::vector<FailureDetector::Counters>> read_counters() override;
  void send_heartbeat(PeerId to, MessageType type) override { send(to, message(type)); }

  Peer& peer(PeerId id) REQUIRES(mutex_);
  Peer& add(Member member) REQUIRES(mutex_);
  void send_new_members(Peer& target) REQUIRES(mutex_);
  void on_members(Reader& in);
  std::shared_ptr<Link> link_to(PeerId id, bool may_name_others);

  const Environment& env_;
  Network& network_;
  const Member self_;
  const bool dynamic_;
  Router router_;
  FailureDetector failure_detector_;
  std::vector<std::function<void(PeerId)>> lost_callbacks_;
  std::function<void(PeerId)> on_admitted_;
  LinkStats stats_;
  std::atomic<bool> stopping_ = false;

  Mutex mutex_;
  MemberDirectory directory_ GUARDED_BY(mutex_);
  std::unordered_map<PeerId, Peer> peers_ GUARDED_BY(mutex_);  // never erased
  std::vector<PeerId> linked_ GUARDED_BY(mutex_);
  bool stopped_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
