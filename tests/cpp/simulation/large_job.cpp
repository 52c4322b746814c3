#include "simulation/large_job.h"

#include <ATen/ops/linspace.h>

#include <algorithm>

#include "autograd/backward.h"
#include "autograd/context_state.h"
#include "runtime/runtime.h"
#include "simulation/node.h"

namespace gradwire::simulation {
namespace {

constexpr int kSteps = 2;
constexpr double kRate = 0.1;

at::Tensor initial_weight(PeerId id) {
  return at::linspace(0.1, 0.5 + id / 4096.0, 4).requires_grad_();
}

void descend(const at::Tensor& weight, const at::Tensor& gradient) {
  weight.detach().sub_(gradient, kRate);
}

/// Trains `first` and the next worker's `second`, and serves its own `second` to the one before.
class Trainer final : public Runner {
 public:
  Trainer(Node& node, MemberList member_list)
      : next((member_list.self + 1) % member_list.members.size()),
        first(initial_weight(member_list.self)),
        second(initial_weight(member_list.self)),
        runtime(Runtime::create(node.platform(), std::make_shared<Embedder>(),
                                std::move(member_list), {})) {}

  void train() {
    for (int step = 0; step < kSteps; ++step) {
      const GlobalId context = runtime->contexts.enter();
      const at::Tensor output = call("forward", {.tensors = {first.tanh()}}).tensors.at(0);
      runtime->backward().run(context, {output.square().sum()}, {}, false, false);
      apply_gradient(first);
      call("step", {});
      runtime->contexts.leave(context);
    }
  }

  const PeerId next;
  const at::Tensor first;
  const at::Tensor second;
  const std::shared_ptr<Runtime> runtime;

 private:
  Payload call(const std::string& function, const Payload& arguments) {
    const auto started = runtime->client.start(next, {.function = function}, arguments, {});
    runtime->env().scheduler.wait(started->done(), kNever);
    if (started->failure()) started->failure()->raise();
    return runtime->codec.open(std::move(started->value()));
  }

  void run(const std::shared_ptr<Invocation>& invocation) override {
    const Payload arguments = invocation->take_arguments();
    if (invocation->request().function == "forward") {
      return invocation->reply({.tensors = {arguments.tensors.at(0).mul(second)}});
    }
    apply_gradient(second);
    invocation->reply({});
  }

  void apply_gradient(const at::Tensor& weight) const {
    descend(weight, runtime->contexts.get(CallScope::current().context)->gradients.of(weight));
  }
};

bool matches_one_process(PeerId id, const Trainer& trainer, const Trainer& next) {
  const at::Tensor first = initial_weight(id);
  const at::Tensor second = initial_weight(trainer.next);
  for (int step = 0; step < kSteps; ++step) {
    first.tanh().mul(second).square().sum().backward();
    for (const at::Tensor& weight : {first, second}) {
      descend(weight, std::exchange(weight.mutable_grad(), {}));
    }
  }
  return trainer.first.equal(first) && next.second.equal(second) &&
         !first.equal(initial_weight(id));
}

class LargeJob {
 public:
  LargeJob() = default;
  LargeJob(const LargeJob&) = delete;
  LargeJob& operator=(const LargeJob&) = delete;
  ~LargeJob() {
    for (const auto& trainer : trainers_) trainer->runtime->stop();
  }

  std::vector<Outcome> run(int size) {
    start(size);
    for (int id = 0; id < size; ++id) {
      outcomes_[id].links_after_start = nodes_[id].peers_linked();
      outcomes_[id].messages_of_start = nodes_[id].take_frames_sent();
    }
    on_all([](Trainer& trainer) { trainer.train(); });
    world_.run_for(kSettling);
    for (int id = 0; id < size; ++id) {
      const Trainer& trainer = *trainers_[id];
      outcomes_[id].links_after_training = nodes_[id].peers_linked();
      outcomes_[id].trained_exactly = matches_one_process(id, trainer, *trainers_[trainer.next]);
      outcomes_[id].holds_nothing = std::ranges::all_of(
          trainer.runtime->counts(), [](const auto& each) { return each.second == 0; });
      nodes_[id].take_frames_sent();
    }
    on_all([](Trainer& trainer) {
      trainer.runtime->env().scheduler.wait(trainer.runtime->begin_shutdown(), kNever);
      trainer.runtime->stop();
    });
    for (int id = 0; id < size; ++id) {
      outcomes_[id].links_of_shutdown = nodes_[id].peers_linked();
      outcomes_[id].messages_of_shutdown = nodes_[id].take_frames_sent();
    }
    return outcomes_;
  }

 private:
  /// Long enough for every message to arrive.
  static constexpr Duration kSettling = std::chrono::milliseconds(200);

  void start(int size) {
    for (Joined& joined : join_in_memory(size)) {
      Node& node = nodes_.emplace_back(world_, nodes_, joined.member_list.self);
      node.let_jobs_block();
      const auto trainer = std::make_shared<Trainer>(node, std::move(joined.member_list));
      trainer->runtime->server.set_runner(Request::Language::kCrossLanguage, trainer);
      trainers_.push_back(trainer);
      outcomes_.push_back({.store = joined.traffic});
    }
    for (const auto& trainer : trainers_) trainer->runtime->start();
    world_.run_for(kSettling);
  }

  void on_all(void (*program)(Trainer&)) {
    running_ = trainers_.size();
    for (size_t id = 0; id < trainers_.size(); ++id) {
      nodes_[id].post(Lane::kPrompt, [this, id, program] {
        try {
          program(*trainers_[id]);
        } catch (...) {
          if (!error_) error_ = std::current_exception();
        }
        --running_;
      });
    }
    world_.run_until([&] { return running_ == 0; }, std::chrono::minutes(5));
    if (error_) std::rethrow_exception(error_);
    if (running_ != 0) throw Error(std::to_string(running_) + " workers wait for ever");
  }

  World world_{1};
  Nodes nodes_;
  std::vector<std::shared_ptr<Trainer>> trainers_;
  std::vector<Outcome> outcomes_;
  size_t running_ = 0;
  std::exception_ptr error_;
};

}  // namespace

std::vector<Outcome> run_large_job(int size) {
  return LargeJob().run(size);
}

}  // namespace gradwire::simulation
