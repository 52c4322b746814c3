#pragma once

#include <cstdint>

namespace gradwire {

/// Remembers the process, and the moment, that it was made in. A forked child inherits a worker's
/// memory but none of its threads, so it must leave that worker's locks and links alone.
class ProcessMark {
 public:
  ProcessMark();

  /// Whether this is a child that was forked after the mark was made.
  bool inherited() const;

  /// Whether this process has forked since the mark was made.
  bool forked_since() const;

 private:
  uint32_t generation_;
  uint32_t forks_;
};

}  // namespace gradwire
