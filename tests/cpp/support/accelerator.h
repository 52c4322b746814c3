#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <c10/core/StreamGuard.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include "base/text.h"
#include "fake_accelerator/fake_accelerator.h"
#include "torch_internals/accelerators.h"

namespace gradwire::test {

/// For tests on the accelerator that GRADWIRE_TEST_DEVICE names, or else on the simulated one.
class AcceleratorTest : public testing::Test {
 protected:
  bool is_simulated() const { return first.is_privateuseone(); }

  /// Has `expected` only once this thread's stream has caught up.
  at::Tensor late(const at::Tensor& expected) const {
    const at::Tensor tensor = (expected - 1).to(first);
    if (!is_simulated()) keep_busy(10);
    return tensor.add_(1);
  }

  /// Stops this thread's stream until `fake_release`; on a real device, for a while.
  void hold() const { is_simulated() ? fake_hold(0) : keep_busy(200); }

  c10::Stream new_stream() const {
    return c10::impl::getDeviceGuardImpl(first.type())->getNewStream(first);
  }

  const c10::Device first{start(), 0};
  /// The same as `first` on a machine with one device.
  const c10::Device second{first.type(),
                           static_cast<c10::DeviceIndex>(device_count(first.type()) > 1)};
  const at::Tensor values = at::arange(1, 9, at::kFloat);

 private:
  static c10::DeviceType start() {
    const std::string name = environment("GRADWIRE_TEST_DEVICE").value_or("fake");
    if (name == "fake") {
      fake_register();
    } else if (dlopen(concat("libtorch_", name, ".so").c_str(), RTLD_NOW | RTLD_GLOBAL) ==
               nullptr) {
      throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe): glibc's is safe
    }
    return c10::Device(name).type();
  }

  void keep_busy(int products) const {
    const at::Tensor matrix = at::ones({4096, 4096}, at::device(first));
    for (int i = 0; i < products; ++i) matrix.mm(matrix);
  }
};

}  // namespace gradwire::test
