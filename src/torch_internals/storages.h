#pragma once

#include <c10/core/Storage.h>

/// Hooks on a storage's memory.
///
/// Assumes that a kernel asks the storage for mutable memory each time that it is about to write.
namespace gradwire {

inline c10::StorageImpl* storage_impl_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl();
}

using WriteHook = void (*)(c10::StorageImpl*);

/// Has `hook` called once, before the next write through any alias. False if the storage has a hook
/// already, or this torch is too old for that.
template <class Storage>
bool set_write_hook(Storage& storage, WriteHook hook) {
  if constexpr (requires { storage.set_materializer(hook); }) {
    if (storage.has_materializer()) return false;
    storage.set_materializer(hook);
    return true;
  } else {
    return false;
  }
}

/// A storage that is given other memory loses its hook without a call.
template <class Storage>
bool has_write_hook(const Storage& storage) {
  if constexpr (requires { storage.has_materializer(); }) {
    return storage.has_materializer();
  } else {
    return false;
  }
}

template <class Storage>
void clear_write_hook(Storage& storage) {
  if constexpr (requires { storage.clear_materializer(); }) storage.clear_materializer();
}

/// A storage that leaks its memory if the allocator fails to take it back. After a kernel's fault,
/// CUDA's throws for a block that was recorded on a stream, and so would abort the process.
class FaultTolerantStorage final : public c10::StorageImpl {
 public:
  /// Takes the memory of a storage that nobody else has.
  explicit FaultTolerantStorage(const c10::Storage& fresh)
      : StorageImpl(use_byte_size_t(), static_cast<int64_t>(fresh.nbytes()),
                    fresh.set_data_ptr({nullptr, fresh.device()}), fresh.allocator(),
                    /*resizable=*/true) {}
  ~FaultTolerantStorage() override { free_memory(); }

  void release_resources() override {
    free_memory();
    StorageImpl::release_resources();
  }

 private:
  void free_memory() noexcept {
    at::DataPtr& memory = _mutable_data_ptr_no_checks();
    try {
      if (void* context = memory.release_context()) memory.get_deleter()(context);
    } catch (const std::exception&) {  // ignored: each later use of the device reports the fault
    }
  }
};

}  // namespace gradwire
