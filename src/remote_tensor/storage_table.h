#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <unordered_map>

#include "remote_tensor/instruction.h"

namespace gradwire {

/// The storages that an owner holds for one driver. For one thread at a time, except `size`.
class StorageTable {
 public:
  explicit StorageTable(c10::Device device) : device(device) {}

  /// Where the storages are.
  const c10::Device device;

  /// A tensor that has come in a message, on `device`.
  at::Tensor on_device(const at::Tensor& arrived) const;

  void add(StorageId id, c10::Storage storage);
  /// Creates the storage, or grows it.
  void reserve(StorageId id, size_t bytes);
  /// False if there is none.
  bool erase(StorageId id);

  /// The tensor that Instruction::put_remote named.
  at::Tensor read_tensor(Reader& in) const;

  size_t size() const { return size_; }

 private:
  std::unordered_map<StorageId, c10::Storage> storages_;
  std::atomic<size_t> size_ = 0;
};

}  // namespace gradwire
