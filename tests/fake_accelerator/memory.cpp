#include "memory.h"

#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "base/mutex.h"
#include "queue.h"

namespace fake {
namespace {

/// Never freed, so that a kernel that comes too late reads wrong values and does not crash.
char* poisoned(size_t size) {
  void* memory = c10::alloc_cpu(size);
  std::memset(memory, 0xFF, size);
  return static_cast<char*>(memory);
}

class DeviceMemory final : public c10::DeviceAllocator {
 public:
  static DeviceMemory& instance() {
    static auto& memory = *new DeviceMemory();
    return memory;
  }

  c10::DataPtr allocate(size_t size) override {
    const c10::Stream stream = current_stream(kType);
    if (size == 0) return {nullptr, stream.device()};
    use_context(stream.device_index());
    Block* block = reuse(Queue::of(stream), size);
    if (block == nullptr) block = new Block{poisoned(size), size, &Queue::of(stream)};
    return {block->data, block, give_back, stream.device()};
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    if (pointer.get_deleter() != give_back) return;
    const MutexLock lock(mutex_);
    auto& block = *static_cast<Block*>(pointer.get_context());
    if (&Queue::of(stream) != block.allocating_queue) block.users.insert(&Queue::of(stream));
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    Queue::of(current_stream(kType)).push([=] { std::memcpy(to, from, size); });
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    return {};
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const size_t total = size_t{8} << (30 + 2 * device);  // the second is four times the first
    return {total, total};
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}

 private:
  struct Block {
    char* data;
    size_t size;
    Queue* allocating_queue;
    std::set<Queue*> users = {};
    std::vector<Position> last_uses = {};
  };

  /// The newest, which is the likeliest to be in use still.
  Block* reuse(Queue& allocating_queue, size_t size) {
    const MutexLock lock(mutex_);
    std::vector<Block*>& blocks = free_[{&allocating_queue, size}];
    const auto found = std::find_if(blocks.rbegin(), blocks.rend(), [](const Block* block) {
      return std::ranges::all_of(block->last_uses,
                                 [](Position use) { return use.queue->has_reached(use.count); });
    });
    if (found == blocks.rend()) return nullptr;
    Block* block = *found;
    blocks.erase(std::next(found).base());
    block->last_uses.clear();
    return block;
  }

  static void give_back(void* context) {
    auto* block = static_cast<Block*>(context);
    DeviceMemory& memory = instance();
    const MutexLock lock(memory.mutex_);
    if (!block->users.empty()) throw_if_faulted();  // where CUDA's records events
    for (Queue* user : std::exchange(block->users, {})) block->last_uses.push_back(user->end());
    memory.free_[{block->allocating_queue, block->size}].push_back(block);
  }

  Mutex mutex_;  // also guards all blocks
  std::map<std::pair<Queue*, size_t>, std::vector<Block*>> free_ GUARDED_BY(mutex_);
};

class PinnedMemory final : public c10::Allocator {
 public:
  static PinnedMemory& instance() {
    static auto& memory = *new PinnedMemory();
    return memory;
  }

  c10::DataPtr allocate(size_t size) override {
    char* data = poisoned(size + 1);
    const MutexLock lock(mutex_);
    starts_by_end_[data + size + 1] = data;
    bytes += static_cast<int64_t>(size);
    return {data, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool contains(const char* address) {
    const MutexLock lock(mutex_);
    const auto block = starts_by_end_.upper_bound(address);
    return block != starts_by_end_.end() && block->second <= address;
  }

  std::atomic<int64_t> bytes = 0;

 private:
  Mutex mutex_;
  std::map<const char*, const char*> starts_by_end_ GUARDED_BY(mutex_);
};

}  // namespace

c10::DeviceAllocator& device_allocator() {
  return DeviceMemory::instance();
}

c10::Allocator& pinned_allocator() {
  return PinnedMemory::instance();
}

bool is_pinned(const void* address) {
  return PinnedMemory::instance().contains(static_cast<const char*>(address));
}

int64_t pinned_bytes() {
  return PinnedMemory::instance().bytes;
}

}  // namespace fake
