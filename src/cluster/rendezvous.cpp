#include "cluster/rendezvous.h"

#include <algorithm>
#include <thread>

#include "base/text.h"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

const char* const kLog = "log";

/// How long the store outlasts a failed start, so that the others can read why.
constexpr Duration kLinger = 1s;
/// How long, at most, it stays for workers that have yet to read that the group is complete.
constexpr Duration kReadingTime = 5s;

Group read_group(Store& store, const Key& key, const JoinRecord& own) {
  return Group::around(JoinRecord::read_log(store.get(kLog), key), own);
}

}  // namespace

Rendezvous::Rendezvous(MeetingPoint point, Key key, Duration timeout, Host& host)
    : point_(std::move(point)),
      key_(std::move(key)),
      timeout_(timeout),
      deadline_(deadline_after(Clock::now(), timeout)),
      host_(host),
      store_(Store::open(point_, deadline_, [this] { pause(); })) {}

Rendezvous::~Rendezvous() {
  try {
    if (late_) await(*late_, late_->deadline);
  } catch (const std::exception&) {  // ignored: the store is of no use to them either
  }
}

Roster Rendezvous::join(const std::string& name, const std::string& address) {
  JoinRecord own{{.rank = point_.rank, .name = name, .address = address}, point_.world_size};
  const auto give_up = [&](const std::string& reason) {
    own.gave_up = reason;
    try {
      store_->append(kLog, own.sign(key_));
    } catch (const Error&) {  // ignored: the store is gone, which the others notice as well
    }
  };

  Roster roster;
  try {
    roster.members = enter(own).members();
  } catch (const Error& error) {
    if (dynamic_cast<const StoreGone*>(&error) == nullptr) give_up(error.what());
    if (store_->hosted_here()) std::this_thread::sleep_for(kLinger);
    throw Error(
        concat("worker '", name, "' cannot join at ", point_.describe(), ": ", error.what(),
               point_.path.empty() ? "" : " (If an earlier job left that file, delete it.)"));
  } catch (...) {
    give_up("it was interrupted");
    throw;
  }
  roster.self = std::ranges::find(roster.members, address, &Member::address)->id;
  roster.dynamic = !point_.world_size;
  if (roster.dynamic) roster.members.resize(roster.self + 1);
  return roster;
}

/// A store that goes away before rank 0 has joined in it was that of an earlier job, or of a start
/// that failed, so rank 0 may well start another.
Group Rendezvous::enter(const JoinRecord& own) {
  for (;;) {
    try {
      store_->append(kLog, own.sign(key_));
      return await_group(own);
    } catch (const StoreGone&) {
      const bool final = point_.rank == 0 || met_rank_zero_ || !point_.path.empty();
      if (final || Clock::now() >= deadline_) throw;
    }
    pause();
    store_ = Store::open(point_, deadline_, [this] { pause(); });
  }
}

Group Rendezvous::await_group(const JoinRecord& own) {
  for (;; pause()) {
    Group group = read_group(*store_, key_, own);
    met_rank_zero_ = std::ranges::any_of(
        group.records, [](const JoinRecord& record) { return record.member.rank == 0; });
    if (!own.world_size) return group;
    if (const auto conflict = group.size_conflict()) throw Error(*conflict);
    if (group.gave_up) throw Error(*group.gave_up);
    if (!group.complete() && Clock::now() < deadline_) continue;
    if (const auto duplicate = group.duplicate()) throw Error(*duplicate);
    if (!group.complete()) throw Error(explain_timeout(group));
    note_read(group);
    return group;
  }
}

std::string Rendezvous::explain_timeout(const Group& group) const {
  std::string reason =
      concat(group.missing_ranks(), " never came within ", to_milliseconds(timeout_), " ms");
  if (group.start > 0) {
    reason += concat(". An earlier group was formed there; if that is this job, the rank ",
                     point_.rank, " is not unique");
  }
  return reason;
}

/// The host must not take the store away, by exiting, from workers that have yet to read it.
/// They may have died, so it waits only briefly here, where it cannot answer those that live.
void Rendezvous::note_read(const Group& group) {
  if (!point_.path.empty()) return;
  const Readers readers{concat("readers/", group.start), std::ssize(group.records),
                        Clock::now() + kReadingTime};
  store_->add(readers.key, 1);
  if (store_->hosted_here() && !await(readers, Clock::now() + kLinger)) late_ = readers;
}

bool Rendezvous::await(const Readers& readers, TimePoint deadline) const {
  while (store_->add(readers.key, 0) < readers.count) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(5ms);
  }
  return true;
}

/// Longer in a large job, where every worker reads a long log.
void Rendezvous::pause() const {
  std::this_thread::sleep_for(std::min<Duration>(5ms + 1ms * point_.world_size.value_or(0), 1s));
  host_.check_interrupt();
}

}  // namespace gradwire
