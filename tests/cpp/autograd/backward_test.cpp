#include <torch/csrc/autograd/engine.h>

#include <atomic>

#include "support/team.h"

namespace gradwire::test {
namespace {

using torch::autograd::Engine;

// Python's torch installs such a stub. After a fork its first call rebuilds the engine, which
// crashes if another thread is making its own first call.
TEST(Backward, FetchesTheEngineWhileJoiningSoThatNoTwoPassesAreFirst) {
  static std::atomic<int> fetches;
  fetches = 0;
  torch::autograd::set_default_engine_stub([]() -> Engine& {
    ++fetches;
    return Engine::get_base_engine();
  });
  const Team team({"a"});
  torch::autograd::set_default_engine_stub(Engine::get_base_engine);
  EXPECT_GT(fetches, 0);
}

}  // namespace
}  // namespace gradwire::test
