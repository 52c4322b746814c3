#include "tensor_stamp.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "torch_internals/saved_variables.h"

namespace gradwire::python {
namespace {

uint64_t hash_of_sample(std::string_view bytes) {
  constexpr size_t kPieces = 128;
  constexpr size_t kPieceBytes = 64;
  std::array<char, kPieces * kPieceBytes> sample;  // NOLINT(*-member-init): it is filled below
  if (bytes.size() > sample.size()) {
    for (size_t i = 0; i < kPieces; ++i) {
      const size_t offset = (bytes.size() - kPieceBytes) * i / (kPieces - 1);
      std::memcpy(&sample[i * kPieceBytes], &bytes[offset], kPieceBytes);
    }
    bytes = {sample.data(), sample.size()};
  }
  return std::hash<std::string_view>()(bytes);
}

uint32_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : VersionCounter(tensor).current();
}

}  // namespace

std::tuple<uint32_t, uint64_t, uint64_t> stamp_of(const at::Tensor& tensor) {
  if (!has_plain_storage(tensor)) return {version_of(tensor), 0, 0};
  const auto* memory = static_cast<const char*>(tensor.storage().data());
  const auto [first, end] = byte_range_of(tensor);
  const uint64_t layout = c10::get_hash(tensor.scalar_type(), tensor.sizes(), tensor.strides());
  const bool is_readable = tensor.is_cpu() && memory != nullptr && end <= tensor.storage().nbytes();
  return {version_of(tensor), layout,
          is_readable ? hash_of_sample({memory + first, end - first}) : 0};
}

}  // namespace gradwire::python
