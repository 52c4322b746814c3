#pragma once

#include <memory>
#include <vector>

#include "device/streams.h"

namespace gradwire {

/// The events after which a storage on an accelerator has its present values.
///
/// A reader that has these need not wait for the rest of a stream, which a collective may block
/// until that very read has ended. Thread-safe.
class LastWrite {
 public:
  /// Marks the work of this thread's stream and the default one. The mark holds until the next
  /// write, or until the result is dropped. Null if writes to this tensor cannot be seen.
  static std::shared_ptr<const LastWrite> mark(const at::Tensor& tensor);
  /// Null if the storage has no mark that holds.
  static std::shared_ptr<const LastWrite> of(const c10::Storage& storage);

  explicit LastWrite(const c10::Storage& storage);
  LastWrite(const LastWrite&) = delete;
  LastWrite& operator=(const LastWrite&) = delete;
  ~LastWrite();

  const std::vector<StreamEvent>& events() const { return events_; }
  bool has_ended() const;

 private:
  bool has_own_hook() const;

  /// Keeps the address from being used again.
  const c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::StorageImpl* const address_;
  const void* const allocation_;
  std::vector<StreamEvent> events_;
};

}  // namespace gradwire
