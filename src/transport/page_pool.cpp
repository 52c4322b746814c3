#include "transport/page_pool.h"

#include <algorithm>

namespace gradwire {
namespace {

constexpr size_t kSmallestPooled = 128 * limits::kKiB;

}  // namespace

struct PagePool::Loan {
  Loan(std::shared_ptr<PagePool> pool, Mapping pages)
      : pool(std::move(pool)), pages(std::move(pages)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { pool->give_back(std::move(pages)); }

  std::shared_ptr<PagePool> pool;
  Mapping pages;
};

Blob PagePool::allocate(size_t size) {
  if (size < kSmallestPooled) return Blob::allocate(size);
  auto loan = std::make_unique<Loan>(shared_from_this(), take(size_class(size)));
  char* data = loan->pages.data();
  return {data, size, Blob::own(std::move(loan))};
}

Mapping PagePool::take(size_t capacity) {
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Idle& idle) {
      return idle.pages.size() == capacity;
    });
    if (found != idle_.rend()) {
      Mapping pages = std::move(found->pages);
      idle_.erase(std::next(found).base());
      idle_bytes_ -= capacity;
      return pages;
    }
  }
  return Mapping::anonymous(capacity);
}

void PagePool::give_back(Mapping pages) {
  if (process_.inherited()) return;
  const std::lock_guard lock(mutex_);
  if (closed_ || idle_bytes_ + pages.size() > kMaxIdlePoolBytes) return;
  idle_bytes_ += pages.size();
  idle_.push_back({std::move(pages)});
}

void PagePool::trim() {
  std::vector<Idle> old;  // unmapped after the lock is released
  const std::lock_guard lock(mutex_);
  old.swap(idle_);
  idle_bytes_ = 0;
  for (Idle& idle : old) {
    if (idle.stale || closed_) continue;
    idle_bytes_ += idle.pages.size();
    idle_.push_back({std::move(idle.pages), true});
  }
}

void PagePool::close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  trim();
}

}  // namespace gradwire
