#include "transport/page_pool.h"

#include <algorithm>

namespace gradwire {
namespace {

constexpr size_t kSmallestPooled = 128 * limits::kKiB;

}  // namespace

struct PagePool::Lease {
  Lease(std::shared_ptr<PagePool> pool, Pages pages)
      : pool(std::move(pool)), pages(std::move(pages)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { pool->recycle(std::move(pages)); }

  std::shared_ptr<PagePool> pool;
  Pages pages;
};

Blob PagePool::allocate(size_t size) {
  if (size < kSmallestPooled) return Blob::allocate(size);
  auto lease = std::make_unique<Lease>(shared_from_this(), take(size_class(size)));
  char* data = lease->pages.memory.data();
  return {data, size, Blob::own(std::move(lease))};
}

PagePool::Pages PagePool::take(size_t capacity) {
  {
    const MutexLock lock(mutex_);
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Pages& pages) {
      return pages.memory.size() == capacity;
    });
    if (found != idle_.rend()) {
      Pages pages{std::move(found->memory), std::move(found->quota)};
      idle_.erase(std::next(found).base());
      idle_bytes_ -= capacity;
      return pages;
    }
  }
  // The kernel merges neighbouring anonymous mappings, so these hardly add to its count.
  std::optional<CacheQuota> quota = CacheQuota::acquire(capacity, 0);
  return {allocate_or_reclaim([&] { return Mapping::anonymous(capacity); }), std::move(quota)};
}

void PagePool::recycle(Pages pages) {
  if (process_.inherited() || !pages.quota) return;
  const size_t size = pages.memory.size();
  const MutexLock lock(mutex_);
  if (closed_ || idle_bytes_ + size > kMaxIdlePoolBytes) return;
  idle_bytes_ += size;
  idle_.push_back(std::move(pages));
}

void PagePool::trim() {
  std::vector<Pages> old;  // unmapped after the lock is released
  const MutexLock lock(mutex_);
  old.swap(idle_);
  idle_bytes_ = 0;
  for (Pages& pages : old) {
    if (std::exchange(pages.stale, true)) continue;
    idle_bytes_ += pages.memory.size();
    idle_.push_back(std::move(pages));
  }
}

void PagePool::release_idle() {
  std::vector<Pages> old;  // unmapped after the lock is released
  const MutexLock lock(mutex_);
  old.swap(idle_);
  idle_bytes_ = 0;
}

void PagePool::close() {
  {
    const MutexLock lock(mutex_);
    closed_ = true;
  }
  release_idle();
}

}  // namespace gradwire
