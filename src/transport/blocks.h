#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "transport/blob_source.h"
#include "transport/mapping.h"

/// Long-lived shared blocks for large blobs. The sender copies into one, and the receiver's tensor
/// uses it in place. A word at the block's start says who has it, so giving it back takes no
/// message. New and retired blocks are announced on the link's Unix socket.
namespace gradwire {

/// The sending end of one link. Thread-safe.
class BlockLender {
 public:
  explicit BlockLender(int socket) : socket_(socket) {}

  /// The id of a block that now holds `bytes`, or 0 if none is to be had.
  uint64_t lend(std::string_view bytes, BlobSource* source = nullptr);

  /// Retires the blocks that have been idle since the call before.
  void trim();

 private:
  struct Block {
    uint64_t id;
    Mapping memory;
    bool stale = false;
  };
  struct Lease {
    uint64_t id = 0;
    char* memory = nullptr;
  };

  Lease reuse(size_t size);
  Lease create(size_t size);
  template <class Choose>
  void retire(const Choose& choose);

  const int socket_;
  std::mutex mutex_;  // guards everything below
  std::vector<Block> blocks_;
  uint64_t next_id_ = 1;
};

/// The receiving end of one link. Thread-safe.
class BlockBorrower {
 public:
  explicit BlockBorrower(int socket);

  Blob borrow(uint64_t id, size_t size);

  /// Maps and unmaps as announced. Throws IoError once the socket has closed.
  void read_announcements();

 private:
  bool read_announcement();

  const int socket_;
  std::mutex mutex_;  // guards everything below
  std::unordered_map<uint64_t, std::shared_ptr<Mapping>> blocks_;
  /// Closed to make room for each block's descriptor, which the kernel would otherwise discard
  /// when the process has run out of them.
  Descriptor spare_;
};

}  // namespace gradwire
