#pragma once

#include <cstddef>
#include <deque>
#include <mutex>
#include <string>

#include "base/host.h"
#include "base/scheduler.h"

namespace gradwire {

/// Takes messages from any thread, the I/O thread too, and hands them to the Host on a pool thread,
/// in order. What does not fit while the Host is busy is counted instead.
class Log {
 public:
  static constexpr size_t kMostWaiting = 1000;

  Log(Scheduler& scheduler, Host& host) : scheduler_(scheduler), host_(host) {}

  /// Once the worker has stopped, these call the Host at once.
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
  Host& host_;

  std::mutex mutex_;  // guards everything below
  std::deque<Entry> waiting_;
  size_t left_out_ = 0;
  bool draining_ = false;
};

}  // namespace gradwire
