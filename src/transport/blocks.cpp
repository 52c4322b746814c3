#include "transport/blocks.h"

#include <fcntl.h>

#include <array>
#include <bit>

#include "base/bytes.h"
#include "transport/page_pool.h"
#include "transport/socket.h"

namespace gradwire {
namespace {

enum class Use : uint32_t { kFree, kLent, kAbandoned };

constexpr size_t kHeaderBytes = 128;

// Every block is a mapping, of which a process gets about 65,000. A receiver that keeps many
// tensors gets the later ones through the ring, the small ones first.
constexpr size_t kMaxBlocks = 1024;
constexpr size_t kMaxBlocksForSmall = 512;
constexpr size_t kSmallBlock = limits::kMiB;

std::atomic<Use>& use_of(const Mapping& block) {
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

class Loan {
 public:
  explicit Loan(std::shared_ptr<Mapping> block) : block_(std::move(block)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  // A child that was forked meanwhile still sees the block, so it must never be written again.
  ~Loan() {
    if (process_.inherited()) return;
    use_of(*block_).store(process_.forked_since() ? Use::kAbandoned : Use::kFree);
  }

 private:
  const std::shared_ptr<Mapping> block_;
  const ProcessMark process_;
};

Descriptor duplicate(int descriptor) {
  return Descriptor::open([&] { return fcntl(descriptor, F_DUPFD_CLOEXEC, 0); });
}

}  // namespace

uint64_t BlockLender::lend(std::string_view bytes, BlobSource* source) {
  const size_t size = kHeaderBytes + size_class(bytes.size());
  Lease lease = reuse(size);
  if (lease.id == 0) lease = create(size);
  if (lease.id != 0) copy_blob(bytes, source, lease.memory + kHeaderBytes);
  return lease.id;
}

BlockLender::Lease BlockLender::reuse(size_t size) {
  const std::lock_guard lock(mutex_);
  for (Block& block : blocks_) {
    if (block.memory.size() == size && use_of(block.memory).load() == Use::kFree) {
      use_of(block.memory).store(Use::kLent);
      block.stale = false;
      return {block.id, block.memory.data()};
    }
  }
  return {};
}

BlockLender::Lease BlockLender::create(size_t size) {
  size_t idle_bytes = 0;
  retire([&](const Block& block) {
    idle_bytes += block.memory.size();
    return idle_bytes > kMaxIdlePoolBytes;
  });
  {
    const std::lock_guard lock(mutex_);
    if (blocks_.size() >= (size < kSmallBlock ? kMaxBlocksForSmall : kMaxBlocks)) return {};
  }
  try {
    const Descriptor descriptor = create_shared_memory(size);
    Mapping memory = Mapping::shared(descriptor, Mapping::OnFork::kDrop);
    use_of(memory).store(Use::kLent);
    const std::lock_guard lock(mutex_);
    const Lease lease{next_id_++, memory.data()};
    if (!announce(socket_, static_cast<int64_t>(lease.id), std::array{descriptor.get()})) return {};
    blocks_.push_back({lease.id, std::move(memory)});
    return lease;
  } catch (const IoError&) {
    return {};  // out of memory or descriptors: the ring still works
  }
}

void BlockLender::trim() {
  retire([](Block& block) { return std::exchange(block.stale, true); });
}

/// Retires abandoned blocks, and the free ones that `choose` picks.
template <class Choose>
void BlockLender::retire(const Choose& choose) {
  std::vector<Block> old;  // unmapped after the lock is released
  const std::lock_guard lock(mutex_);
  old.swap(blocks_);
  for (Block& block : old) {
    const Use use = use_of(block.memory).load();
    const bool unwanted = use == Use::kAbandoned || (use == Use::kFree && choose(block));
    if (!unwanted || !announce(socket_, -static_cast<int64_t>(block.id), {})) {
      blocks_.push_back(std::move(block));
    }
  }
}

BlockBorrower::BlockBorrower(int socket) : socket_(socket), spare_(duplicate(socket)) {}

Blob BlockBorrower::borrow(uint64_t id, size_t size) {
  const std::lock_guard lock(mutex_);
  // A block is announced before its first use, so the announcement is in the socket by now.
  while (!blocks_.contains(id)) {
    if (!read_announcement()) throw ProtocolError("an unknown block");
  }
  const std::shared_ptr<Mapping>& block = blocks_.at(id);
  if (block->size() < kHeaderBytes || size > block->size() - kHeaderBytes) {
    throw ProtocolError("a blob is larger than its block");
  }
  return {block->data() + kHeaderBytes, size, Blob::own(std::make_unique<Loan>(block))};
}

void BlockBorrower::read_announcements() {
  const std::lock_guard lock(mutex_);
  while (read_announcement()) {
  }
}

bool BlockBorrower::read_announcement() {
  std::array<char, sizeof(int64_t)> bytes{};
  spare_ = {};
  auto descriptors = receive_descriptors(socket_, bytes);
  const bool announced = descriptors.has_value();
  const auto id = std::bit_cast<uint64_t>(bytes);
  if (announced && static_cast<int64_t>(id) < 0) {
    blocks_.erase(-id);
  } else if (announced) {
    if (descriptors->empty()) {
      throw IoError("this process ran out of file descriptors (raise the limit with `ulimit -n`)");
    }
    blocks_[id] =
        std::make_shared<Mapping>(Mapping::shared(descriptors->front(), Mapping::OnFork::kKeep));
  }
  descriptors.reset();
  spare_ = duplicate(socket_);
  return announced;
}

}  // namespace gradwire
