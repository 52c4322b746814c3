#include <ATen/ops/arange.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include "torch_internals/dense_tensors.h"
#include "torch_internals/tensor_layouts.h"

namespace gradwire {
namespace {

TEST(TorchTensors, ATensorOverAStorageIsAnOrdinaryOne) {
  const at::Tensor source = at::arange(6, at::kFloat);
  const at::Tensor tensor = tensor_over(source.storage(), at::kFloat, {3, 2}, {1, 3});
  EXPECT_TRUE(tensor.equal(source.view({2, 3}).t()));
  EXPECT_FALSE(tensor.is_inference());
  tensor.requires_grad_().sum().backward();
  EXPECT_TRUE(tensor.grad().equal(at::ones({3, 2})));
}

TEST(TorchTensors, BelowAutogradNothingIsRecordedAndNoTensorIsForInference) {
  const at::Tensor leaf = at::ones({2}).requires_grad_();
  const c10::InferenceMode inference;
  const BelowAutogradGuard guard;
  const at::Tensor copy = leaf.clone();
  EXPECT_FALSE(copy.requires_grad());
  EXPECT_FALSE(copy.is_inference());
}

TEST(TorchTensors, ASparseTensorTakesItsPartsInPlaceAndUnchecked) {
  const CoordinateParts given{at::full({1, 2}, 9, at::kLong), at::ones({2})};
  const CoordinateParts parts = coordinate_parts(from_coordinate_parts(given, {3}, false));
  EXPECT_EQ(parts.indices.data_ptr(), given.indices.data_ptr());
  EXPECT_EQ(parts.values.data_ptr(), given.values.data_ptr());
}

TEST(TorchTensors, ACompressedTensorTakesItsPartsInPlace) {
  for (const at::Tensor& tensor : {at::eye(3).to_sparse_csr(), at::eye(3).to_sparse_csc()}) {
    const at::Tensor again =
        from_compressed_parts(compressed_parts(tensor), tensor.sizes(), tensor.layout());
    EXPECT_EQ(again.values().data_ptr(), tensor.values().data_ptr());
    EXPECT_TRUE(again.to_dense().equal(at::eye(3)));
  }
}

}  // namespace
}  // namespace gradwire
