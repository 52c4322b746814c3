#include <ATen/ops/arange.h>
#include <ATen/ops/quantize_per_channel.h>

#include <algorithm>

#include "runtime/boxed_object.h"
#include "support/checks.h"
#include "wire/dense.h"

namespace gradwire::test {
namespace {

using namespace std::string_literals;

IncomingBlobs blobs_of(const std::vector<std::string_view>& views) {
  std::vector<Blob> blobs;
  for (const std::string_view view : views) {
    std::ranges::copy(view, blobs.emplace_back(Blob::allocate(view.size())).data());
  }
  return IncomingBlobs(std::move(blobs));
}

at::Tensor read_floats(c10::IntArrayRef sizes, c10::IntArrayRef strides, size_t bytes) {
  Writer out;
  write_shape(sizes, out.put(at::kFloat));
  write_shape(strides, out);
  Reader in(out.view());
  IncomingBlobs blobs = blobs_of({std::string(bytes, '\0')});
  return read_dense(in, blobs);
}

TEST(TensorDecoding, RefusesEveryTruncationAndAMissingBlob) {
  const at::Tensor tensor = at::arange(6).view({2, 3});
  Writer out;
  OutgoingBlobs outgoing;
  write_tensor(tensor, out, outgoing);
  const auto read = [&](size_t size, IncomingBlobs blobs) {
    Reader in(out.view().substr(0, size));
    return read_tensor(in, blobs);
  };
  EXPECT_TRUE(read(out.view().size(), blobs_of(outgoing.views)).equal(tensor));
  EXPECT_THROW(read(out.view().size(), blobs_of({})), ProtocolError);
  for (size_t size = 0; size < out.view().size(); ++size) {
    EXPECT_THROW(read(size, blobs_of(outgoing.views)), ProtocolError) << size;
  }
}

TEST(TensorDecoding, RefusesAShapeThatReachesOutsideItsBytes) {
  EXPECT_EQ(read_floats({2, 3}, {3, 1}, 24).numel(), 6);
  EXPECT_THROW(read_floats({2, 3}, {3, 1}, 20), ProtocolError);
  EXPECT_THROW(read_floats({2, 3}, {4, 1}, 24), ProtocolError);
  EXPECT_THROW(read_floats({2, 3}, {1}, 24), ProtocolError);
  EXPECT_THROW(read_floats({2}, {-1}, 0), ProtocolError);
  EXPECT_THROW(read_floats({2}, {int64_t{1} << 62}, 4), ProtocolError);
}

TEST(TensorDecoding, RefusesScalesThatWouldExpandToTerabytes) {
  const at::Tensor quantized = at::quantize_per_channel(
      at::arange(2, at::kFloat), at::arange(1, 3, at::kDouble), at::arange(2), 0, at::kQUInt8);
  Writer out;
  OutgoingBlobs outgoing;
  write_tensor(quantized, out, outgoing);
  const auto scales = [](int64_t size, int64_t stride) {
    Writer description;
    write_shape({size}, description.put(at::kDouble));
    write_shape({stride}, description);
    return description.take();
  };
  std::string bytes = out.take();
  bytes.replace(bytes.find(scales(2, 1)), scales(2, 1).size(), scales(int64_t{1} << 40, 0));
  outgoing.views.at(1).remove_suffix(sizeof(double));
  Reader in(bytes);
  IncomingBlobs blobs = blobs_of(outgoing.views);
  EXPECT_TRUE(throws<ProtocolError>("scales", [&] { read_tensor(in, blobs); }));
}

TEST(TensorEncoding, RefusesAViewWithGapsWhoseStorageHasShrunk) {
  const at::Tensor view = at::arange(6).view({2, 3}).narrow(1, 0, 2);
  view.storage().set_nbytes(sizeof(int64_t));
  Writer out;
  OutgoingBlobs outgoing;
  EXPECT_TRUE(throws<Error>("freed or shrunk", [&] { write_tensor(view, out, outgoing); }));
}

TEST(ValueDecoding, RefusesBadMessagePack) {
  const auto decode = [](const std::string& bytes) { return from_payload({.bytes = bytes}); };
  EXPECT_EQ(from_value<std::vector<int>>(decode("\x92\x01\x02")), (std::vector{1, 2}));
  for (const std::string& bad : {
           ""s,
           "\x92\x01"s,                       // an item short
           "\x01\x01"s,                       // an item over
           "\xc1"s,                           // no such type
           "\xdd\xff\xff\xff\xff"s,           // four billion items
           "\xdb\xff\xff\xff\xff"s,           // four billion letters
           "\xd6\x00\x00\x00\x00\x00"s,       // a tensor that is not there
           "\xd6\x01\x00\x00\x00\x00"s,       // a reference that is not there
           "\xd4\x7f\x00"s,                   // no such extension
           std::string(65, '\x91') + "\x01",  // too deep
       }) {
    EXPECT_THROW(decode(bad), ProtocolError) << testing::PrintToString(bad);
  }
}

}  // namespace
}  // namespace gradwire::test
