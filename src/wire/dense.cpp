#include "wire/dense.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/util/safe_numerics.h>

#include "base/limits.h"
#include "base/text.h"
#include "torch_internals/dense_tensors.h"

namespace gradwire {
namespace {

/// A dense copy. torch cannot copy some dtypes, such as uint4, but integers of their width will do.
at::Tensor packed(const at::Tensor& tensor) {
  switch (tensor.element_size()) {
    case 1:
      return tensor.view(at::kByte).clone().view(tensor.scalar_type());
    case 2:
      return tensor.view(at::kShort).clone().view(tensor.scalar_type());
    default:
      return tensor.clone();
  }
}

/// The same elements without gaps, so that a view sends nothing but its own. A dimension that only
/// repeats its elements keeps doing so.
at::Tensor compacted(const at::Tensor& tensor) {
  const c10::AutoGradMode no_grad(false);
  at::Tensor distinct = tensor.detach();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  if (is_zero_tensor(distinct)) distinct = distinct.new_zeros(distinct.sizes());
  distinct = distinct.resolve_conj().resolve_neg();
  if (!distinct.is_non_overlapping_and_dense()) distinct = packed(distinct);
  return distinct.expand(tensor.sizes());
}

/// The bytes from the first element to the end of the last.
uint64_t extent(c10::IntArrayRef sizes, c10::IntArrayRef strides, size_t element_size) {
  uint64_t elements = 1;
  bool overflow = false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    uint64_t reach = 0;
    overflow |= c10::mul_overflows(static_cast<uint64_t>(sizes[dim] - 1),
                                   static_cast<uint64_t>(strides[dim]), &reach);
    overflow |= c10::add_overflows(elements, reach, &elements);
  }
  overflow |= c10::mul_overflows(elements, uint64_t{element_size}, &elements);
  return overflow ? UINT64_MAX : elements;
}

/// A zero tensor needs no storage.
void check_storage(const at::Tensor& tensor, uint64_t size) {
  if (size == 0 || is_zero_tensor(tensor)) return;
  if (tensor.storage_offset() * tensor.element_size() + size > tensor.storage().nbytes()) {
    throw Error("cannot send a tensor whose storage has been freed or shrunk");
  }
}

void check_dimensions(size_t count) {
  if (count <= limits::kTensorDimensions) return;
  throw Error(concat("cannot send a tensor of ", count, " dimensions; the limit is ",
                     limits::kTensorDimensions));
}

}  // namespace

void write_shape(c10::IntArrayRef shape, Writer& out) {
  check_dimensions(shape.size());
  out.put(static_cast<uint8_t>(shape.size()));
  for (const int64_t size : shape) out.put(size);
}

at::DimVector read_shape(Reader& in) {
  at::DimVector shape(in.get<uint8_t>());
  if (shape.size() > limits::kTensorDimensions) throw ProtocolError("too many dimensions");
  for (int64_t& size : shape) {
    size = in.get<int64_t>();
    if (size < 0) throw ProtocolError("a negative size");
  }
  return shape;
}

at::ScalarType read_dtype(Reader& in) {
  const auto dtype = in.get_enum(at::ScalarType::Undefined);
  if (dtype == at::ScalarType::Undefined) throw ProtocolError("an undefined dtype");
  return dtype;
}

void check_dense(const at::Tensor& tensor) {
  check_dimensions(tensor.sizes().size());
  check_storage(tensor, extent(tensor.sizes(), tensor.strides(), tensor.element_size()));
}

void write_dense(const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs,
                 DeviceId destination) {
  const bool is_sent_in_place = tensor.is_non_overlapping_and_dense() && !tensor.is_conj() &&
                                !tensor.is_neg() && !is_zero_tensor(tensor);
  uint64_t size = extent(tensor.sizes(), tensor.strides(), tensor.element_size());
  check_storage(tensor, size);  // before a copy reads it
  const at::Tensor& sent =
      is_sent_in_place ? tensor : blobs.temporaries.emplace_back(compacted(tensor));
  if (!is_sent_in_place) size = extent(sent.sizes(), sent.strides(), sent.element_size());
  out.put(sent.scalar_type());
  write_shape(sent.sizes(), out);
  write_shape(sent.strides(), out);
  if (!sent.is_cpu() && size > 0) {
    blobs.on_devices.push_back(std::make_unique<DeviceSource>(sent, size, destination));
    blobs.sources.resize(blobs.views.size());
    blobs.sources.push_back(blobs.on_devices.back().get());
  }
  blobs.views.emplace_back(static_cast<const char*>(sent.const_data_ptr()), size);
}

at::Tensor read_dense(Reader& in, IncomingBlobs& blobs, c10::Device device) {
  const at::ScalarType dtype = read_dtype(in);
  const at::DimVector sizes = read_shape(in);
  const at::DimVector strides = read_shape(in);
  Blob blob = device.is_cpu() ? blobs.take() : blobs.take_anywhere();
  if (c10::isQIntType(dtype) || sizes.size() != strides.size() ||
      extent(sizes, strides, c10::elementSize(dtype)) != blob.size()) {
    throw ProtocolError("a tensor does not match its bytes");
  }
  if (!device.is_cpu()) return place_on_device(std::move(blob), device, dtype, sizes, strides);
  const size_t size = blob.size();
  void* data = blob.data();
  Blob::Owner owner = std::move(blob).release();
  const auto deleter = owner.get_deleter();
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(size),
                       at::DataPtr(data, owner.release(), deleter, at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  return tensor_over(std::move(storage), dtype, sizes, strides);
}

}  // namespace gradwire
