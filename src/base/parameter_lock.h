#pragma once

#include <condition_variable>
#include <ctime>
#include <mutex>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/ids.h"

namespace gradwire {

/// A readers-writer lock on the parameters of one worker, which keeps one trainer's update apart
/// from the forward and backward passes of the others. A trainer is a worker: within one, the
/// program orders its passes and steps, as it does in one process. The GIL must not be held.
///
/// The readers run user code, which may block until the writer is done. So a reader lets go while
/// it waits inside gradwire, and a writer stops waiting for one that has stopped computing.
class ParameterLock {
 public:
  class Reader;

  /// Suspends the calling thread's reader, if it has one.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    Reader* const reader_;
  };

  /// Marks the calling thread as working for a trainer: the creator of `context`, or else `caller`.
  /// Inside a context it takes the lock for reading.
  class Reader {
   public:
    Reader(ParameterLock& lock, GlobalId context, PeerId caller);
    Reader(const Reader&) = delete;
    Reader& operator=(const Reader&) = delete;
    ~Reader();

    /// Takes the lock until the calling thread's function has replied, also outside a context.
    static void hold_current();
    /// The trainer that the calling thread works for, or `self` on a thread of the program's own.
    static PeerId current_trainer(PeerId self);

   private:
    friend class ParameterLock;
    void enter();
    void leave();

    const Pause outer_;
    ParameterLock& lock_;
    const GlobalId context_;
    const PeerId trainer_;
    bool wanted_;  // this thread's alone

    // Guarded by `lock_.mutex_`.
    clockid_t cpu_clock_ = 0;
    /// The thread's CPU time when a writer last looked, and whether the writer then gave up on it.
    Duration cpu_time_ = {};
    bool idle_ = false;
    bool overdue_ = false;
  };

  /// Holds the lock for writing. Writers must not overlap, which the caller sees to.
  class Writer {
   public:
    Writer(ParameterLock& lock, PeerId trainer);
    Writer(const Writer&) = delete;
    Writer& operator=(const Writer&) = delete;
    ~Writer();

    /// Whether a reader in `context` that this writer did not wait for has run since.
    bool overlapped(GlobalId context);

   private:
    ParameterLock& lock_;
  };

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool excludes(const Reader& reader) const;
  void await_readers(Lock& lock);

  std::mutex mutex_;  // guards everything below
  std::condition_variable changed_;
  std::vector<Reader*> readers_;
  /// The number of writers, all of one thread, and the trainer of the first.
  int writers_ = 0;
  std::thread::id writing_thread_;
  PeerId writing_trainer_ = 0;
  /// The contexts of the readers that left while the writer was at work.
  std::vector<GlobalId> overlapped_;
};

}  // namespace gradwire
