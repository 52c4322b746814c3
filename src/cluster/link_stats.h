#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/ids.h"

namespace gradwire {

/// Counters of the frames and bytes sent to and received from each peer. Thread-safe and lock-free.
class LinkStats {
 public:
  struct Flow {
    void add(size_t size) {
      messages.fetch_add(1, std::memory_order_relaxed);
      bytes.fetch_add(size, std::memory_order_relaxed);
    }

    std::atomic<uint64_t> messages = 0;
    std::atomic<uint64_t> bytes = 0;
  };
  struct Flows {
    // Apart, since different threads count them.
    alignas(64) Flow sent;
    alignas(64) Flow received;
  };

  LinkStats() = default;
  LinkStats(const LinkStats&) = delete;
  LinkStats& operator=(const LinkStats&) = delete;
  ~LinkStats() {
    for (const auto& page : pages_) delete page.load();
  }

  Flows& with(PeerId peer) {
    std::atomic<Page*>& slot = pages_.at(peer / kPageSize);
    Page* page = slot.load(std::memory_order_acquire);
    if (page == nullptr) {
      auto fresh = std::make_unique<Page>();
      if (slot.compare_exchange_strong(page, fresh.get())) page = fresh.release();
    }
    return (*page)[peer % kPageSize];
  }

 private:
  static constexpr size_t kPageSize = 512;
  using Page = std::array<Flows, kPageSize>;

  std::array<std::atomic<Page*>, kMaxPeers / kPageSize> pages_{};
};

}  // namespace gradwire
