#include <ATen/record_function.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <sstream>

#include "observe/observer.h"
#include "runtime/runtime.h"
#include "support/team.h"

namespace gradwire::test {
namespace {

bool contains(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

class Observing : public testing::Test {
 protected:
  Observing() {
    b.define("nothing", [] {});
    b.define("fail", [] { throw std::runtime_error("on purpose"); });
  }

  std::string written() const {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
  }
  bool is_recording(size_t rank) {
    return runtime_of(team[rank]).env().timeline.listener() != nullptr;
  }

  const Folder folder;
  const std::string path = folder.file("job.json");
  Event entered;
  Event released;
  Team team;
  Worker& a = team[0];
  Worker& b = team[1];
};

TEST_F(Observing, ATraceHasEveryWorkerAndLeavesNoneRecording) {
  b.define("not \xff\" UTF-8", [] {});
  {
    const Trace trace(a, path, kWaitLimit);
    EXPECT_TRUE(is_recording(1));
    a.call("b", "not \xff\" UTF-8");
  }
  EXPECT_FALSE(is_recording(0) || is_recording(1));
  EXPECT_TRUE(contains(written(), R"("name":"call not \\xff\" UTF-8","pid":1,)"));
  EXPECT_TRUE(contains(written(), R"({"ph":"X","name":"not \\xff\" UTF-8",)"));
  EXPECT_TRUE(throws<Error>("No such file", [&] { const Trace trace(a, path + "x/y"); }));
  EXPECT_FALSE(is_recording(0) || is_recording(1));
}

TEST_F(Observing, ATraceOutlivesItsWorkerWhoseLossEndsTheOthersRecording) {
  Trace trace(a, path, kWaitLimit);
  a.call("b", "nothing");
  team.destroy(0);
  EXPECT_TRUE(eventually([&] { return !is_recording(1); }));
  trace.finish();
  EXPECT_TRUE(contains(written(), R"("name":"call nothing")"));
  EXPECT_TRUE(contains(written(), "lost: this worker has shut down"));
}

TEST_F(Observing, AWorkerStopsRecordingWhenItsTraceBufferIsFull) {
  TraceCollector& collector = runtime_of(a).observer().collector;
  const uint64_t number = collector.begin(kWaitLimit);
  Trace trace(a, path, kWaitLimit);
  const std::string name(500, 'x');
  const size_t marks = TraceRecorder::kMostBytes / name.size();
  for (size_t i = 0; i < marks; ++i) {
    runtime_of(b).env().timeline.end({TracePoint::Kind::kCall, 0, i, name});
  }
  collector.end(number);
  const Recording recording = collector.take(number);
  size_t bytes = 0;
  size_t kept = 0;
  for (const std::string& batch : recording.tracks.at(1).batches) {
    bytes += batch.size();
    for (Reader in(batch); !in.at_end(); ++kept) ASSERT_EQ(TraceEvent::read(in).point.id, kept);
  }
  EXPECT_LE(bytes, TraceRecorder::kMostBytes);
  EXPECT_GT(bytes, TraceRecorder::kMostBytes - 1000);
  EXPECT_EQ(kept + recording.tracks.at(1).dropped, marks);

  trace.finish();
  EXPECT_TRUE(contains(written(), "full: " + std::to_string(marks - kept) + " events dropped"));
}

TEST_F(Observing, StatusShowsAStuckFunction) {
  b.define("stuck", [this] {
    entered.set();
    EXPECT_TRUE(happens(released));
  });
  const Future<void> stuck = a.call_async("b", "stuck");
  ASSERT_TRUE(happens(entered));
  const Status found = status(b, kWaitLimit);
  released.set();
  stuck.get();
  ASSERT_EQ(found.calls.size(), 1U);
  const CallStatus& call = found.calls[0];
  EXPECT_EQ(call.caller + call.callee + call.function, "abstuck");
  EXPECT_EQ(call.state, CallStatus::State::kRunning);
  std::ostringstream table;
  table << found;
  EXPECT_TRUE(contains(table.str(), "running  stuck\n")) << table.str();
}

TEST_F(Observing, OnlyFailuresThatNobodyReadGoToStandardError) {
  testing::internal::CaptureStderr();
  EXPECT_THROW(a.call("b", "fail"), RemoteError);
  EXPECT_THROW(a.call_async("b", "fail").then([](const auto& done) { done.get(); }).get(),
               RemoteError);
  a.call_async("b", "fail");
  a.call_async("b", "fail").then([](const auto& done) { done.get(); });
  team.shutdown();
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_EQ(std::ranges::count(log, '\n'), 2) << log;
  EXPECT_TRUE(contains(log, "Nobody waited for the call of 'fail' on worker 'b'"));
  EXPECT_TRUE(contains(log, "Nobody waited for a future's callback, which failed: On worker 'b'"));
}

TEST_F(Observing, CallsReachTorchsProfilerOnBothEnds) {
  static std::mutex mutex;
  static std::vector<std::string> names;
  names.clear();
  const auto note = [](const at::RecordFunction& range) -> std::unique_ptr<at::ObserverContext> {
    const std::lock_guard lock(mutex);
    names.emplace_back(range.name());
    return nullptr;
  };
  const at::CallbackHandle handle =
      at::addGlobalCallback(at::RecordFunctionCallback(note).scopes({at::RecordScope::USER_SCOPE}));
  a.call("b", "nothing");
  at::removeCallback(handle);
  std::ranges::sort(names);
  EXPECT_EQ(names, (std::vector<std::string>{"rpc_async#nothing(a -> b)", "serve#nothing(a -> b)",
                                             "wait#nothing(a -> b)"}));
}

}  // namespace
}  // namespace gradwire::test
