#include "device/last_write.h"

#include <algorithm>
#include <unordered_map>

#include "torch_internals/dense_tensors.h"
#include "torch_internals/storages.h"

namespace gradwire {
namespace {

struct Marks {
  Mutex mutex;
  /// Each storage that has had our hook since its mark was made.
  std::unordered_map<c10::StorageImpl*, std::weak_ptr<const LastWrite>> by_storage
      GUARDED_BY(mutex);
};

Marks& marks() {
  static auto& all = *new Marks();  // storages outlive statics
  return all;
}

void forget_mark(c10::StorageImpl* storage) {
  Marks& all = marks();
  const MutexLock lock(all.mutex);
  all.by_storage.erase(storage);
}

}  // namespace

LastWrite::LastWrite(const c10::Storage& storage)
    : storage_(storage.getWeakStorageImpl()),
      address_(storage_impl_of(storage)),
      allocation_(storage.data_ptr().get_context()) {
  const c10::Stream own = current_stream(storage.device());
  const c10::Stream standard = default_stream(storage.device());
  events_.emplace_back(own);
  if (own != standard) events_.emplace_back(standard);
}

LastWrite::~LastWrite() {
  const auto alive = storage_.lock();  // dropped after the lock
  Marks& all = marks();
  const MutexLock lock(all.mutex);
  const auto found = all.by_storage.find(address_);
  if (found == all.by_storage.end() || !found->second.expired()) return;
  all.by_storage.erase(found);
  if (alive && has_own_hook()) clear_write_hook(*alive);
}

/// For a storage that lives, and whose hook has not been called.
bool LastWrite::has_own_hook() const {
  return has_write_hook(*address_) && address_->data_ptr().get_context() == allocation_;
}

std::shared_ptr<const LastWrite> LastWrite::mark(const at::Tensor& tensor) {
  if (!is_on_accelerator(tensor) || !tensor.has_storage() || has_python_dispatch(tensor) ||
      is_capturing(current_stream(tensor.device()))) {
    return nullptr;
  }
  if (auto earlier = of(tensor.storage())) return earlier;
  c10::StorageImpl& storage = *storage_impl_of(tensor.storage());
  auto made = std::make_shared<const LastWrite>(tensor.storage());
  Marks& all = marks();
  const MutexLock lock(all.mutex);
  if (!set_write_hook(storage, forget_mark)) return nullptr;
  all.by_storage[&storage] = made;
  return made;
}

std::shared_ptr<const LastWrite> LastWrite::of(const c10::Storage& storage) {
  Marks& all = marks();
  MutexLock lock(all.mutex);
  const auto found = all.by_storage.find(storage_impl_of(storage));
  auto mark = found != all.by_storage.end() ? found->second.lock() : nullptr;
  lock.unlock();
  return mark && mark->has_own_hook() ? mark : nullptr;
}

bool LastWrite::has_ended() const {
  return std::ranges::all_of(events_, &StreamEvent::has_passed);
}

}  // namespace gradwire
