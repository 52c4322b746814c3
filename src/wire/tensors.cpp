#include "wire/tensors.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>

#include "base/text.h"
#include "device/devices.h"
#include "device/streams.h"
#include "torch_internals/dense_tensors.h"
#include "torch_internals/tensor_layouts.h"
#include "wire/dense.h"

namespace gradwire {
namespace {

enum class Form : uint8_t {
  kUndefined,
  kDense,
  kMeta,
  kCoordinates,
  kCompressed,
  kQuantized,
  kNested,
  kMkldnn,
  /// Followed by an accelerator, and by the form of the tensor that goes there.
  kPlaced,
};

void write_part(at::Tensor part, Writer& out, OutgoingBlobs& blobs, DeviceId to = kHostMemory) {
  write_dense(part, out, blobs, to);
  blobs.temporaries.push_back(std::move(part));
}

void write_meta(const at::Tensor& tensor, Writer& out) {
  out.put(tensor.scalar_type());
  write_shape(tensor.sizes(), out);
  write_shape(tensor.strides(), out);
}

at::Tensor read_meta(Reader& in) {
  const at::TensorOptions options = at::dtype(read_dtype(in)).device(at::kMeta);
  const at::DimVector sizes = read_shape(in);
  return at::empty_strided(sizes, read_shape(in), options);
}

void write_sparse_part(at::Tensor part, Writer& out, OutgoingBlobs& blobs, DeviceId to) {
  out.put(part.is_meta());
  part.is_meta() ? write_meta(part, out) : write_part(std::move(part), out, blobs, to);
}

at::Tensor read_sparse_part(Reader& in, IncomingBlobs& blobs, c10::Device device) {
  return in.get<bool>() ? read_meta(in) : read_dense(in, blobs, device);
}

void write_coordinates(const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs, DeviceId to) {
  write_shape(tensor.sizes(), out);
  out.put(tensor.is_coalesced());
  auto [indices, values] = coordinate_parts(tensor);
  write_sparse_part(std::move(indices), out, blobs, to);
  write_sparse_part(std::move(values), out, blobs, to);
}

// The indices of sparse tensors are not checked, as in torch itself: they come from a peer that
// holds the key, and a tensor that torch let it build must arrive.
at::Tensor read_coordinates(Reader& in, IncomingBlobs& blobs, c10::Device device) {
  const at::DimVector sizes = read_shape(in);
  const bool coalesced = in.get<bool>();
  const at::Tensor indices = read_sparse_part(in, blobs, device);
  const at::Tensor values = read_sparse_part(in, blobs, device);
  return from_coordinate_parts({indices, values}, sizes, coalesced);
}

void write_compressed(const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs, DeviceId to) {
  out.put(tensor.layout());
  write_shape(tensor.sizes(), out);
  auto [compressed, plain, values] = compressed_parts(tensor);
  write_sparse_part(std::move(compressed), out, blobs, to);
  write_sparse_part(std::move(plain), out, blobs, to);
  write_sparse_part(std::move(values), out, blobs, to);
}

at::Tensor read_compressed(Reader& in, IncomingBlobs& blobs, c10::Device device) {
  const auto layout = in.get_enum(at::Layout::SparseBsc);
  if (!is_compressed_layout(layout)) throw ProtocolError("an unknown layout");
  const at::DimVector sizes = read_shape(in);
  const at::Tensor compressed = read_sparse_part(in, blobs, device);
  const at::Tensor plain = read_sparse_part(in, blobs, device);
  const at::Tensor values = read_sparse_part(in, blobs, device);
  return from_compressed_parts({compressed, plain, values}, sizes, layout);
}

/// Some quantized dtypes pack several elements into a byte.
uint64_t quantized_bytes(c10::IntArrayRef sizes, at::ScalarType dtype) {
  uint64_t count = 0;
  if (c10::safe_multiplies_u64(sizes, &count) || count > UINT64_MAX / 8) return UINT64_MAX;
  const uint64_t per_byte = dtype == at::kQUInt4x2 ? 2 : (dtype == at::kQUInt2x4 ? 4 : 1);
  return (count * c10::elementSize(dtype) + per_byte - 1) / per_byte;
}

void write_quantized(const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs) {
  const at::Tensor packed = blobs.temporaries.emplace_back(tensor.contiguous());
  const bool per_tensor = packed.qscheme() == at::kPerTensorAffine;
  out.put(packed.scalar_type()).put(per_tensor);
  write_shape(packed.sizes(), out);
  blobs.views.emplace_back(static_cast<const char*>(packed.const_data_ptr()),
                           quantized_bytes(packed.sizes(), packed.scalar_type()));
  if (per_tensor) {
    out.put(packed.q_scale()).put(packed.q_zero_point());
  } else {
    out.put(packed.q_per_channel_axis());
    write_part(packed.q_per_channel_scales(), out, blobs);
    write_part(packed.q_per_channel_zero_points(), out, blobs);
  }
}

at::Tensor read_quantized(Reader& in, IncomingBlobs& blobs) {
  const at::ScalarType dtype = read_dtype(in);
  const bool per_tensor = in.get<bool>();
  const at::DimVector sizes = read_shape(in);
  const Blob elements = blobs.take();
  if (!c10::isQIntType(dtype) || quantized_bytes(sizes, dtype) != elements.size()) {
    throw ProtocolError("a quantized tensor does not match its bytes");
  }
  at::Tensor tensor;
  if (per_tensor) {
    const auto scale = in.get<double>();
    tensor = empty_per_tensor_quantized(sizes, dtype, scale, in.get<int64_t>());
  } else {
    const auto axis = in.get<int64_t>();
    const at::Tensor scales = read_dense(in, blobs);
    const at::Tensor zero_points = read_dense(in, blobs);
    // A few bytes could otherwise stand for terabytes, which torch would write out.
    if (!scales.is_contiguous() || !zero_points.is_contiguous()) {
      throw ProtocolError("the scales of a quantized tensor have gaps");
    }
    tensor = empty_per_channel_quantized(sizes, dtype, scales, zero_points, axis);
  }
  elements.view().copy(static_cast<char*>(tensor.data_ptr()), elements.size());
  return tensor;
}

void write_nested(const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs) {
  const std::vector<at::Tensor> parts =
      tensor.dim() > 0 ? tensor.unbind() : std::vector<at::Tensor>();
  out.put(tensor.scalar_type()).put_count(parts.size());
  for (const at::Tensor& part : parts) write_part(part.contiguous(), out, blobs);
}

at::Tensor read_nested(Reader& in, IncomingBlobs& blobs) {
  const at::ScalarType dtype = read_dtype(in);
  std::vector<at::Tensor> parts(in.get_count(3));
  for (at::Tensor& part : parts) {
    part = read_dense(in, blobs);
    if (!part.is_contiguous()) throw ProtocolError("a part of a nested tensor has gaps");
  }
  return from_nested_parts(parts, dtype);
}

at::Tensor read_mkldnn(Reader& in, IncomingBlobs& blobs) {
  const at::Tensor dense = read_dense(in, blobs);
  if (!dense.is_contiguous()) throw ProtocolError("an MKL-DNN tensor has gaps");
  return dense.to_mkldnn();
}

/// A gradient may be the pending result of a collective, whose copy waits and is a plain tensor.
at::Tensor plain_copy_of(const at::Tensor& subclass) {
  const c10::AutoGradMode no_grad(false);
  at::Tensor copy = subclass.clone();
  if (has_python_dispatch(copy)) {
    throw Error("cannot send the gradient of a tensor subclass that has __torch_dispatch__");
  }
  return copy;
}

Form form_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return Form::kUndefined;
  if (!tensor.is_cpu() && !tensor.is_meta() && !is_on_accelerator(tensor)) {
    throw Error(concat("cannot send a tensor on ", tensor.device(), "; move it to the CPU"));
  }
  constexpr c10::DispatchKeySet kTransformed({c10::DispatchKey::FuncTorchGradWrapper,
                                              c10::DispatchKey::FuncTorchBatched,
                                              c10::DispatchKey::Batched});
  if (tensor.key_set().has_any(kTransformed)) {
    throw Error("cannot send a tensor from inside a torch.func transform, such as grad or vmap");
  }
  if (tensor.is_meta() && tensor.layout() == at::kStrided) return Form::kMeta;
  if (tensor.is_nested()) return Form::kNested;
  if (tensor.is_quantized()) return Form::kQuantized;
  if (tensor.layout() == at::kStrided) return Form::kDense;
  if (tensor.is_mkldnn()) return Form::kMkldnn;
  return tensor.is_sparse() ? Form::kCoordinates : Form::kCompressed;
}

// Quantized and nested tensors change device by torch's own copy, which waits for its stream.
void write_form(Form form, const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs,
                DeviceId to) {
  out.put(form);
  if (form == Form::kDense) return write_dense(tensor, out, blobs, to);
  const c10::AutoGradMode no_grad(false);
  switch (form) {
    case Form::kMeta:
      return write_meta(tensor, out);
    case Form::kCoordinates:
      return write_coordinates(tensor, out, blobs, to);
    case Form::kCompressed:
      return write_compressed(tensor, out, blobs, to);
    case Form::kQuantized:
      return write_quantized(tensor.cpu(), out, blobs);
    case Form::kNested:
      return write_nested(tensor.cpu(), out, blobs);
    case Form::kMkldnn:
      return write_part(tensor.to_dense().contiguous(), out, blobs);
    default:
      return;
  }
}

at::Tensor copied_to(c10::Device device, const at::Tensor& tensor) {
  if (device.is_cpu()) return tensor;
  at::Tensor copy = tensor.to(device);
  record_stream(copy, default_stream(device));
  return copy;
}

at::Tensor read_form(Form form, Reader& in, IncomingBlobs& blobs, c10::Device device) {
  switch (form) {
    case Form::kDense:
      return read_dense(in, blobs, device);
    case Form::kMeta:
      return read_meta(in);
    case Form::kCoordinates:
      return read_coordinates(in, blobs, device);
    case Form::kCompressed:
      return read_compressed(in, blobs, device);
    case Form::kQuantized:
      return copied_to(device, read_quantized(in, blobs));
    case Form::kNested:
      return copied_to(device, read_nested(in, blobs));
    case Form::kMkldnn:
      return read_mkldnn(in, blobs);
    case Form::kUndefined:
    case Form::kPlaced:
      break;
  }
  return {};
}

}  // namespace

void write_tensor(const at::Tensor& tensor, Writer& out, OutgoingBlobs& blobs,
                  const DeviceMap& devices) {
  if (tensor.defined() && has_python_dispatch(tensor)) {
    at::Tensor copy = plain_copy_of(tensor);
    write_tensor(copy, out, blobs, devices);
    blobs.temporaries.push_back(std::move(copy));
    return;
  }
  const Form form = form_of(tensor);
  const bool movable = form != Form::kUndefined && form != Form::kMkldnn && !tensor.is_meta();
  const DeviceId to =
      movable ? devices.target_of(tensor.is_cpu() ? kHostMemory : id_of(tensor.device()))
              : kHostMemory;
  if (to != kHostMemory) out.put(Form::kPlaced).put(to);
  write_form(form, tensor, out, blobs, to);
  if (!blobs.sources.empty()) blobs.sources.resize(blobs.views.size());
}

void check_sendable(const at::Tensor& tensor) {
  if (form_of(tensor) == Form::kDense && !has_python_dispatch(tensor)) check_dense(tensor);
}

at::Tensor read_tensor(Reader& in, IncomingBlobs& blobs) {
  const Form form = in.get_enum(Form::kPlaced);
  if (form != Form::kPlaced) return read_form(form, in, blobs, at::kCPU);
  const c10::Device device = device_of(read_device(in));
  require(device);
  const c10::DeviceGuard guard(device);
  return read_form(in.get_enum(Form::kNested), in, blobs, device);
}

}  // namespace gradwire
