#include "base/log.h"

#include <utility>

#include "base/text.h"

namespace gradwire {

void Log::add(Entry entry) {
  {
    const MutexLock lock(mutex_);
    if (waiting_.size() < kMostWaiting) {
      waiting_.push_back(std::move(entry));
    } else if (entry.is_warning) {
      ++left_out_;
    }
    if (std::exchange(draining_, true)) return;
  }
  scheduler_.post(Lane::kPrompt, [this] { drain(); });
}

void Log::drain() {
  for (;;) {
    MutexLock lock(mutex_);
    if (waiting_.empty() && left_out_ > 0) {
      waiting_.push_back({true, concat(std::exchange(left_out_, 0),
                                       " more warnings came faster than they could be logged")});
    }
    draining_ = !waiting_.empty();
    if (!draining_) return;
    const Entry entry = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    entry.is_warning ? embedder_.warn(entry.message) : embedder_.inform(entry.message);
  }
}

}  // namespace gradwire
