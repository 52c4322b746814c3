#pragma once

#include <mutex>

// Clang's thread safety analysis, which `make lint` runs. Other compilers see nothing.
#ifdef __clang__
#define GRADWIRE_THREAD_SAFETY(attribute) __attribute__((attribute))
#else
#define GRADWIRE_THREAD_SAFETY(attribute)
#endif

/// On a field: reading or writing it needs `mutex`.
#define GUARDED_BY(mutex) GRADWIRE_THREAD_SAFETY(guarded_by(mutex))
/// On a function or a lambda: its caller holds these mutexes.
#define REQUIRES(...) GRADWIRE_THREAD_SAFETY(requires_capability(__VA_ARGS__))
/// On a function that the analysis cannot follow, with a comment that says why.
#define NO_THREAD_SAFETY_ANALYSIS GRADWIRE_THREAD_SAFETY(no_thread_safety_analysis)

namespace gradwire {

/// A std::mutex that GUARDED_BY and REQUIRES can name.
class GRADWIRE_THREAD_SAFETY(capability("mutex")) Mutex {
 public:
  void lock() GRADWIRE_THREAD_SAFETY(acquire_capability()) { mutex_.lock(); }
  void unlock() GRADWIRE_THREAD_SAFETY(release_capability()) { mutex_.unlock(); }
  bool try_lock() GRADWIRE_THREAD_SAFETY(try_acquire_capability(true)) { return mutex_.try_lock(); }

  /// Tells the analysis that this thread holds the mutex, in a lambda that runs under a lock of the
  /// function around it. Checks nothing at run time.
  void assume_held() const GRADWIRE_THREAD_SAFETY(assert_capability()) {}

 private:
  friend class MutexLock;

  std::mutex mutex_;
};

/// A scoped lock of a Mutex. It is a std::unique_lock, so std::condition_variable can wait on it.
class GRADWIRE_THREAD_SAFETY(scoped_lockable) MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) GRADWIRE_THREAD_SAFETY(acquire_capability(mutex))
      : unique_lock(mutex.mutex_) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() GRADWIRE_THREAD_SAFETY(release_capability()) = default;

  void lock() GRADWIRE_THREAD_SAFETY(acquire_capability()) { unique_lock::lock(); }
  void unlock() GRADWIRE_THREAD_SAFETY(release_capability()) { unique_lock::unlock(); }
};

/// A scoped unlock: releases a mutex that this thread holds, and takes it again at the scope's end.
template <class Lockable>
class GRADWIRE_THREAD_SAFETY(scoped_lockable) ScopedUnlock {
 public:
  explicit ScopedUnlock(Lockable& mutex) GRADWIRE_THREAD_SAFETY(release_capability(mutex))
      : mutex_(mutex) {
    mutex.unlock();
  }
  ScopedUnlock(const ScopedUnlock&) = delete;
  ScopedUnlock& operator=(const ScopedUnlock&) = delete;
  ~ScopedUnlock() GRADWIRE_THREAD_SAFETY(release_capability()) { mutex_.lock(); }

 private:
  Lockable& mutex_;
};

}  // namespace gradwire
