#include <ATen/ops/zeros.h>

#include <atomic>

#include "support/team.h"

namespace gradwire::test {
namespace {

using namespace std::chrono_literals;

class Calling : public testing::Test {
 protected:
  Calling() {
    for (Worker* worker : {&a, &b}) worker->define("add", [](int x, int y) { return x + y; });
    b.define("hold", [this] { return happens(release); });
  }

  Event release;
  Team team{{"a", "b"}, {.num_worker_threads = 2}};
  Worker& a = team[0];
  Worker& b = team[1];
};

TEST_F(Calling, ReachesAWorkerByNameOrRankAndOneself) {
  EXPECT_EQ(a.call<int>("b", "add", 1, 2), 3);
  EXPECT_EQ(b.call<int>(0, "add", 3, 4), 7);
  EXPECT_EQ(a.call<int>("a", "add", 5, 6), 11);
  EXPECT_EQ(b.rank(), 1);
  EXPECT_EQ(b.workers(), (std::vector<std::string>{"a", "b"}));
}

TEST_F(Calling, AFutureIsReadyOnlyOnceTheFunctionHasReturned) {
  const Future<bool> future = a.call_async<bool>("b", "hold");
  EXPECT_FALSE(future.ready());
  release.set();
  EXPECT_TRUE(future.get());
  EXPECT_TRUE(future.ready());
  EXPECT_TRUE(future.get());
}

TEST_F(Calling, ThenChainsCallbacksThatMayCallAndThrow) {
  const auto sum = a.call_async<int>("b", "add", 1, 2).then([&](const Future<int>& first) {
    return a.call<int>("b", "add", first.get(), 10);
  });
  const auto failed =
      sum.then([](const Future<int>& done) { throw std::range_error(std::to_string(done.get())); });
  EXPECT_EQ(sum.get(), 13);
  EXPECT_TRUE(throws<std::range_error>("13", [&] { failed.get(); }));
}

TEST_F(Calling, ATimeoutEndsTheCallAndLeavesTheWorkerUsable) {
  EXPECT_TRUE(throws<CallTimeout>("'b' has not finished the call of 'hold'", [&] {
    a.call({"b", 20ms}, "hold");
  }));
  release.set();
  EXPECT_EQ(a.call<int>("b", "add", 1, 1), 2);
}

TEST_F(Calling, AWrongWorkerOrTimeoutThrowsAtOnce) {
  EXPECT_TRUE(throws<Error>("'c'; the job has a, b", [&] { a.call_async("c", "hold"); }));
  EXPECT_TRUE(throws<Error>("nobody has rank 2", [&] { a.call_async(2, "hold"); }));
  EXPECT_TRUE(throws<Error>("negative", [&] { a.call_async({"b", -1s}, "hold"); }));
}

TEST_F(Calling, AWrongFunctionOrTypeIsNamedAtTheCaller) {
  EXPECT_TRUE(throws<RemoteError>("no function 'sum'; this worker defines add, hold",
                                  [&] { a.call("b", "sum"); }));
  EXPECT_TRUE(throws<RemoteError>("expected 2 arguments, got 1", [&] { a.call("b", "add", 1); }));
  EXPECT_TRUE(throws<RemoteError>("'add': argument 2: expected an integer, got a string",
                                  [&] { a.call("b", "add", 1, "two"); }));
  EXPECT_TRUE(throws<Error>("'add' on worker 'b': expected a tensor, got an integer",
                            [&] { a.call<at::Tensor>("b", "add", 1, 2); }));
  EXPECT_TRUE(throws<Error>("'add' is defined already", [&] { a.define("add", [] {}); }));
}

TEST_F(Calling, WhatAFunctionThrowsReachesTheCallerThroughNestedCalls) {
  a.define("fail", [] { throw std::logic_error("the cause"); });
  b.define("relay", [&] { b.call("a", "fail"); });
  b.define("throw_a_number", [] { throw 1; });
  EXPECT_TRUE(throws<RemoteError>(
      "On worker 'b', in the call of 'relay': On worker 'a', in the call of 'fail': the cause",
      [&] { a.call("b", "relay"); }));
  EXPECT_TRUE(throws<RemoteError>("not a std::exception", [&] { a.call("b", "throw_a_number"); }));
}

TEST_F(Calling, NestingDeeperThanThePoolDoesNotStarveIt) {
  for (Worker* worker : {&a, &b}) {
    worker->define("bounce", [worker](int left) {
      return left == 0 ? 0 : 1 + worker->call<int>(1 - worker->rank(), "bounce", left - 1);
    });
  }
  EXPECT_EQ(a.call<int>("b", "bounce", 100), 100);
}

TEST_F(Calling, CallsFromManyThreadsEachGetTheirOwnResult) {
  std::atomic<int> right = 0;
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      std::vector<Future<int>> sums;
      sums.reserve(500);
      for (int i = 0; i < 500; ++i) sums.push_back(a.call_async<int>(1, "add", 1000 * thread, i));
      for (int i = 0; i < 500; ++i) right += sums[i].get() == 1000 * thread + i ? 1 : 0;
    });
  }
  threads.clear();
  EXPECT_EQ(right, 2000);
}

TEST_F(Calling, RequestsThatASlowWorkerCannotTakeWaitWithTheirArgumentsAsSent) {
  b.define("last", [](const at::Tensor& tensor) { return tensor[-1].item<int>(); });
  const auto first = a.call_async("b", "hold");
  const auto second = a.call_async("b", "hold");
  const at::Tensor tensor = at::zeros({15'000}, at::kInt);
  std::vector<Future<int>> results;
  results.reserve(400);
  for (int i = 0; i < 400; ++i) results.push_back(a.call_async<int>("b", "last", tensor.fill_(i)));
  EXPECT_GT(team.count(0, "held_back"), 0);
  release.set();
  for (int i = 0; i < 400; ++i) EXPECT_EQ(results[i].get(), i);
}

}  // namespace
}  // namespace gradwire::test
