#include "rpc/draw_archive.h"

#include <algorithm>

namespace gradwire {
namespace {

size_t bytes_of_record(const DrawRecord& record) {
  constexpr size_t kOverhead = 256;  // of an entry, and of a tensor
  size_t bytes = kOverhead + record.calls.size() * sizeof(NestedCall);
  for (const Draw& draw : record.draws) bytes += kOverhead + draw.state.nbytes();
  return bytes;
}

bool are_same_draws(const DrawRecord& a, const DrawRecord& b) {
  return std::ranges::equal(a.draws, b.draws, {}, &Draw::start, &Draw::start) &&
         std::ranges::equal(a.calls, b.calls, {}, &NestedCall::key, &NestedCall::key);
}

}  // namespace

void DrawArchive::store(const Key& key, DrawRecord record) {
  const size_t bytes = bytes_of_record(record);
  Found found{std::make_shared<const DrawRecord>(std::move(record))};
  const MutexLock lock(mutex_);
  if (const auto known = index_.find(key); known != index_.end()) {
    const Entry& old = *known->second;
    if (!old.replayed &&
        (old.found.ambiguous || !are_same_draws(*old.found.record, *found.record))) {
      found = {.record = nullptr, .ambiguous = true};
    }
    erase(known->second);
  }
  index_[key] = waiting_.insert(waiting_.end(), {key, std::move(found), bytes});
  bytes_ += bytes;
  while (replayed_.size() > kMostReplayed || (bytes_ > kMostBytes && !replayed_.empty())) {
    erase(replayed_.begin());
  }
  while (bytes_ > kMostBytes) erase(waiting_.begin());
}

DrawArchive::Found DrawArchive::replay(const Key& key, bool retained) {
  const MutexLock lock(mutex_);
  const auto known = index_.find(key);
  if (known == index_.end()) return {};
  Entry& entry = *known->second;
  if (!retained && !std::exchange(entry.replayed, true)) {
    replayed_.splice(replayed_.end(), waiting_, known->second);
  }
  return entry.found;
}

void DrawArchive::erase(Entries::iterator entry) {
  bytes_ -= entry->bytes;
  index_.erase(entry->key);
  (entry->replayed ? replayed_ : waiting_).erase(entry);
}

}  // namespace gradwire
