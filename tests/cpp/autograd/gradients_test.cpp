#include "autograd/gradients.h"

#include <c10/core/GradMode.h>

#include "support/accelerator.h"

namespace gradwire::test {
namespace {

class GradientsOnStreams : public AcceleratorTest {
 protected:
  /// Finished, in memory that belongs to `stream`.
  at::Tensor made_on(c10::Stream stream, const at::Tensor& expected) const {
    const c10::StreamGuard guard(stream);
    return expected.to(first);
  }

  const at::Tensor leaf = values.to(first).requires_grad_();
  const c10::Stream maker = new_stream();
  const c10::Stream user = new_stream();
  Gradients gradients;
};

TEST_F(GradientsOnStreams, AReaderComesAfterWhoeverAdded) {
  gradients.add(leaf, late(values));
  const c10::StreamGuard guard(user);
  EXPECT_TRUE(gradients.of(leaf).cpu().equal(values));
}

TEST_F(GradientsOnStreams, AReaderComesAfterWhoeverReplaced) {
  {
    const c10::StreamGuard guard(maker);
    gradients.replace(leaf, late(values));
  }
  EXPECT_TRUE(gradients.of(leaf).cpu().equal(values));
}

TEST_F(GradientsOnStreams, AnAdditionComesAfterEarlierChanges) {
  gradients.replace(leaf, values.to(first).zero_());
  const c10::StreamGuard guard(user);
  gradients.add(leaf, values.to(first));
  EXPECT_TRUE(gradients.of(leaf).cpu().equal(values));
}

TEST_F(GradientsOnStreams, ATotalIsKeptForItsReader) {
  gradients.replace(leaf, made_on(maker, values));
  const c10::StreamGuard guard(user);
  hold();
  const at::Tensor doubled = gradients.of(leaf) * 2;
  gradients.replace(leaf, {});
  made_on(maker, -values);
  fake_release();
  EXPECT_TRUE(doubled.cpu().equal(values * 2));
}

TEST_F(GradientsOnStreams, WhatIsAddedIsKeptUntilItHasBeen) {
  gradients.replace(leaf, values.to(first));
  const c10::StreamGuard guard(user);
  hold();
  gradients.add(leaf, made_on(maker, values));
  made_on(maker, -values);
  fake_release();
  EXPECT_TRUE(gradients.of(leaf).cpu().equal(values * 2));
}

TEST_F(GradientsOnStreams, ATotalIsKeptUntilAnAdditionHasEnded) {
  const c10::AutoGradMode adds_in_place(false);
  const at::Tensor more = values.to(first);
  gradients.replace(leaf, made_on(maker, values));
  const c10::StreamGuard guard(user);
  hold();
  gradients.add(leaf, more);
  gradients.replace(leaf, {});
  const at::Tensor unrelated = made_on(maker, -values);
  fake_release();
  EXPECT_TRUE(unrelated.cpu().equal(-values));
}

}  // namespace
}  // namespace gradwire::test
