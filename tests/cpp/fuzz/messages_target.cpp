// Every kind of message, with its attachments, fed to a real worker that is busy with calls,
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
constexpr PeerId kVictim = 0;
constexpr size_t kMostSteps = 128;
constexpr Duration kPatience = 500ms;

enum class Deed : uint8_t {
  // Of the peer.
  kSend,
  /// Like kSend, but the input counts as accepted even if this frame is not.
  kGuess,
  kGreet,
  kDie,
  // Of the worker.
  kCall,
  kCreate,
  kFetch,
  kDrop,
  kTrain,
  kLeaveContext,
  kMeet,
  kAskStatus,
  kTrace,
  kShutDown,
};

struct Step {
  Deed deed;
  PeerId peer = kVictim;
  std::string head = {};
  std::vector<std::string> blobs = {};
  /// Since the step before. Most things take less than the longest.
  uint8_t pause = UINT8_MAX;

  void write(Writer& out) const {
    out.put(deed).put(static_cast<uint8_t>(peer)).put(pause).put(head);
    out.put(static_cast<uint8_t>(blobs.size()));
    for (const std::string& blob : blobs) out.put(blob);
  }

  static Step read(Reader& in) {
    Step step{in.get_enum(Deed::kShutDown), in.get<uint8_t>() % kWorkers};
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

void echo(Runtime& /*runtime*/, const SimFixture::Serving& invocation) {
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
      attempt(step.deed, step.peer);
    } catch (const std::exception&) {  // ignored: the peer's doing may well fail any of this
    }
  }

 private:
  void attempt(Deed deed, PeerId peer) {
    if (deed == Deed::kCall) {
      call(peer, arguments(at::ones({2})));
    } else if (deed == Deed::kCreate) {
      held_ = runtime_.references.create(peer, {.function = "f"}, arguments(at::ones({})), {});
    } else if (deed == Deed::kFetch && held_) {
      open_when_done(runtime_.references.fetch(held_, 100ms));
    } else if (deed == Deed::kDrop) {
      held_.reset();
    } else if (deed == Deed::kTrain) {
      train(peer);
    } else if (deed == Deed::kLeaveContext) {
      runtime_.contexts.leave(std::exchange(context_, 0));
    } else if (deed == Deed::kMeet) {
      runtime_.barriers.meet({{runtime_.peers.self().id, peer}}, kPatience);
    } else if (deed == Deed::kAskStatus) {
      runtime_.observer().status.gather(kPatience);
    } else if (deed == Deed::kTrace) {
      begin_or_end_trace();
    } else if (deed == Deed::kShutDown) {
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
      trace_ = collector.begin(kPatience);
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

/// Stands in for a peer, and hears nothing.
struct Deaf final : Network::Listener {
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
      fixture_.nodes[id].start(id, greeting.take(), deaf_);
      links_[id] = fixture_.nodes[id].connect(kVictim, fixture_.members[kVictim].address);
    }
    fixture_.settle();
  }

  /// The steps are events, so that they go on while a backward pass waits.
  void play(const std::vector<Step>& steps) {
    Duration time = 0s;
    for (const Step& step : steps) {
      fixture_.world.after(time += step.pause * 100us, [this, &step] { take(step); });
    }
    fixture_.world.after(time + 50ms, [this] { victim_.stop(); });
    const TimePoint end = fixture_.world.now() + time + 1s;
    fixture_.world.run_for(time + 1s);
    require(fixture_.world.now() == end, "every wait ends when the worker stops");
    program_.reset();
    for (const auto& [what, count] : victim_.counts()) {
      if (count != 0) throw Finding{"a stopped worker holds no " + what};
    }
    require(victim_.weak_from_this().use_count() == 1, "nothing keeps a stopped worker in memory");
    if (refusal_) throw Error(*refusal_);
  }

 private:
  void take(const Step& step) {
    if (step.deed >= Deed::kCall) return program_->perform(step);
    if (!links_[step.peer] || victim_.peers.is_lost(step.peer)) return;
    simulation::Node& peer = fixture_.nodes[step.peer];
    if (step.deed == Deed::kDie) return peer.stop();
    if (step.deed == Deed::kGreet) {
      peer.start(step.peer, step.head, deaf_);
      peer.connect(kVictim, fixture_.members[kVictim].address);
      return;
    }
    try {
      fixture_.nodes[kVictim].listener().on_frame(step.peer, step.frame());
    } catch (const Error& error) {
      if (step.deed == Deed::kSend) refusal_ = error.what();
      std::exchange(links_[step.peer], nullptr)->close(error.what());
    }
  }

  Deaf deaf_;
  SimFixture fixture_;
  Runtime& victim_ = fixture_.start(kVictim);
  std::optional<Program> program_{victim_};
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
  Replay(dynamic).play(steps);
}

std::string script_of(bool dynamic, const std::vector<Step>& steps) {
  Writer script;
  script.put(dynamic);
  for (const Step& step : steps) step.write(script);
  return script.take();
}

struct Cue {
  PeerId worker;
  Deed deed;
  PeerId peer = kVictim;
};

/// What the victim does and receives while three real workers follow `cues`.
std::string record(bool dynamic, const std::vector<Cue>& cues) {
  std::vector<Step> steps;
  SimFixture fixture(kWorkers, dynamic, echo);
  fixture.nodes[kVictim].tap = [&](PeerId from, const Frame& frame) {
    Step& step = steps.emplace_back(Step{Deed::kSend, from, frame.head});
    for (const Blob& blob : frame.blobs) step.blobs.emplace_back(blob.view());
  };
  std::deque<Program> programs;
  for (PeerId id = 0; id < kWorkers; ++id) programs.emplace_back(fixture.start(id));
  for (const Cue& cue : cues) {
    const Step step{cue.deed, cue.peer};
    if (cue.worker == kVictim) steps.push_back(step);
    programs[cue.worker].perform(step);
    fixture.world.run_for(60ms);
  }
  fixture.settle();
  fixture.nodes[kVictim].tap = nullptr;
  return script_of(dynamic, steps);
}

/// Rounds that the victim leads: two that are given up, and one that a death ends.
std::string barrier_script() {
  std::vector<Step> steps;
  enum : uint8_t { kArrive, kAbandon, kGiveUp };
  const auto tell = [&](PeerId peer, uint8_t step, uint64_t ticket, const Failure& failure) {
    Writer out = message(MessageType::kBarrier);
    out.put(step).put(ticket).put(uint64_t{0}).put(std::vector<PeerId>{kVictim, 1, 2});
    if (step == kArrive) {
      out.put(peer == 1);  // whether it has more
    } else {
      failure.write(out);
    }
    steps.push_back({Deed::kSend, peer, out.take()});
  };
  tell(1, kArrive, 1, {});
  tell(1, kGiveUp, 1, {Failure::Kind::kTimeout, "waiting for "});
  tell(2, kArrive, 1, {});
  tell(2, kAbandon, 0, {Failure::Kind::kRemote, "it gave up", "w2"});
  tell(1, kArrive, 2, {});
  tell(1, kArrive, 3, {});
  tell(2, kArrive, 2, {});
  steps.push_back({Deed::kDie, 1});
  return script_of(false, steps);
}

std::vector<std::string> seeds() {
  using enum Deed;
  const std::vector<std::vector<Cue>> plays{
      {{1, kCall}, {0, kCall, 1}},
      {{1, kCreate}, {1, kFetch}, {1, kCall, 2}, {1, kDrop}},
      {{1, kCreate, 2}, {1, kCall}, {1, kCreate}},
      {{0, kCreate, 1}, {0, kFetch}, {0, kCall, 2}, {0, kDrop}},
      {{0, kTrain, 1}, {0, kTrain}, {0, kLeaveContext}},
      {{1, kTrain}, {1, kTrain}, {1, kLeaveContext}},
      {{0, kMeet, 1}, {1, kMeet}},
      {{1, kAskStatus}, {0, kAskStatus}},
      {{1, kTrace}, {1, kCall}, {1, kTrace}},
      {{0, kTrace}, {0, kTrain, 1}, {0, kTrain}, {0, kTrace}},
      {{1, kShutDown}, {0, kShutDown}, {2, kShutDown}},
  };
  std::vector<std::string> seeds;
  for (const auto& cues : plays) {
    for (const bool dynamic : {false, true}) seeds.push_back(record(dynamic, cues));
  }
  Writer mapped = message(MessageType::kRequest);
  Request{.function = "f", .devices = {0x0100, 0x0101}}.write(mapped.put(uint64_t{1}));
  seeds.push_back(script_of(false, {{kGuess, 1, mapped.take() + std::string(40, '\0')}}));
  Writer status = message(MessageType::kStatus);
  const StatusReport::Entry call{1, 1, {"w1", "w0", "f"}};
  StatusReport{{}, {call}, {call}}.write(status.put(uint64_t{1}));
  seeds.push_back(script_of(false, {{kAskStatus}, {kSend, 1, status.take()}}));
  Writer greeting;
  Member{1, 1, "w1", "1"}.write(greeting);
  seeds.push_back(script_of(true, {{kGreet, 1, greeting.take()}}));
  Writer failure = message(MessageType::kFailure);
  Failure{Failure::Kind::kRemote, "it failed", "w1", "pickled"}.write(failure.put(uint64_t{1}));
  seeds.push_back(script_of(false, {{kCall, 1}, {kSend, 1, failure.take()}}));
  seeds.push_back(barrier_script());
  // Whatever kinds these plays lack.
  for (uint8_t kind = 0; kind <= static_cast<uint8_t>(kLastMessageType); ++kind) {
    const Step guess{kGuess, 1, message(MessageType{kind}).take() + std::string(40, '\0')};
    seeds.push_back(script_of(kind % 2 == 0, {guess}));
  }
  return seeds;
}

const Target kMessages("messages", run, seeds);

}  // namespace
}  // namespace gradwire::fuzz
