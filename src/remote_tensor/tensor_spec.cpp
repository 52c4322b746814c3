#include "remote_tensor/tensor_spec.h"

#include "torch_internals/dense_tensors.h"
#include "torch_internals/dispatcher.h"

namespace gradwire {

TensorSpec TensorSpec::of(const at::Tensor& tensor) {
  return {tensor.scalar_type(),
          at::DimVector(tensor.sizes()),
          at::DimVector(tensor.strides()),
          tensor.storage_offset(),
          tensor.is_conj(),
          tensor.is_neg()};
}

TensorSpec TensorSpec::of_bytes(size_t count) {
  return {at::kByte, {static_cast<int64_t>(count)}, {1}};
}

void TensorSpec::write(const at::Tensor& tensor, Writer& out, bool with_offset) {
  out.put(tensor.scalar_type()).put(tensor.is_conj()).put(tensor.is_neg());
  out.put(with_offset ? tensor.storage_offset() : int64_t{0}).put_count(tensor.dim());
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) out.put(sizes[dim]).put(strides[dim]);
}

TensorSpec TensorSpec::read(Reader& in) {
  TensorSpec spec{in.get_enum(at::ScalarType::Undefined)};
  spec.conj = in.get<bool>();
  spec.neg = in.get<bool>();
  spec.offset = in.get<int64_t>();
  bool valid = spec.dtype != at::ScalarType::Undefined && spec.offset >= 0;
  for (size_t dims = in.get_count(2 * sizeof(int64_t)); dims > 0; --dims) {
    valid &= spec.sizes.emplace_back(in.get<int64_t>()) >= 0;
    valid &= spec.strides.emplace_back(in.get<int64_t>()) >= 0;
  }
  if (!valid) throw ProtocolError("a tensor with impossible metadata");
  return spec;
}

size_t TensorSpec::storage_bytes() const {
  return storage_bytes_for(sizes, strides, dtype, offset);
}

at::Tensor TensorSpec::view_of(c10::Storage storage) const {
  if (storage_bytes() > storage.nbytes()) throw Error("a tensor reaches beyond its storage");
  at::Tensor tensor = tensor_over(std::move(storage), dtype, sizes, strides, offset);
  set_conj_and_neg(tensor, conj, neg);
  return tensor;
}

bool has_spec(const at::Tensor& tensor, c10::DeviceType type) {
  return tensor.has_storage() && tensor.device().type() == type &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
}

at::Tensor bytes_of(const c10::Storage& storage) {
  return TensorSpec::of_bytes(storage.nbytes()).view_of(storage);
}

}  // namespace gradwire
