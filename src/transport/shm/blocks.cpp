#include "transport/shm/blocks.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "base/bytes.h"
#include "os/descriptor_passing.h"
#include "os/privatizable_mapping.h"
#include "transport/page_pool.h"

namespace gradwire {
namespace {

enum class Use : uint32_t { kFree, kInUse, kAbandoned };

constexpr size_t kHeaderBytes = 128;

// For one link, so that it leaves the rest of the CacheQuota budget to others. A receiver that
// keeps many tensors gets the later ones through the ring, the small ones first.
constexpr size_t kMaxBlocks = 1024;
constexpr size_t kMaxBlocksForSmall = 512;
constexpr size_t kSmallBlock = limits::kMiB;

template <class Memory>
std::atomic<Use>& use_of(const Memory& block) {
  return *reinterpret_cast<std::atomic<Use>*>(block.data());
}

/// Announces a new block under its id, and a retired one under the negative.
bool announce(int socket, int64_t id, std::span<const int> descriptors) {
  try {
    return send_descriptors(socket, {reinterpret_cast<const char*>(&id), sizeof id}, descriptors);
  } catch (const IoError&) {
    return false;  // the reader finds out that the link has ended
  }
}

template <class Memory>
void check_fits(size_t size, const Memory& block) {
  if (block.size() < kHeaderBytes || size > block.size() - kHeaderBytes) {
    throw ProtocolError("a blob is larger than its block");
  }
}

}  // namespace

/// The receiver's mapping of one block. A fork makes each leased block private, and tells its
/// sender never to write to it again, since parent and child both still read its pages.
class ReceivedBlock {
 public:
  /// Null if the process has no room for it.
  static std::shared_ptr<ReceivedBlock> map(const Descriptor& memory) {
    std::optional<CacheQuota> quota =
        CacheQuota::acquire(shared_memory_size(memory), PrivatizableMapping::kMappings);
    try {
      return quota ? std::make_shared<ReceivedBlock>(memory, std::move(*quota)) : nullptr;
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  ReceivedBlock(const Descriptor& memory, CacheQuota quota)
      : quota_(std::move(quota)), memory_(memory) {
    const MutexLock lock(mutex_);
    all_.insert(this);
  }
  ReceivedBlock(const ReceivedBlock&) = delete;
  ReceivedBlock& operator=(const ReceivedBlock&) = delete;
  ~ReceivedBlock() {
    const MutexLock lock(mutex_);
    all_.erase(this);
  }

  char* data() const { return memory_.data(); }
  size_t size() const { return memory_.size(); }

  void begin_lease() {
    const MutexLock lock(mutex_);
    ++leases_;
  }

  void end_lease() {
    const MutexLock lock(mutex_);
    if (--leases_ == 0 && !abandoned_) use_of(memory_).store(Use::kFree);
  }

 private:
  static void before_fork() GRADWIRE_THREAD_SAFETY(acquire_capability(mutex_)) {
    mutex_.lock();
    for (ReceivedBlock* block : all_) {
      if (block->leases_ == 0) continue;
      if (!std::exchange(block->abandoned_, true)) use_of(*block).store(Use::kAbandoned);
      block->private_ = block->memory_.make_private();
    }
  }

  static void in_parent() GRADWIRE_THREAD_SAFETY(release_capability(mutex_)) { mutex_.unlock(); }

  static void in_child() GRADWIRE_THREAD_SAFETY(release_capability(mutex_)) {
    bool complete = true;
    for (const ReceivedBlock* block : all_) {
      if (block->leases_ == 0 || block->private_) continue;
      block->memory_.forbid_access();
      complete = false;
    }
    mutex_.unlock();
    if (complete) return;
    constexpr std::string_view kWarning =
        "gradwire: this process was forked at the limit of `ulimit -v`, `ulimit -d` or "
        "vm.max_map_count, so it lacks some tensors that its parent received, and crashes if it "
        "uses them. Raise the limit, or clone() them before the fork.\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kWarning.data(), kWarning.size());
  }

  static inline Mutex mutex_;  // held through a fork
  /// Never destroyed, since blobs may outlive main.
  static inline std::set<ReceivedBlock*>& all_ GUARDED_BY(mutex_) = *new std::set<ReceivedBlock*>;
  static const int kWatchingForks;

  const CacheQuota quota_;
  PrivatizableMapping memory_;  // only its address and size may be read without `mutex_`
  int leases_ GUARDED_BY(mutex_) = 0;
  bool abandoned_ GUARDED_BY(mutex_) = false;
  bool private_ GUARDED_BY(mutex_) = false;
};

const int ReceivedBlock::kWatchingForks = pthread_atfork(before_fork, in_parent, in_child);

namespace {

/// The owner of a received blob that lies in a block. While it lives, the sender does not reuse the
/// block.
class BlockLease {
 public:
  explicit BlockLease(std::shared_ptr<ReceivedBlock> block) : block_(std::move(block)) {
    block_->begin_lease();
  }
  BlockLease(const BlockLease&) = delete;
  BlockLease& operator=(const BlockLease&) = delete;
  ~BlockLease() { block_->end_lease(); }

 private:
  const std::shared_ptr<ReceivedBlock> block_;
};

}  // namespace

uint64_t ShmBlockWriter::write_block(std::string_view bytes, BlobSource* source) {
  const size_t size = kHeaderBytes + size_class(bytes.size());
  Target target = reuse(size);
  if (target.id == 0) target = create(size);
  if (target.id != 0) copy_blob(bytes, source, target.memory + kHeaderBytes);
  return target.id;
}

ShmBlockWriter::Target ShmBlockWriter::reuse(size_t size) {
  const MutexLock lock(mutex_);
  for (Block& block : blocks_) {
    if (block.memory.size() == size && use_of(block.memory).load() == Use::kFree) {
      use_of(block.memory).store(Use::kInUse);
      block.stale = false;
      return {block.id, block.memory.data()};
    }
  }
  return {};
}

ShmBlockWriter::Target ShmBlockWriter::create(size_t size) {
  size_t idle_bytes = 0;
  retire([&](const Block& block) {
    idle_bytes += block.memory.size();
    return idle_bytes > kMaxIdlePoolBytes;
  });
  {
    const MutexLock lock(mutex_);
    if (blocks_.size() >= (size < kSmallBlock ? kMaxBlocksForSmall : kMaxBlocks)) return {};
    if (size <= refused_size_) return {};
  }
  std::optional<CacheQuota> quota = CacheQuota::acquire(size, 1);
  if (!quota) return {};
  try {
    const Descriptor descriptor = create_shared_memory(size);
    Mapping memory = Mapping::shared(descriptor);
    use_of(memory).store(Use::kInUse);
    const MutexLock lock(mutex_);
    const Target target{next_id_++, memory.data()};
    if (!announce(socket_, static_cast<int64_t>(target.id), std::array{descriptor.get()}))
      return {};
    blocks_.push_back({target.id, std::move(*quota), std::move(memory)});
    return target;
  } catch (const IoError&) {
    return {};  // out of memory or descriptors: the ring still works
  }
}

Blob ShmBlockWriter::reclaim_block(uint64_t id, size_t size) {
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find(blocks_, id, &Block::id);
  if (found == blocks_.end() || size == 0) throw ProtocolError("a request for an unknown block");
  check_fits(size, found->memory);
  refused_size_ = std::max(refused_size_, found->memory.size());
  auto block = std::make_unique<Block>(std::move(*found));
  blocks_.erase(found);
  char* bytes = block->memory.data() + kHeaderBytes;
  return {bytes, size, Blob::own(std::move(block))};
}

void ShmBlockWriter::trim() {
  retire([](Block& block) { return std::exchange(block.stale, true); });
  const MutexLock lock(mutex_);
  refused_size_ = 0;
}

void ShmBlockWriter::retire_idle() {
  retire([](const Block&) { return true; });
}

/// Retires abandoned blocks, and the free ones that `choose` picks.
template <class Choose>
void ShmBlockWriter::retire(const Choose& choose) {
  std::vector<Block> retired;  // unmapped after the lock is released
  const MutexLock lock(mutex_);
  retired.reserve(blocks_.size());
  for (Block& block : blocks_) {
    const Use use = use_of(block.memory).load();
    const bool unwanted = use == Use::kAbandoned || (use == Use::kFree && choose(block));
    if (unwanted && announce(socket_, -static_cast<int64_t>(block.id), {})) {
      retired.push_back(std::move(block));
    }
  }
  std::erase_if(blocks_, [](const Block& block) { return block.memory.data() == nullptr; });
}

std::optional<Blob> ShmBlockReader::read_block(uint64_t id, size_t size) {
  const MutexLock lock(mutex_);
  // A block is announced before its first use, so the announcement is in the socket by now.
  while (!blocks_.contains(id)) {
    if (!read_announcement()) throw ProtocolError("an unknown block");
  }
  const std::shared_ptr<ReceivedBlock>& block = blocks_.at(id);
  if (!block) {
    blocks_.erase(id);
    return std::nullopt;
  }
  check_fits(size, *block);
  return Blob(block->data() + kHeaderBytes, size, Blob::own(std::make_unique<BlockLease>(block)));
}

void ShmBlockReader::unmap_idle() {
  const MutexLock lock(mutex_);
  for (auto& [id, block] : blocks_) block.reset();  // a lease keeps its own block
}

void ShmBlockReader::read_announcements() {
  const MutexLock lock(mutex_);
  while (read_announcement()) {
  }
}

bool ShmBlockReader::read_announcement() {
  std::array<char, sizeof(int64_t)> bytes{};
  const auto descriptors = receive_descriptors(socket_, bytes);
  if (!descriptors) return false;
  const auto id = std::bit_cast<uint64_t>(bytes);
  if (static_cast<int64_t>(id) < 0) {
    blocks_.erase(-id);
  } else {
    // The kernel discards the descriptor if this process is at its limit.
    blocks_[id] = descriptors->empty() ? nullptr : ReceivedBlock::map(descriptors->front());
  }
  return true;
}

}  // namespace gradwire
