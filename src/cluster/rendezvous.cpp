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

Roster Rendezvous::join(const std::string& name, const std::string& address) {
  JoinRecord own{{.rank = point_.rank, .name = name, .address = address}, point_.world_size};
  store_->append(kLog, own.sign(key_));
  const auto give_up = [&](const std::string& reason) {
    own.gave_up = reason;
    try {
      store_->append(kLog, own.sign(key_));
    } catch (const Error&) {  // ignored: the store is gone, which the others notice as well
    }
  };

  Roster roster;
  try {
    roster.members = await_group(own).members();
  } catch (const Error& error) {
    give_up(error.what());
    if (store_->hosted_here()) std::this_thread::sleep_for(kLinger);
    throw Error(
        concat("worker '", name, "' cannot join at ", point_.describe(), ": ", error.what()));
  } catch (...) {
    give_up("it was interrupted");
    throw;
  }
  roster.self = std::ranges::find(roster.members, address, &Member::address)->id;
  if (!point_.world_size) {
    roster.members.resize(roster.self + 1);
    roster.reread = [store = store_, key = key_, own] {
      return read_group(*store, key, own).members();
    };
  }
  return roster;
}

Group Rendezvous::await_group(const JoinRecord& own) {
  for (;; pause()) {
    Group group = read_group(*store_, key_, own);
    if (!own.world_size) return group;
    if (const auto conflict = group.size_conflict()) throw Error(*conflict);
    if (group.gave_up) throw Error(*group.gave_up);
    if (!group.complete() && Clock::now() < deadline_) continue;
    if (const auto duplicate = group.duplicate()) {
      throw Error(*duplicate + (point_.path.empty() ? "" : " (or a failed run left the file)"));
    }
    if (!group.complete()) throw Error(explain_timeout(group));
    await_readers(group, std::min(deadline_, Clock::now() + 10s));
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
void Rendezvous::await_readers(const Group& group, TimePoint deadline) {
  if (!point_.path.empty()) return;
  const std::string key = concat("readers/", group.start);
  int64_t readers = store_->add(key, 1);
  while (store_->hosted_here() && readers < std::ssize(group.records) && Clock::now() < deadline) {
    pause();
    readers = store_->add(key, 0);
  }
}

/// Longer in a large job, where every worker reads a long log.
void Rendezvous::pause() const {
  std::this_thread::sleep_for(std::min<Duration>(5ms + 1ms * point_.world_size.value_or(0), 1s));
  host_.check_interrupt();
}

}  // namespace gradwire
