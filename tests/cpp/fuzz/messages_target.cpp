// Every kind of message, with its extensions, fed to a real worker that is busy with calls,
// references and backward passes. An input is a script: what arrives, and what the worker does.
#include <ATen/ops/ones.h>

#include <algorithm>
#include <array>
#include <deque>
#include <optional>

#include "autograd/backward.h"
#include "fuzz/target.h"
#include "observe/observer.h"
#include "observe/trace/trace_slices.h"
#include "runtime/boxed_object.h"
#include "simulation/sim_fixture.h"

namespace gradwire::fuzz {
namespace {

using namespace std::chrono_literals;
using simulation::SimFixture;

constexpr PeerId kWorkers = 3;
constexpr PeerId kTarget = 0;
constexpr size_t kMostSteps = 128;
constexpr Duration kWaitLimit = 500ms;

enum class Action : uint8_t {
  // Of the peer.
  kSend,
  /// Like kSend, but the input counts as accepted even if this frame is not.
  kSendUnchecked,
  kDial,
  kDie,
  // Of the worker.
  kCall,
  kCreate,
  kFetch,
  kDrop,
  kTrain,
  kLeaveContext,
  kBarrier,
  kAskStatus,
  kTrace,
  kShutDown,
};

struct Step {
  Action action;
  PeerId peer = kTarget;
  std::string head = {};
  std::vector<std::string> blobs = {};
  /// Since the step before. Most things take less than the longest.
  uint8_t pause = UINT8_MAX;

  void write(Writer& out) const {
    out.put(action).put(static_cast<uint8_t>(peer)).put(pause).put(head);
    out.put(static_cast<uint8_t>(blobs.size()));
    for (const std::string& blob : blobs) out.put(blob);
  }

  static Step read(Reader& in) {
    Step step{in.get_enum(Action::kShutDown), in.get<uint8_t>() % kWorkers};
    step.pause = in.get<uint8_t>();
    step.head = in.get_text();
    step.blobs.resize(in.get<uint8_t>());
    for (std::string& blob : step.blobs) blob = in.get_text();
    return step;
  }

  Frame frame() const {
    Frame made{head, {}};
    for (const std::string& blob : blobs) {
      std::ranges::copy(blob, made.blobs.emplace_back(Blob::allocate(blob.size())).data());
    }
    return made;
  }
};

struct Echo final : OwnedObject {
  explicit Echo(Payload payload) : payload(std::move(payload)) {}
  Payload encode() const override { return payload; }

  const Payload payload;
};

void echo(Runtime& /*runtime*/, const SimFixture::InvocationPtr& invocation) {
  Payload arguments = invocation->take_arguments();
  from_payload(arguments);
  // References in a value could form a cycle, which nothing collects.
  if (invocation->keeps_result() && !arguments.references.empty()) arguments = to_payload({});
  invocation->finish(std::make_shared<Echo>(std::move(arguments)));
}

/// The program that runs on a worker. It takes errors as a user's would.
class Program {
 public:
  explicit Program(Runtime& runtime) : runtime_(runtime) {}

  void perform(const Step& step) {
    const CallScopeGuard scope({});
    try {
      attempt(step.action, step.peer);
    } catch (const std::exception&) {  // ignored: the peer's doing may well fail any of this
    }
  }

 private:
  void attempt(Action action, PeerId peer) {
    if (action == Action::kCall) {
      call(peer, arguments(at::ones({2})));
    } else if (action == Action::kCreate) {
      held_ = runtime_.references.create(peer, {.function = "f"}, arguments(at::ones({})), {});
    } else if (action == Action::kFetch && held_) {
      open_when_done(runtime_.references.fetch(held_, 100ms));
    } else if (action == Action::kDrop) {
      held_.reset();
    } else if (action == Action::kTrain) {
      train(peer);
    } else if (action == Action::kLeaveContext) {
      runtime_.contexts.leave(std::exchange(context_, 0));
    } else if (action == Action::kBarrier) {
      runtime_.barriers.wait({{runtime_.peers.self().id, peer}}, kWaitLimit);
    } else if (action == Action::kAskStatus) {
      runtime_.observer().status.gather(kWaitLimit);
    } else if (action == Action::kTrace) {
      begin_or_end_trace();
    } else if (action == Action::kShutDown) {
      runtime_.begin_shutdown();
    }
  }

  Payload arguments(const at::Tensor& tensor) const {
    Value::List list{Value{tensor}};
    if (held_) list.push_back(Value{held_});
    return to_payload({std::move(list)});
  }

  void call(PeerId peer, const Payload& arguments) {
    open_when_done(runtime_.client.start(peer, {.function = "f"}, arguments, 100ms));
  }

  void open_when_done(const std::shared_ptr<Call>& call) {
    call->when_done([this, call] {
      runtime_.server.post(call->scope, [this, call] {
        try {
          if (call->failure()) call->failure()->raise();
          const Payload reply = runtime_.codec.open(std::move(call->value()));
          from_payload(reply);
          if (call->scope.context != 0) result_ = reply.tensors.at(0);
        } catch (const std::exception&) {  // ignored: the user gets it from the future
        }
      });
    });
  }

  /// A forward call, or the backward pass of the last one.
  void train(PeerId peer) {
    if (context_ == 0) context_ = runtime_.contexts.enter();
    const CallScopeGuard scope({context_, true});
    if (!result_.defined()) return call(peer, arguments(at::ones({2}).requires_grad_()));
    runtime_.backward().run(context_, {std::exchange(result_, {})}, {at::ones({2})}, false, false);
  }

  void begin_or_end_trace() {
    TraceCollector& collector = runtime_.observer().collector;
    const uint64_t number = std::exchange(trace_, 0);
    if (number == 0) {
      trace_ = collector.begin(kWaitLimit);
      return;
    }
    collector.end(number);
    TraceJson json(touch);
    write_trace(collector.take(number), json);
  }

  Runtime& runtime_;
  uint64_t trace_ = 0;
  std::shared_ptr<Reference> held_;
  GlobalId context_ = 0;
  at::Tensor result_;
};

/// A fake peer's listener, which drops everything.
struct NullListener final : Network::Listener {
  bool on_accept(PeerId, std::string_view, std::shared_ptr<Link>) override { return true; }
  void on_frame(PeerId, Frame) override {}
  void on_closed(PeerId, const Link&, const std::string&) override {}
};

class Replay {
 public:
  explicit Replay(bool dynamic) : fixture_(kWorkers, dynamic, echo) {
    for (PeerId id = 1; id < kWorkers; ++id) {
      Writer greeting;
      fixture_.members[id].write(greeting);
      fixture_.nodes[id].start(id, greeting.take(), null_listener_);
      links_[id] = fixture_.nodes[id].connect(kTarget, fixture_.members[kTarget].address);
    }
    fixture_.settle();
  }

  /// The steps are events, so that they go on while a backward pass waits.
  void run(const std::vector<Step>& steps) {
    Duration time = 0s;
    for (const Step& step : steps) {
      fixture_.world.after(time += step.pause * 100us, [this, &step] { take(step); });
    }
    fixture_.world.after(time + 50ms, [this] { target_.stop(); });
    const TimePoint end = fixture_.world.now() + time + 1s;
    fixture_.world.run_for(time + 1s);
    require(fixture_.world.now() == end, "every wait ends when the worker stops");
    program_.reset();
    for (const auto& [what, count] : target_.counts()) {
      if (count != 0) throw Finding{"a stopped worker holds no " + what};
    }
    require(target_.weak_from_this().use_count() == 1, "nothing keeps a stopped worker in memory");
    if (refusal_) throw Error(*refusal_);
  }

 private:
  void take(const Step& step) {
    if (step.action >= Action::kCall) return program_->perform(step);
    if (!links_[step.peer] || target_.peers.is_lost(step.peer)) return;
    simulation::Node& peer = fixture_.nodes[step.peer];
    if (step.action == Action::kDie) return peer.stop();
    if (step.action == Action::kDial) {
      peer.start(step.peer, step.head, null_listener_);
      peer.connect(kTarget, fixture_.members[kTarget].address);
      return;
    }
    try {
      fixture_.nodes[kTarget].listener().on_frame(step.peer, step.frame());
    } catch (const Error& error) {
      if (step.action == Action::kSend) refusal_ = error.what();
      std::exchange(links_[step.peer], nullptr)->close(error.what());
    }
  }

  NullListener null_listener_;
  SimFixture fixture_;
  Runtime& target_ = fixture_.start(kTarget);
  std::optional<Program> program_{target_};
  std::array<std::shared_ptr<Link>, kWorkers> links_;
  std::optional<std::string> refusal_;
};

void run(std::string_view input) {
  Reader in(input);
  const bool dynamic = in.get<bool>();
  std::vector<Step> steps;
  try {
    while (!in.at_end() && steps.size() < kMostSteps) steps.push_back(Step::read(in));
  } catch (const ProtocolError&) {  // ignored: a broken end must not waste what comes before it
  }
  Replay(dynamic).run(steps);
}

std::string script_of(bool dynamic, const std::vector<Step>& steps) {
  Writer script;
  script.put(dynamic);
  for (const Step& step : steps) step.write(script);
  return script.take();
}

struct Command {
  PeerId worker;
  Action action;
  PeerId peer = kTarget;
};

/// What the target does and receives while three real workers follow `commands`.
std::string record(bool dynamic, const std::vector<Command>& commands) {
  std::vector<Step> steps;
  SimFixture fixture(kWorkers, dynamic, echo);
  fixture.nodes[kTarget].tap = [&](PeerId from, const Frame& frame) {
    Step& step = steps.emplace_back(Step{Action::kSend, from, frame.head});
    for (const Blob& blob : frame.blobs) step.blobs.emplace_back(blob.view());
  };
  std::deque<Program> programs;
  for (PeerId id = 0; id < kWorkers; ++id) programs.emplace_back(fixture.start(id));
  for (const Command& command : commands) {
    const Step step{command.action, command.peer};
    if (command.worker == kTarget) steps.push_back(step);
    programs[command.worker].perform(step);
    fixture.world.run_for(60ms);
  }
  fixture.settle();
  fixture.nodes[kTarget].tap = nullptr;
  return script_of(dynamic, steps);
}

/// Rounds that the target leads: two that are given up, and one that a death ends.
std::string barrier_script() {
  std::vector<Step> steps;
  enum : uint8_t { kArrive, kAbandon, kGiveUp };
  const auto add_message = [&](PeerId peer, uint8_t step, uint64_t ticket, const Failure& failure) {
    Writer out = message(MessageType::kBarrier);
    out.put(step).put(ticket).put(uint64_t{0}).put(std::vector<PeerId>{kTarget, 1, 2});
    if (step == kArrive) {
      out.put(peer == 1);  // whether it has more
    } else {
      failure.write(out);
    }
    steps.push_back({Action::kSend, peer, out.take()});
  };
  add_message(1, kArrive, 1, {});
  add_message(1, kGiveUp, 1, {Failure::Kind::kTimeout, "waiting for "});
  add_message(2, kArrive, 1, {});
  add_message(2, kAbandon, 0, {Failure::Kind::kRemote, "it gave up", "w2"});
  add_message(1, kArrive, 2, {});
  add_message(1, kArrive, 3, {});
  add_message(2, kArrive, 2, {});
  steps.push_back({Action::kDie, 1});
  return script_of(false, steps);
}

std::vector<std::string> seeds() {
  using enum Action;
  const std::vector<std::vector<Command>> scenarios{
      {{1, kCall}, {0, kCall, 1}},
      {{1, kCreate}, {1, kFetch}, {1, kCall, 2}, {1, kDrop}},
      {{1, kCreate, 2}, {1, kCall}, {1, kCreate}},
      {{0, kCreate, 1}, {0, kFetch}, {0, kCall, 2}, {0, kDrop}},
      {{0, kTrain, 1}, {0, kTrain}, {0, kLeaveContext}},
      {{1, kTrain}, {1, kTrain}, {1, kLeaveContext}},
      {{0, kBarrier, 1}, {1, kBarrier}},
      {{1, kAskStatus}, {0, kAskStatus}},
      {{1, kTrace}, {1, kCall}, {1, kTrace}},
      {{0, kTrace}, {0, kTrain, 1}, {0, kTrain}, {0, kTrace}},
      {{1, kShutDown}, {0, kShutDown}, {2, kShutDown}},
  };
  std::vector<std::string> seeds;
  for (const auto& commands : scenarios) {
    for (const bool dynamic : {false, true}) seeds.push_back(record(dynamic, commands));
  }
  Writer mapped = message(MessageType::kRequest);
  Request{.function = "f", .devices = {0x0100, 0x0101}}.write(mapped.put(uint64_t{1}));
  seeds.push_back(script_of(false, {{kSendUnchecked, 1, mapped.take() + std::string(40, '\0')}}));
  Writer status = message(MessageType::kStatus);
  const StatusReport::Entry call{1, 1, {"w1", "w0", "f"}};
  StatusReport{{}, {call}, {call}}.write(status.put(uint64_t{1}));
  seeds.push_back(script_of(false, {{kAskStatus}, {kSend, 1, status.take()}}));
  Writer greeting;
  Member{1, 1, "w1", "1"}.write(greeting);
  seeds.push_back(script_of(true, {{kDial, 1, greeting.take()}}));
  Writer failure = message(MessageType::kFailure);
  Failure{Failure::Kind::kRemote, "it failed", "w1", "pickled"}.write(failure.put(uint64_t{1}));
  seeds.push_back(script_of(false, {{kCall, 1}, {kSend, 1, failure.take()}}));
  seeds.push_back(barrier_script());
  // Whatever kinds these scenarios lack.
  for (uint8_t kind = 0; kind <= static_cast<uint8_t>(kLastMessageType); ++kind) {
    const Step unchecked{kSendUnchecked, 1,
                         message(MessageType{kind}).take() + std::string(40, '\0')};
    seeds.push_back(script_of(kind % 2 == 0, {unchecked}));
  }
  return seeds;
}

const Target kMessages("messages", run, seeds);

}  // namespace
}  // namespace gradwire::fuzz
