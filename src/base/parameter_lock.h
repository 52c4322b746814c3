#pragma once

#include <condition_variable>
#include <ctime>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/ids.h"
#include "base/mutex.h"

namespace gradwire {

/// A readers-writer lock on the parameters of one worker, which keeps one trainer's update apart
/// from the forward and backward passes of the others. A trainer is a worker: within one, the
/// program orders its passes and steps, as it does in one process. The GIL must not be held.
///
/// The readers run user code, which may block until the writer is done. So a reader unlocks while
/// it waits inside gradwire, and a writer stops waiting for one that has stopped computing.
class ParameterLock {
 public:
  class Reader;

  /// A scope guard that suspends the calling thread's reader, if it has one.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    Reader* const reader_;
  };

  /// A scope guard that marks the calling thread as working for a trainer: the creator of
  /// `context`, or else `caller`. Inside a context it takes the lock for reading.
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
    friend class Pause;
    void enter();
    void leave();

    const Pause outer_;
    ParameterLock& lock_;
    const GlobalId context_;
    const PeerId trainer_;
    bool wanted_;  // for the reader's own thread
  };

  /// A scoped write lock. The caller must keep writers of different threads apart.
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
  /// A reader that holds the lock.
  struct ActiveReader {
    const Reader* reader;
    GlobalId context;
    PeerId trainer;
    clockid_t cpu_clock;
    /// The thread's CPU time at a writer's last sample, and why writers no longer wait for it.
    Duration cpu_time = {};
    bool idle = false;
    bool overdue = false;
  };

  void add_reader(const ActiveReader& reader);
  void remove_reader(const Reader* reader);
  void add_writer(PeerId trainer);
  void remove_writer();
  bool has_overlapped(GlobalId context);

  bool excludes(const ActiveReader& reader) const REQUIRES(mutex_);
  bool waits_for(const ActiveReader& reader) const REQUIRES(mutex_);
  void sample_cpu_times(bool may_become_idle) REQUIRES(mutex_);

  Mutex mutex_;
  std::condition_variable changed_;
  std::vector<ActiveReader> readers_ GUARDED_BY(mutex_);
  /// The number of writers, all of one thread, and the trainer of the first.
  int writers_ GUARDED_BY(mutex_) = 0;
  std::thread::id writing_thread_ GUARDED_BY(mutex_);
  PeerId writing_trainer_ GUARDED_BY(mutex_) = 0;
  /// The contexts of the readers that left while the writer held the lock.
  std::vector<GlobalId> overlapped_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
