#include "gradwire/worker.h"

#include "api/futures.h"
#include "rpc/profiler_range.h"
#include "runtime/boxed_object.h"
#include "runtime/builtins.h"

namespace gradwire {
namespace {

PeerId resolve(Runtime& runtime, const Target& target) {
  runtime.env().refuse_if_inherited();
  check_timeout(target.timeout);
  return std::visit([&](const auto& worker) { return runtime.peers.find(worker).id; },
                    target.worker);
}

}  // namespace

struct Worker::State {
  const std::string name;
  const Options options;
  const std::shared_ptr<Functions> functions = make_builtins("c++");
  std::shared_ptr<Runtime> runtime = nullptr;  // set before anything is served
};

Runtime& runtime_of(const Worker& worker) {
  if (worker.state_->runtime) return *worker.state_->runtime;
  throw Error("worker '" + worker.name() + "' has not joined yet; call join() first");
}

Worker::Worker(std::string name, Options options)
    : state_(new State{std::move(name), std::move(options)}) {
  name_for_rank(state_->name, 0);
}

Worker::~Worker() {
  if (state_->runtime) state_->runtime->stop();
}

void Worker::define_erased(const std::string& name, detail::Function function) {
  check_function_name(name);
  state_->functions->define(name, std::move(function));
}

void Worker::join() {
  if (state_->runtime) throw Error("worker '" + name() + "' has joined already");
  state_->runtime = Runtime::join(state_->name, state_->options, std::make_shared<Embedder>());
  state_->runtime->server.set_runner(Request::Language::kCrossLanguage, state_->functions);
  try {
    state_->runtime->start();
  } catch (...) {
    state_->runtime.reset();  // it has stopped, and this worker may try again
    throw;
  }
}

void Worker::barrier(const std::vector<std::string>& workers, Timeout timeout) {
  check_timeout(timeout);
  Runtime& runtime = runtime_of(*this);
  std::vector<PeerId> members;
  for (const std::string& name : workers.empty() ? this->workers() : workers) {
    members.push_back(resolve(runtime, name));
  }
  if (const uint64_t topic = runtime.barriers.wait({members}, timeout)) {
    const std::string reason = "worker '" + name() + "' is a C++ worker, which gathers no values";
    runtime.barriers.abandon({std::move(members), topic}, {Failure::Kind::kRemote, reason, name()});
  }
}

void Worker::shutdown(Timeout timeout) {
  check_timeout(timeout);
  runtime_of(*this).shut_down(timeout);
}

std::shared_ptr<detail::FutureState> Worker::start_call(const Target& to,
                                                        const std::string& function,
                                                        Value::List arguments) {
  const PeerId callee = resolve(runtime_of(*this), to);
  return call_by_name(state_->runtime, callee, function, std::move(arguments), to.timeout);
}

std::shared_ptr<Reference> Worker::start_remote(const Target& to, const std::string& function,
                                                Value::List arguments) {
  Runtime& runtime = runtime_of(*this);
  const PeerId callee = resolve(runtime, to);
  Request request{.function = function};
  const ProfilerRange range(ProfilerRange::Verb::kRemote, request, runtime.peers, callee);
  return runtime.references.create(callee, std::move(request), to_payload({std::move(arguments)}),
                                   to.timeout);
}

std::shared_ptr<Reference> Worker::own(detail::Box value) {
  return runtime_of(*this).references.make(std::make_shared<BoxedObject>(std::move(value)));
}

const std::string& Worker::name() const {
  return state_->runtime ? state_->runtime->peers.self().name : state_->name;
}

int Worker::rank() const {
  return runtime_of(*this).peers.self().rank;
}

std::vector<std::string> Worker::workers() const {
  Runtime& runtime = runtime_of(*this);
  runtime.env().refuse_if_inherited();
  std::vector<std::string> names;
  for (const Member* member : runtime.peers.members()) names.push_back(member->name);
  return names;
}

}  // namespace gradwire
