#include "device/staging.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <array>
#include <cstring>

#include "device/copier.h"
#include "device/devices.h"
#include "torch_internals/dense_tensors.h"
#include "torch_internals/storages.h"

namespace gradwire {
namespace {

constexpr size_t kPiece = Copier::kBufferBytes;

/// Two buffers that take the pieces of a blob in turn.
class Buffers {
 public:
  explicit Buffers(Copier& copier) : pair_{Copier::Buffer(copier), Copier::Buffer(copier)} {}

  Copier::Buffer& at(size_t offset) { return pair_.at(offset / kPiece % 2); }

  void wait() {
    for (Copier::Buffer& buffer : pair_) buffer.wait();
  }

 private:
  std::array<Copier::Buffer, 2> pair_;
};

at::Tensor view_of(const c10::Storage& storage, at::ScalarType dtype, int64_t offset,
                   c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  return at::empty({0}, at::dtype(dtype).device(storage.device()))
      .set_(storage, offset, sizes, strides);
}

/// From the upload stream's pool in the allocator. A block from a stream that computes might still
/// be in use there, and the copy would have to wait for all that stream's work.
at::Tensor allocate_bytes(const Copier& copier, size_t size) {
  const c10::StreamGuard guard(copier.uploads);
  const auto count = static_cast<int64_t>(size);
  const at::Tensor fresh = at::empty({count}, at::dtype(at::kByte).device(copier.uploads.device()));
  const c10::Storage storage(c10::make_intrusive<FaultTolerantStorage>(fresh.storage()));
  return view_of(storage, at::kByte, 0, {count}, {1});
}

c10::Storage upload(std::string_view source, c10::Device device) {
  Copier& copier = Copier::of(device);
  const at::Tensor bytes = allocate_bytes(copier, source.size());
  Buffers buffers(copier);
  for (size_t offset = 0; offset < source.size(); offset += kPiece) {
    const std::string_view piece = source.substr(offset, kPiece);
    Copier::Buffer& buffer = buffers.at(offset);
    buffer.wait();
    std::memcpy(buffer.data(), piece.data(), piece.size());
    buffer.upload(bytes, offset, piece.size());
  }
  buffers.wait();
  return bytes.storage();
}

void drop_storage(void* storage) {
  delete static_cast<c10::Storage*>(storage);
}

Blob to_blob(const at::Tensor& bytes) {
  return {static_cast<char*>(bytes.data_ptr()), bytes.nbytes(),
          Blob::Owner(new c10::Storage(bytes.storage()), drop_storage), id_of(bytes.device())};
}

c10::Storage storage_of(Blob blob, c10::Device device) {
  if (blob.device() == kHostMemory) return upload(blob.view(), device);
  const DeviceId found = blob.device();
  const Blob::Owner owner = std::move(blob).release();
  if (found != id_of(device) || owner.get_deleter() != drop_storage) {
    throw ProtocolError("a tensor's bytes are on another device");
  }
  return *static_cast<c10::Storage*>(owner.get());
}

}  // namespace

DeviceSource::DeviceSource(const at::Tensor& tensor, size_t size, DeviceId destination)
    : destination_(destination) {
  const BelowAutogradGuard raw;
  bytes_ = view_of(tensor.storage(), at::kByte, tensor.storage_offset() * tensor.element_size(),
                   {static_cast<int64_t>(size)}, {1});
}

void DeviceSource::detach() {
  const BelowAutogradGuard raw;
  bytes_ = bytes_.clone();
}

void DeviceSource::read(const Take& take) {
  const BelowAutogradGuard raw;
  const size_t size = bytes_.nbytes();
  Buffers buffers(Copier::of(bytes_.device()));
  const auto fetch = [&](size_t offset) {
    if (offset < size) buffers.at(offset).download(bytes_, offset, std::min(kPiece, size - offset));
  };
  fetch(0);
  for (size_t offset = 0; offset < size; offset += kPiece) {
    fetch(offset + kPiece);
    Copier::Buffer& buffer = buffers.at(offset);
    buffer.wait();
    take({buffer.data(), std::min(kPiece, size - offset)});
  }
}

Blob DeviceSource::snapshot() {
  const BelowAutogradGuard raw;
  const c10::Stream stream = Copier::of(bytes_.device()).downloads;
  const c10::StreamGuard guard(stream);
  const at::Tensor copy = bytes_.clone();
  StreamEvent(stream).wait();
  return to_blob(copy);
}

DeviceId DeviceSource::device() const {
  return id_of(bytes_.device());
}

Blob allocate_on_device(DeviceId device, size_t size) {
  const BelowAutogradGuard raw;
  const Copier& copier = Copier::of(device_of(device));
  const at::Tensor bytes = allocate_bytes(copier, size);
  StreamEvent(copier.uploads).wait();  // a block is only free in its stream's order
  return to_blob(bytes);
}

at::Tensor copy_to_device(const at::Tensor& tensor, c10::Device device) {
  const BelowAutogradGuard raw;
  const at::Tensor resolved = tensor.resolve_conj().resolve_neg();
  const at::Tensor dense = resolved.is_non_overlapping_and_dense() ? resolved : resolved.clone();
  const std::string_view bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  at::Tensor copy =
      view_of(upload(bytes, device), dense.scalar_type(), 0, dense.sizes(), dense.strides());
  record_current_stream(copy);
  return copy;
}

at::Tensor place_on_device(Blob blob, c10::Device device, at::ScalarType dtype,
                           c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const BelowAutogradGuard raw;
  at::Tensor tensor = view_of(storage_of(std::move(blob), device), dtype, 0, sizes, strides);
  record_stream(tensor, default_stream(device));
  record_current_stream(tensor);
  return tensor;
}

}  // namespace gradwire
