#include "remote_tensor/mirror.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <string_view>

#include "remote_tensor/copies.h"
#include "remote_tensor/tensor_spec.h"

namespace gradwire {

struct Mirror {
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  const at::Tensor bytes;
  /// Of the bytes when they last equalled the owner's.
  std::atomic<size_t> hash;
  /// The storage that users get, over the same memory. Whether it lives tells whether any is left.
  const WeakStorage exposed;
};

namespace {

size_t hash_of(const at::Tensor& bytes) {
  return std::hash<std::string_view>()(
      {static_cast<const char*>(bytes.const_data_ptr()), static_cast<size_t>(bytes.numel())});
}

/// The part of the remote storage that `mirror` covers, which is less if the storage has grown.
at::Tensor mirrored_part(const at::Tensor& tensor, const at::Tensor& bytes) {
  return bytes_of(tensor.storage()).narrow(0, 0, bytes.numel());
}

void download(const at::Tensor& tensor, const at::Tensor& bytes) {
  constexpr int64_t kPiece = int64_t{8} << 20;
  const std::vector<at::Tensor> from = mirrored_part(tensor, bytes).split(kPiece);
  const std::vector<at::Tensor> to = bytes.split(kPiece);
  for (size_t i = 0; i < from.size(); ++i) copy_values(to[i], from[i]);
}

}  // namespace

at::Tensor mirror_of(const at::Tensor& tensor) {
  RemoteStorage& storage = *RemoteStorage::of(tensor);
  const auto size = static_cast<int64_t>(storage.nbytes());
  std::shared_ptr<Mirror> mirror = storage.mirror();
  if (mirror && mirror->bytes.numel() == size) {
    if (auto exposed = mirror->exposed.lock()) {
      return TensorSpec::of(tensor).view_of(c10::Storage(std::move(exposed)));
    }
  } else {
    prepare_use(tensor);
    mirror = nullptr;
  }
  const at::Tensor bytes = mirror ? mirror->bytes : at::empty({size}, at::kByte);
  if (!mirror) download(tensor, bytes);
  const c10::Storage exposed = at::from_blob(
                                   bytes.data_ptr(), {size}, [bytes](void*) {}, at::kByte)
                                   .storage();
  storage.set_mirror(std::make_shared<Mirror>(bytes, mirror ? mirror->hash.load() : hash_of(bytes),
                                              exposed.getWeakStorageImpl()));
  return TensorSpec::of(tensor).view_of(exposed);
}

void prepare_use(const at::Tensor& tensor, bool is_written) {
  RemoteStorage& storage = *RemoteStorage::of(tensor);
  storage.order_use(is_written);
  storage.stream->check();
  const std::shared_ptr<Mirror> mirror = storage.mirror();
  if (!mirror) return;
  const bool is_held = !mirror->exposed.expired();
  if (const size_t hash = hash_of(mirror->bytes); hash != mirror->hash) {
    storage.drop_replicas();
    copy_values(mirrored_part(tensor, mirror->bytes), mirror->bytes);
    storage.stream->request(Instruction(Opcode::kSynchronize));
    mirror->hash = hash;
  }
  if (!is_held) storage.set_mirror(nullptr);
}

void note_write(const at::Tensor& tensor) {
  RemoteStorage& storage = *RemoteStorage::of(tensor);
  storage.drop_replicas();
  const std::shared_ptr<Mirror> mirror = storage.mirror();
  if (!mirror) return;
  try {
    download(tensor, mirror->bytes);
  } catch (...) {
    storage.set_mirror(nullptr);  // half of it would pass for a write
    throw;
  }
  mirror->hash = hash_of(mirror->bytes);
}

}  // namespace gradwire
