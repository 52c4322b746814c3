#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "os/mapping.h"
#include "os/memory_cache.h"
#include "transport/blob_source.h"

/// Long-lived shared blocks for large blobs. The sender copies into one, and the receiver's tensor
/// uses it in place. A word at the block's start says which end owns the block, so a release takes
/// no message. New and retired blocks are announced on the link's Unix socket.
///
/// Either end may do without a block. A sender that has none streams the blob, and a receiver that
/// has not mapped one asks the sender to stream its bytes.
namespace gradwire {

/// The sender's pool of shared blocks for one link. Thread-safe.
class ShmBlockWriter {
 public:
  explicit ShmBlockWriter(int socket) : socket_(socket) {}

  /// The id of a block that now holds `bytes`, or 0 if none is to be had.
  uint64_t write_block(std::string_view bytes, BlobSource* source = nullptr);

  /// Removes a block that the receiver has not mapped, and returns its first `size` bytes.
  /// Throws ProtocolError if there is no such block.
  Blob reclaim_block(uint64_t id, size_t size);

  /// Retires the blocks that have been idle since the call before.
  void trim();

 private:
  struct Block {
    uint64_t id;
    CacheQuota quota;
    Mapping memory;
    bool stale = false;
  };
  struct Target {
    uint64_t id = 0;
    char* memory = nullptr;
  };

  Target reuse(size_t size);
  Target create(size_t size);
  template <class Choose>
  void retire(const Choose& choose);
  void retire_idle();

  const int socket_;
  Mutex mutex_;
  std::vector<Block> blocks_ GUARDED_BY(mutex_);
  uint64_t next_id_ GUARDED_BY(mutex_) = 1;
  /// The largest block that was reclaimed since the last `trim`. None so small is made till then.
  size_t refused_size_ GUARDED_BY(mutex_) = 0;

  const CacheRegistration registration_{[this] { retire_idle(); }};
};

class ReceivedBlock;

/// The receiver's mappings of the shared blocks of one link. Thread-safe.
class ShmBlockReader {
 public:
  explicit ShmBlockReader(int socket) : socket_(socket) {}

  /// The first `size` bytes of a block, in place. If the process forks while it holds them, they
  /// become private memory of parent and child. Nothing if the block is not mapped here, for want
  /// of a descriptor, a mapping or address space; the sender must then take it back.
  std::optional<Blob> read_block(uint64_t id, size_t size);

  /// Maps and unmaps as announced. Throws IoError once the socket has closed.
  void read_announcements();

 private:
  bool read_announcement() REQUIRES(mutex_);
  void unmap_idle();

  const int socket_;
  Mutex mutex_;
  /// Null for a block that is announced but not mapped.
  std::unordered_map<uint64_t, std::shared_ptr<ReceivedBlock>> blocks_ GUARDED_BY(mutex_);

  const CacheRegistration registration_{[this] { unmap_idle(); }};
};

}  // namespace gradwire
