#pragma once

#include <cstddef>
#include <deque>
#include <string>

#include "base/embedder.h"
#include "base/mutex.h"
#include "base/scheduler.h"

namespace gradwire {

/// A bounded queue of log messages. Any thread may add one, and a pool thread passes them to the
/// Embedder in order. What does not fit while the Embedder is busy is counted instead.
class Log {
 public:
  static constexpr size_t kMostWaiting = 1000;

  Log(Scheduler& scheduler, Embedder& embedder) : scheduler_(scheduler), embedder_(embedder) {}

  /// Once the worker has stopped, these call the Embedder at once.
  void warn(std::string message) { add({true, std::move(message)}); }
  void inform(std::string message) { add({false, std::move(message)}); }

 private:
  struct Entry {
    bool is_warning;
    std::string message;
  };

  void add(Entry entry);
  void drain();

  Scheduler& scheduler_;
  Embedder& embedder_;

  Mutex mutex_;
  std::deque<Entry> waiting_ GUARDED_BY(mutex_);
  size_t left_out_ GUARDED_BY(mutex_) = 0;
  bool draining_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
