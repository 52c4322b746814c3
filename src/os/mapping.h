#pragma once

#include <cstddef>
#include <utility>

#include "base/fork_detector.h"
#include "os/descriptor.h"

namespace gradwire {

/// Rounds up to one of four sizes per doubling, so that pooled memory fits later requests.
size_t size_class(size_t size);

/// Anonymous shared memory with all its pages reserved and its size sealed, so that neither a full
/// machine nor the peer can turn an access into SIGBUS. Throws IoError.
Descriptor create_shared_memory(size_t size);

/// Of what `create_shared_memory` made, here or in a peer. Throws IoError for anything else.
size_t shared_memory_size(const Descriptor& memory);

/// An owned memory mapping. Its makers throw IoError.
class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept { swap(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    Mapping(std::move(other)).swap(*this);
    return *this;
  }
  ~Mapping();

  /// All of what `create_shared_memory` made, here or in a peer. A forked child lacks it.
  static Mapping shared(const Descriptor& memory);
  static Mapping anonymous(size_t size);

  char* data() const { return data_; }
  size_t size() const { return size_; }

  /// Lets forked children inherit a mapping that was made by `shared`.
  void keep_on_fork();

 private:
  Mapping(size_t size, int flags, int descriptor);
  void swap(Mapping& other) noexcept;

  char* data_ = nullptr;
  size_t size_ = 0;
  bool dropped_on_fork_ = false;
  ForkDetector process_;
};

}  // namespace gradwire
