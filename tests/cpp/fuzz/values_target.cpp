// What a payload holds: the descriptions of tensors, and MessagePack values.
#include <ATen/Context.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/quantize_per_channel.h>
#include <ATen/ops/quantize_per_tensor.h>

#include <algorithm>
#include <iterator>
#include <typeinfo>

#include "fuzz/target.h"
#include "runtime/boxed_object.h"
#include "wire/tensors.h"

namespace gradwire::fuzz {
namespace {

enum class Subject : uint8_t { kTensor, kValue };

constexpr size_t kMostBlobs = 8;

/// Only the sizes of the blobs, since no decoder looks at their bytes.
std::string encode(const at::Tensor& tensor) {
  Writer description;
  OutgoingBlobs blobs;
  write_tensor(tensor, description, blobs);
  Writer out;
  out.put(Subject::kTensor).put(static_cast<uint8_t>(blobs.views.size()));
  for (const std::string_view blob : blobs.views) {
    touch(blob);
    out.put(static_cast<uint8_t>(blob.size()));
  }
  return out.take().append(description.view());
}

void check_within_storage(const at::Tensor& tensor) {
  if (tensor.is_meta() || tensor.is_quantized() || tensor.numel() == 0) return;
  __int128 last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    require(tensor.stride(dim) >= 0, "strides are not negative");
    last += __int128{tensor.size(dim) - 1} * tensor.stride(dim);
  }
  require((last + 1) * tensor.element_size() <= tensor.storage().nbytes(),
          "a tensor lies within its storage");
  touch({static_cast<const char*>(tensor.storage().data()), tensor.storage().nbytes()});
}

void read_a_tensor(Reader in) {
  std::vector<Blob> blobs(in.get<uint8_t>() % kMostBlobs);
  for (Blob& blob : blobs) {
    blob = Blob::allocate(in.get<uint8_t>());
    std::fill_n(blob.data(), blob.size(), 0);
  }
  IncomingBlobs incoming(std::move(blobs));
  const at::Tensor tensor = read_tensor(in, incoming);
  if (!tensor.defined()) return;
  if (tensor.is_sparse()) {
    check_within_storage(tensor._indices());
    check_within_storage(tensor._values());
  } else if (tensor.layout() == at::kStrided && !tensor.is_nested()) {
    check_within_storage(tensor);
  }
}

void read_a_value(std::string_view bytes) {
  static const at::Tensor tensor = at::arange(2);
  const Payload first =
      to_payload(from_payload({.bytes = std::string(bytes), .tensors = {tensor}}));
  require(to_payload(from_payload(first)).bytes == first.bytes, "decoding undoes encoding");
}

void run(std::string_view input) {
  Reader in(input);
  if (in.get_enum(Subject::kValue) == Subject::kValue) return read_a_value(in.rest());
  try {
    read_a_tensor(in);
  } catch (const std::exception& refusal) {  // torch's and oneDNN's fail the call just as ours do
    throw Error(typeid(refusal).name());     // `what` would look up a backtrace
  }
}

std::vector<std::string> seeds() {
  const at::Tensor numbers = at::arange(8, at::kFloat).view({2, 4});
  const at::Tensor pair = at::arange(2);
  std::vector<at::Tensor> tensors{
      {},
      numbers,
      numbers.t(),
      numbers.sum().expand({3, 3}),
      numbers.narrow(1, 0, 0),
      numbers.to(at::kComplexDouble),
      numbers.to(at::kMeta),
      numbers.to_sparse(),
      numbers.to_sparse(1),
      numbers.to_sparse().to(at::kMeta),
      numbers.to_sparse_csr(),
      numbers.to_sparse_csc(),
      numbers.to_sparse_bsr({1, 2}),
      at::quantize_per_tensor(numbers, 0.5, 1, at::kQInt8),
      at::quantize_per_tensor(numbers, 0.5, 1, at::kQUInt4x2),
      at::quantize_per_channel(numbers, pair.add(1).to(at::kDouble), pair, 0, at::kQUInt8),
      at::_nested_tensor_from_tensor_list({numbers, numbers.narrow(0, 0, 1)}),
  };
  if (at::hasMKLDNN()) tensors.push_back(numbers.to_mkldnn());
  std::vector<std::string> seeds;
  std::ranges::transform(tensors, std::back_inserter(seeds), encode);

  const Value::List scalars{{}, {true}, {int64_t{-1}}, {int64_t{1} << 40}, {0.5}, {pair}};
  const Value text{std::string("text")};
  const Value map{Value::Map{{text, {scalars}}}};
  for (const Value& value : {text, Value{scalars}, map, Value{Value::List{map, map}}}) {
    seeds.push_back(Writer().put(Subject::kValue).take() + to_payload(value).bytes);
  }
  return seeds;
}

const Target kValues("values", run, seeds);

}  // namespace
}  // namespace gradwire::fuzz
