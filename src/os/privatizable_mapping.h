#pragma once

#include "os/mapping.h"

namespace gradwire {

/// A mapping of shared memory that can become private, copy-on-write memory at the same address.
/// A forked child inherits it only after that. Not thread-safe, but any thread may use the bytes
/// meanwhile.
///
/// Mapping the file again would need its descriptor, and keeping one for each mapping would soon
/// reach `ulimit -n`. So one page of the file is mapped privately from the start, and mremap grows
/// that mapping and moves it over the shared one.
class PrivatizableMapping {
 public:
  /// How many of the process's mappings one takes.
  static constexpr size_t kMappings = 2;

  /// Throws IoError.
  explicit PrivatizableMapping(const Descriptor& memory);
  PrivatizableMapping(const PrivatizableMapping&) = delete;
  PrivatizableMapping& operator=(const PrivatizableMapping&) = delete;
  ~PrivatizableMapping();

  char* data() const { return memory_.data(); }
  size_t size() const { return memory_.size(); }

  /// Copies nothing, and loses no concurrent write. Pages that this process has not written since
  /// still show the file, so nobody may write to the file afterwards. False if the process has no
  /// mapping or address space to spare; the bytes are then intact, and a later call may succeed.
  bool make_private();

  /// For a child that was forked after `make_private` failed: makes every access a fault.
  void forbid_access() const;

 private:
  Mapping memory_;
  /// A private mapping of the file from `private_bytes_` on. Null once all is private.
  char* tail_ = nullptr;
  size_t tail_bytes_;
  size_t private_bytes_ = 0;
  const ForkDetector process_;
};

}  // namespace gradwire
