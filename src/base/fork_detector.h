#pragma once

#include <cstdint>

namespace gradwire {

/// A test of whether the process is a forked child of the one that made this object. A forked child
/// inherits a worker's memory but none of its threads, so it must leave that worker's locks and
/// links alone.
class ForkDetector {
 public:
  ForkDetector();

  /// Whether this is a child that was forked after the detector was made.
  bool inherited() const;

 private:
  uint32_t generation_;
};

}  // namespace gradwire
