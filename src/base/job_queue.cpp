#include "base/job_queue.h"

#include <algorithm>
#include <utility>

namespace gradwire {
namespace {

/// Levels up to this depth stay when idle, so that ordinary calls do not allocate one each.
constexpr uint32_t kDeepestKeptLevel = 4;

}  // namespace

void JobQueue::push(Lane lane, uint32_t depth, Entry entry) {
  Level& level = lane == Lane::kPrompt ? prompt_ : handlers_[depth];
  level.depth = depth;
  entry.arrival = arrivals_++;
  level.queued.push_back(std::move(entry));
  ++queued_;
}

JobQueue::Level* JobQueue::next() {
  if (queued_ == 0) return nullptr;
  if (!prompt_.queued.empty() && is_within_quota(prompt_)) return &prompt_;
  Level* first = nullptr;
  for (auto& [depth, level] : handlers_) {
    if (!has_slot(level)) break;
    if (level.queued.empty() || !is_within_quota(level)) continue;
    if (first == nullptr || level.queued.front().arrival < first->queued.front().arrival) {
      first = &level;
    }
  }
  return first;
}

JobQueue::Entry JobQueue::start(Level& level) {
  Entry entry = std::move(level.queued.front());
  level.queued.pop_front();
  --queued_;
  ++active_;
  ++level.active;
  level.stalled_checks = 0;
  count_running(level.lane, +1);
  return entry;
}

void JobQueue::finish(Level& level) {
  count_running(level.lane, -1);
  --active_;
  --level.active;
  level.stalled_checks = 0;
  forget_if_idle(level);
}

void JobQueue::count_running(Lane lane, int change) {
  running_ += change;
  if (lane == Lane::kHandler) slots_taken_ += change;
}

JobQueue::Level* JobQueue::find_stall(bool has_free_thread, int checks) {
  Level* found = nullptr;
  const auto check = [&](Level& level) {
    const bool lacks_thread =
        !level.queued.empty() && has_slot(level) && !(has_free_thread && is_within_quota(level));
    level.stalled_checks = lacks_thread ? level.stalled_checks + 1 : 0;
    if (level.stalled_checks > 1) level.raised_quota = level.active + threads_ / 16 + 1;
    if (level.stalled_checks >= checks) found = &level;
  };
  for (auto& [depth, level] : handlers_) check(level);
  check(prompt_);
  if (found != nullptr) {  // what is done about this stall may end the others
    for (auto& [depth, level] : handlers_) level.stalled_checks = 0;
    prompt_.stalled_checks = 0;
  }
  return found;
}

bool JobQueue::take_refusable(Level& level, std::vector<Entry>& taken) {
  for (Entry& entry : std::exchange(level.queued, {})) {
    if (entry.refuse) {
      taken.push_back(std::move(entry));
      --queued_;
    } else {
      level.queued.push_back(std::move(entry));
    }
  }
  const bool empty = level.queued.empty();
  forget_if_idle(level);
  return empty;
}

bool JobQueue::has_slot(const Level& level) const {
  return level.lane == Lane::kPrompt || static_cast<size_t>(slots_taken_) < slots_;
}

/// Of 1,024 threads, the first level of a burst gets 256, the next 128, and so on down to the
/// number of slots. A stalled level may go on until 256 are left. The last 128 are for prompt jobs,
/// and for one job on each further level.
bool JobQueue::is_within_quota(const Level& level) const {
  if (level.active == 0 || level.active + active_ < threads_ / 2) return true;
  const size_t left = threads_ - std::min(active_, threads_);
  if (level.active < level.raised_quota && left > threads_ / 4) return true;
  if (level.lane == Lane::kPrompt) return level.active < threads_ / 16;
  return level.active < slots_ && left > threads_ / 8;
}

void JobQueue::forget_if_idle(Level& level) {
  if (level.active > 0 || !level.queued.empty()) return;
  level.raised_quota = 0;
  if (const uint32_t depth = level.depth; depth > kDeepestKeptLevel) handlers_.erase(depth);
}

}  // namespace gradwire
