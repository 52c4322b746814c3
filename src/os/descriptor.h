#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/fork_detector.h"
#include "gradwire/error.h"

namespace gradwire {

/// The error of a failed system call, or of a connection that its peer has closed.
class IoError : public Error {
 public:
  using Error::Error;
};

/// Throws an IoError that says what failed and what `errno` means.
[[noreturn]] void throw_errno(const std::string& action);

/// An owned file descriptor. A forked child closes them all at once, since a socket that it kept
/// open would hide its parent's death.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(Descriptor&& other) noexcept
      : number_(std::exchange(other.number_, -1)), process_(other.process_) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  /// Owns what `create` returns; empty, with `errno` intact, if that is negative.
  /// No fork happens in between.
  static Descriptor open(const std::function<int()>& create);
  static std::vector<Descriptor> open_many(const std::function<std::vector<int>()>& create);

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

  /// Gives up ownership. A forked child still closes it, if it is open by then.
  int release();

 private:
  explicit Descriptor(int number) : number_(number) {}

  int number_ = -1;
  ForkDetector process_;
};

/// Whether the lowest free descriptor lies in the first half of those that `ulimit -n` allows.
bool has_spare_descriptors();

}  // namespace gradwire
