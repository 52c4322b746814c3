#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/promise.h"
#include "cluster/peers.h"
#include "cluster/work_tracker.h"

namespace gradwire {

/// The barrier protocol among any subset of the workers. Thread-safe.
///
/// The member with the lowest id leads. It counts each member's arrivals, so that the n-th arrivals
/// of all form a round, and it alone decides how a round ends.
class Barriers {
 public:
  /// The identity of a barrier: its members, in any order, and its topic.
  struct Id {
    std::vector<PeerId> members;
    uint64_t topic = 0;

    auto operator<=>(const Id&) const = default;
  };

  Barriers(const Environment& env, Peers& peers, WorkTracker& work_tracker);

  /// Waits for the other members. Raises through the Embedder if one is lost or gives up, or at the
  /// timeout (zero for never). A round that fails does so for all, also for those that come later.
  ///
  /// If any member `has_more`, all get one new topic, under which they must go on. Else zero.
  uint64_t wait(Id barrier, Duration timeout, bool has_more = false);

  /// Arrives at the next round, and fails that round with `failure`.
  void abandon(Id barrier, const Failure& failure);

  struct Wait {
    PeerId member;
    /// The first of those that have yet to arrive.
    PeerId absent;
    TimePoint since;
  };
  /// At most `most` of the members that wait in a round that this worker leads.
  std::vector<Wait> waits(size_t most);

  /// How many threads wait here, and how many of the rounds that this worker leads are open.
  size_t size();

 private:
  enum class Step : uint8_t { kArrive, kAbandon, kGiveUp, kOutcome, kAck };

  struct Waiter {
    PeerId leader = 0;
    Promise<uint64_t> outcome;
    /// On the leader: the members that may not have the outcome yet.
    std::set<PeerId> unacknowledged;  // guarded by Barriers::mutex_
    Event acknowledged;

    void note_ack(PeerId member) {
      if (unacknowledged.erase(member) != 0 && unacknowledged.empty()) acknowledged.set();
    }
  };

  struct Arrival {
    uint64_t ticket;
    TimePoint time;
    bool has_more;
  };
  using Round = std::map<PeerId, Arrival>;

  /// The rounds of one barrier. They are erased whenever all members have arrived at all of them.
  struct Series {
    std::map<PeerId, uint64_t> arrivals;
    uint64_t all_arrivals = 0;
    uint64_t opened = 0;
    std::map<uint64_t, Round> open;
    Failure last_failure;
  };

  static Writer head(Step step, uint64_t ticket);
  static Writer head(Step step, uint64_t ticket, const Id& barrier);
  static Writer outcome(uint64_t ticket, uint64_t ack_ticket, const std::optional<Failure>& failure,
                        uint64_t next_topic = 0);

  static PeerId first_absent(const Id& barrier, const Round& round);

  void normalise(Id& barrier) const;
  void send_to_leader(Step step, const Id& barrier, uint64_t ticket, const Failure& failure);
  void await_outcome(const Id& barrier, uint64_t ticket, Waiter& waiter, Duration timeout);

  void on_message(PeerId from, Reader& in);
  Id read_id(PeerId from, Reader& in);
  void on_outcome(PeerId from, uint64_t ticket, Reader& in);
  void on_lost(PeerId lost);

  void arrive(const Id& barrier, PeerId from, const Arrival& arrival,
              const std::optional<Failure>& failure, Peers::Deferred& deferred) REQUIRES(mutex_);
  void give_up(const Id& barrier, PeerId from, uint64_t ticket, Failure failure,
               Peers::Deferred& deferred) REQUIRES(mutex_);
  void announce(const Round& round, const std::optional<Failure>& failure,
                Peers::Deferred& deferred) REQUIRES(mutex_);

  const Environment& env_;
  Peers& peers_;
  WorkTracker& work_tracker_;

  Mutex mutex_;
  uint64_t next_ticket_ GUARDED_BY(mutex_) = 1;  // also numbers new topics
  std::map<uint64_t, std::shared_ptr<Waiter>> waiters_ GUARDED_BY(mutex_);
  std::map<Id, Series> led_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
