#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <c10/core/StreamGuard.h>
#include <gtest/gtest.h>

#include "fake_accelerator/fake_accelerator.h"

namespace gradwire::test {

/// For tests on the test device.
class FakeAcceleratorTest : public testing::Test {
 protected:
  FakeAcceleratorTest() { fake_register(); }

  /// Has `expected` only once this thread's stream has caught up.
  at::Tensor late(const at::Tensor& expected) const { return (expected - 1).to(first).add_(1); }

  c10::Stream new_stream() const {
    return c10::impl::getDeviceGuardImpl(first.type())->getNewStream(first);
  }

  const c10::Device first{c10::kPrivateUse1, 0};
  const c10::Device second{c10::kPrivateUse1, 1};
  const at::Tensor values = at::arange(1, 9, at::kFloat);
};

}  // namespace gradwire::test
