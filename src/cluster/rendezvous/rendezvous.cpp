#include "cluster/rendezvous/rendezvous.h"

#include <algorithm>
#include <thread>

#include "base/text.h"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

const char* const kLog = "log";
/// Counts the log's records, so that a waiting worker need not read them all to see that some are
/// missing. One that everyone should read at once counts as more than any group lacks.
const char* const kRecordCount = "tally";
/// A worker reads the log this often all the same, since a writer may die before it counts.
constexpr int kPollsPerReading = 64;

/// After this long, a rank 0 on loopback says why the others may be missing.
constexpr Duration kAdviceDelay = 30s;
/// How long the store outlasts a failed start, so that the others can read why.
constexpr Duration kLinger = 1s;
/// How long, at most, it stays for workers that have yet to read that the group is complete.
constexpr Duration kReadingTime = 5s;

Group read_group(Store& store, const std::string& log, const Key& key, const JoinRecord& own) {
  return Group::around(JoinRecord::read_log(store.get(log), key), own);
}

}  // namespace

Rendezvous::Rendezvous(RendezvousConfig config, Key key, Duration timeout, Embedder& embedder,
                       OpenStore open_store)
    : config_(std::move(config)),
      key_(std::move(key)),
      timeout_(timeout),
      deadline_(deadline_after(config_.start, timeout)),
      embedder_(embedder),
      open_store_(std::move(open_store)),
      store_(open_store_(config_, deadline_, [this] { pause(); })) {}

Rendezvous::~Rendezvous() {
  try {
    if (late_) await(*late_, late_->deadline);
  } catch (const std::exception&) {  // ignored: the store is of no use to them either
  }
}

MemberList Rendezvous::join(const std::string& name, const std::string& address,
                            std::string program) {
  JoinRecord own{
      {.rank = config_.rank, .name = name, .address = address, .program = std::move(program)},
      config_.world_size};
  const auto give_up = [&](const std::string& reason) {
    own.gave_up = reason;
    try {
      if (in_log_) append(own);
    } catch (const Error&) {  // ignored: the store is gone, which the others notice as well
    }
  };

  MemberList member_list;
  try {
    member_list.members = enter(own, name).members();
  } catch (const Error& error) {
    if (dynamic_cast<const StoreGone*>(&error) == nullptr) give_up(error.what());
    if (store_->is_server()) std::this_thread::sleep_for(kLinger);
    throw Error(concat(
        "worker '", own.member.name, "' cannot join at ", config_.describe(), ": ", error.what(),
        config_.path.empty() ? "" : " (If an earlier job left that file, delete it.)"));
  } catch (...) {
    give_up("it was interrupted");
    throw;
  }
  member_list.self = std::ranges::find(member_list.members, address, &Member::address)->id;
  member_list.dynamic = !config_.world_size;
  if (member_list.dynamic) member_list.members.resize(member_list.self + 1);
  return member_list;
}

/// A store that goes away before rank 0 has joined in it was that of an earlier job, or of a start
/// that failed, so rank 0 may well start another.
Group Rendezvous::enter(JoinRecord& own, const std::string& name) {
  for (;;) {
    try {
      for (;;) {
        in_log_ = false;
        if (config_.may_restart()) choose_round();
        if (config_.rank == RendezvousConfig::kAnyRank) own.member.rank = take_rank();
        own.member.name = name_for_rank(name, own.member.rank);
        append(own);
        in_log_ = true;
        if (std::optional<Group> group = await_group(own)) return std::move(*group);
      }
    } catch (const StoreGone&) {
      const bool final = config_.rank == 0 || saw_rank_zero_ || !config_.path.empty();
      if (final || Clock::now() >= deadline_) throw;
    }
    pause();
    store_ = open_store_(config_, deadline_, [this] { pause(); });
  }
}

/// Waits for rank 0's record, since the first in the log decides which others count.
int Rendezvous::take_rank() {
  while (store_->add(key_of(kRecordCount), 0) == 0) {
    if (Clock::now() >= deadline_) throw Error("its store is there, but rank 0 never joined");
    pause();
  }
  const int64_t rank = store_->add(key_of("ranks"), 1);
  if (rank < 1 || rank >= int64_t{kMaxPeers}) throw Error("the job has no rank left");
  return static_cast<int>(rank);
}

/// Empty unless this worker may be hiding the store from ranks on other hosts.
std::string Rendezvous::loopback_advice() const {
  if (!store_->is_server() || !config_.is_loopback() || config_.is_on_one_node() ||
      config_.is_private) {
    return "";
  }
  return concat("Rank 0 listens only on loopback, because its master address is ", config_.host,
                ". If ranks run on other hosts, give it this host's name, or set MASTER_ADDR with "
                "GRADWIRE_INTERFACE");
}

void Rendezvous::choose_round() {
  if (config_.rank == 0) {
    round_ = RendezvousRound::open(*store_);
    return;
  }
  round_ = RendezvousRound::await_live(*store_, [this] {
    if (Clock::now() >= deadline_) {
      throw Error(concat("rank 0 never came within ", to_milliseconds(timeout_), " ms"));
    }
    pause();
  });
}

void Rendezvous::append(const JoinRecord& record) {
  store_->append(key_of(kLog), record.sign(key_));
  store_->add(key_of(kRecordCount), record.gave_up || record.member.rank == 0 ? kMaxPeers : 1);
}

/// Nothing if rank 0 has begun another round.
std::optional<Group> Rendezvous::await_group(const JoinRecord& own) {
  for (;;) {
    // Before the log, so that whatever happens in between is seen in the next round.
    const int64_t record_count = read_counter(*store_, key_of(kRecordCount));
    const bool superseded = is_superseded();
    Group group = read_group(*store_, key_of(kLog), key_, own);
    saw_rank_zero_ = std::ranges::any_of(
        group.records, [](const JoinRecord& record) { return record.member.rank == 0; });
    if (!own.world_size) return group;
    if (const auto conflict = group.size_conflict()) throw Error(*conflict);
    if (group.gave_up) throw Error(*group.gave_up);
    if (!group.complete() && Clock::now() < deadline_) {
      if (superseded && config_.rank == 0) throw Error("the rank 0 is not unique");
      if (superseded) return std::nullopt;
      if (Clock::now() > config_.start + kAdviceDelay && !std::exchange(has_advised_, true) &&
          !loopback_advice().empty()) {
        embedder_.warn(
            concat("still waiting for ", group.missing_ranks(), ". ", loopback_advice()));
      }
      await_record_count(record_count + *own.world_size - std::ssize(group.records));
      continue;
    }
    if (const auto duplicate = group.duplicate()) throw Error(*duplicate);
    if (!group.complete()) throw Error(explain_timeout(group));
    note_read(group);
    return group;
  }
}

void Rendezvous::await_record_count(int64_t wanted) {
  for (int polls = 0; polls < kPollsPerReading && Clock::now() < deadline_; ++polls) {
    pause();
    if (round_ && config_.rank == 0) RendezvousRound::send_heartbeat(*store_);
    if (read_counter(*store_, key_of(kRecordCount)) >= wanted || is_superseded()) return;
  }
}

bool Rendezvous::is_superseded() {
  return round_ && !round_->is_latest(*store_);
}

std::string Rendezvous::key_of(std::string_view name) const {
  return concat(config_.job, round_ ? round_->number : 0, "/", name);
}

std::string Rendezvous::explain_timeout(const Group& group) const {
  std::string reason =
      concat(group.missing_ranks(), " never came within ", to_milliseconds(timeout_), " ms");
  if (group.start > 0) {
    reason += concat(". An earlier group was formed there; if that is this job, the rank ",
                     config_.rank, " is not unique");
  }
  return loopback_advice().empty() ? reason : concat(reason, ". ", loopback_advice());
}

/// The store's worker must not take the store away, by exiting, from workers that have yet to read
/// it. They may have died, so it waits only briefly here, where it cannot answer those that live.
void Rendezvous::note_read(const Group& group) {
  if (!config_.path.empty()) return;
  const Readers readers{key_of(concat("readers/", group.start)), std::ssize(group.records),
                        Clock::now() + kReadingTime};
  store_->add(readers.key, 1);
  if (store_->is_server() && !await(readers, Clock::now() + kLinger)) late_ = readers;
}

bool Rendezvous::await(const Readers& readers, TimePoint deadline) const {
  while (store_->add(readers.key, 0) < readers.count) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(5ms);
  }
  return true;
}

/// Longer in a large job, so that the store gets about 1,000 polls a second from all together.
void Rendezvous::pause() const {
  std::this_thread::sleep_for(std::min<Duration>(5ms + 1ms * config_.world_size.value_or(0), 1s));
  embedder_.check_interrupt();
}

}  // namespace gradwire
