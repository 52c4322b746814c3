#include "rpc/draw_log.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/mutex.h"
#include "base/text.h"
#include "torch_internals/generators.h"

namespace gradwire {
namespace {

constexpr const char* kNoRecord =
    "it has no record of that forward. The region must make the same calls both times, in the "
    "same autograd context, with preserve_rng_state=True, outside inference mode, and while no "
    "other thread of the caller draws random numbers or runs a checkpoint";
constexpr const char* kSeededTwice =
    "two forwards began with the same state of the caller's generator. Seed the caller only "
    "once in an autograd context";
constexpr const char* kOtherDraws =
    "another thread of this worker drew random numbers at the same time, or the function ran "
    "other random operators than before";
constexpr const char* kInnerCheckpoint =
    "the function draws them in a checkpoint or a custom Function of its own, and the caller's "
    "checkpoint is reentrant. Give that use_reentrant=False";

struct ProcessDraws {
  DrawArchive archive;
  std::atomic<uint64_t> next_id = 1;
  /// Held while a watched random operator runs.
  std::timed_mutex operator_mutex;
  Mutex logs_mutex;
  std::unordered_map<uint64_t, std::weak_ptr<DrawLog>> logs GUARDED_BY(logs_mutex);
};

/// Never destroyed, since pool threads may outlive `main`.
ProcessDraws& process_draws() {
  static auto& draws = *new ProcessDraws();
  return draws;
}

thread_local bool is_watched = false;
thread_local bool in_random_operator = false;

at::Tensor copy_state(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void load_state(at::Generator generator, const at::Tensor& state) {
  const std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

}  // namespace

/// The observer's context for one random operator of a watched thread. torch only logs what its
/// observers throw, so a failure is left in the DrawLog.
class DrawLog::OperatorRun final : public at::ObserverContext {
 public:
  OperatorRun(std::shared_ptr<DrawLog> log, at::Generator generator)
      : log_(std::move(log)),
        generator_(std::move(generator)),
        // An operator may need the GIL, whose holder may be waiting here. Going on without the
        // lock is safe: a draw that another disturbs ends at the wrong position.
        lock_(process_draws().operator_mutex,
              std::chrono::system_clock::now() + std::chrono::seconds(5)) {
    if (log_->phase_ == CheckpointPhase::kForward) {
      draw_ = Draw{generator_.device(), copy_state(generator_), position_of(generator_)};
      return;
    }
    draw_ = log_->next_draw(generator_);
    // The generator is in place if the function has seeded it, or the checkpoint is in this
    // process.
    if (!draw_ || draw_->start == position_of(generator_)) return;
    if (log_->phase_ == CheckpointPhase::kReentrant && is_in_checkpoint_forward()) {
      log_->fail(kInnerCheckpoint);  // which has saved the state that is replaced here
    }
    displaced_ = copy_state(generator_);
    load_state(generator_, draw_->state);
  }

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& op) {
    const uint64_t id = inherited_draw_log();
    if (id == 0 || in_random_operator) return nullptr;
    std::optional<at::Generator> generator = default_generator_of(op);
    std::shared_ptr<DrawLog> log = generator ? find(id) : nullptr;
    if (!generator || !log) return nullptr;
    auto run = std::make_unique<OperatorRun>(std::move(log), std::move(*generator));
    in_random_operator = true;
    return run;
  }

  static void on_end(const at::RecordFunction& /*op*/, at::ObserverContext* run) {
    if (run == nullptr) return;
    in_random_operator = false;
    static_cast<OperatorRun*>(run)->end();
  }

 private:
  void end() {
    const std::unique_lock<std::timed_mutex> lock = std::move(lock_);
    if (!draw_) return;
    const uint64_t position = position_of(generator_);
    if (log_->phase_ == CheckpointPhase::kForward) {
      draw_->end = position;
      return log_->record(std::move(*draw_));
    }
    if (position != draw_->end) log_->fail(kOtherDraws);
    if (displaced_.defined()) load_state(generator_, displaced_);
  }

  const std::shared_ptr<DrawLog> log_;
  const at::Generator generator_;
  // All of these belong to the operator's thread.
  std::unique_lock<std::timed_mutex> lock_;
  std::optional<Draw> draw_;
  at::Tensor displaced_;
};

DrawLog::DrawLog(const DrawArchive::Key& key, const CheckpointTag& tag)
    : id_(process_draws().next_id++),
      key_(key),
      phase_(tag.phase),
      forward_(tag.phase == CheckpointPhase::kForward
                   ? DrawArchive::Found()
                   : process_draws().archive.replay(key, tag.retained)) {}

DrawLog::~DrawLog() {
  ProcessDraws& draws = process_draws();
  const MutexLock lock(draws.logs_mutex);
  draws.logs.erase(id_);
}

std::shared_ptr<DrawLog> DrawLog::open(PeerId caller, PeerId callee, GlobalId context,
                                       const CheckpointTag& tag) {
  // A reentrant checkpoint's forward runs under no_grad, and so in no implicit context.
  if (is_implicit(context)) context = 0;
  auto log = std::make_shared<DrawLog>(DrawArchive::Key{caller, callee, context, tag.key}, tag);
  ProcessDraws& draws = process_draws();
  const MutexLock lock(draws.logs_mutex);
  draws.logs.emplace(log->id_, log);
  return log;
}

std::shared_ptr<DrawLog> DrawLog::find(uint64_t id) {
  if (id == 0) return nullptr;
  ProcessDraws& draws = process_draws();
  const MutexLock lock(draws.logs_mutex);
  const auto found = draws.logs.find(id);
  return found == draws.logs.end() ? nullptr : found->second.lock();
}

uint64_t DrawLog::start_watching() {
  if (std::exchange(is_watched, true)) return 0;
  return at::addThreadLocalCallback(
      at::RecordFunctionCallback(OperatorRun::on_start, OperatorRun::on_end)
          .needsInputs(true)
          .scopes({at::RecordScope::FUNCTION}));
}

void DrawLog::stop_watching(uint64_t watch) {
  at::removeCallback(watch);
  is_watched = false;
}

NestedCall DrawLog::note_call(const NestedCall& call) {
  const MutexLock lock(mutex_);
  if (closed_) return call;
  if (phase_ == CheckpointPhase::kForward) recorded_.calls.push_back(call);
  if (!forward_.record || calls_replayed_ == forward_.record->calls.size()) return call;
  return forward_.record->calls[calls_replayed_++];
}

void DrawLog::record(Draw draw) {
  const MutexLock lock(mutex_);
  if (!closed_) recorded_.draws.push_back(std::move(draw));
}

std::optional<Draw> DrawLog::next_draw(const at::Generator& generator) {
  const c10::Device device = generator.device();
  MutexLock lock(mutex_);
  if (closed_) return std::nullopt;
  const char* cause = kOtherDraws;
  if (forward_.record) {
    const std::vector<Draw>& draws = forward_.record->draws;
    if (draws_replayed_ < draws.size() && draws[draws_replayed_].device == device) {
      return draws[draws_replayed_++];
    }
  } else {
    if (phase_ == CheckpointPhase::kBackward && !forward_.ambiguous) return std::nullopt;
    cause = forward_.ambiguous ? kSeededTwice : kNoRecord;
  }
  if (std::ranges::find(seeded_, device) != seeded_.end()) return std::nullopt;
  if (is_freshly_seeded(generator)) {
    seeded_.push_back(device);
    return std::nullopt;
  }
  lock.unlock();
  fail(cause);
  return std::nullopt;
}

void DrawLog::fail(const char* cause) {
  const MutexLock lock(mutex_);
  if (cause_of_failure_ == nullptr) cause_of_failure_ = cause;
}

std::optional<std::string> DrawLog::close() {
  const MutexLock lock(mutex_);
  if (!std::exchange(closed_, true) && !(recorded_.draws.empty() && recorded_.calls.empty())) {
    process_draws().archive.store(key_, std::exchange(recorded_, {}));
  }
  if (cause_of_failure_ == nullptr) return std::nullopt;
  return concat(
      "a checkpoint is recomputing this call, but this worker cannot repeat the random numbers of "
      "the checkpoint's forward: ",
      cause_of_failure_,
      ". It always works to pass the function a seed for a torch.Generator of its own");
}

}  // namespace gradwire
