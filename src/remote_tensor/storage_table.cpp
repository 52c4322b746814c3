#include "remote_tensor/storage_table.h"

#include <ATen/ops/empty.h>

#include "device/staging.h"
#include "remote_tensor/tensor_spec.h"

namespace gradwire {

at::Tensor StorageTable::on_device(const at::Tensor& arrived) const {
  if (device.is_cpu()) return arrived;
  return has_spec(arrived) ? copy_to_device(arrived, device) : arrived.to(device);
}

void StorageTable::add(StorageId id, c10::Storage storage) {
  storages_.insert_or_assign(id, std::move(storage));
  size_ = storages_.size();
}

void StorageTable::reserve(StorageId id, size_t bytes) {
  const at::Tensor memory =
      at::empty({static_cast<int64_t>(bytes)}, at::dtype(at::kByte).device(device));
  if (const auto old = storages_.find(id); old != storages_.end()) {
    const at::Tensor kept = bytes_of(old->second);
    memory.narrow(0, 0, kept.numel()).copy_(kept);
  }
  add(id, memory.storage());
}

bool StorageTable::erase(StorageId id) {
  const bool erased = storages_.erase(id) != 0;
  size_ = storages_.size();
  return erased;
}

at::Tensor StorageTable::read_tensor(Reader& in) const {
  const auto found = storages_.find(in.get<StorageId>());
  if (found == storages_.end()) {
    throw Error(
        "a remote tensor was never computed, because an earlier operation failed. Compute it "
        "again");
  }
  return TensorSpec::read(in).view_of(found->second);
}

}  // namespace gradwire
