#include "remote_tensor/pipeline_item.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <algorithm>

#include "remote_tensor/instruction_stream.h"
#include "torch_internals/engine.h"
#include "torch_internals/generators.h"

namespace gradwire {
namespace {

/// A dispatcher that gives no operator for this long may be waiting for another item's lock.
constexpr Duration kIdleDispatcher = std::chrono::milliseconds(2);
/// The same for a first item that holds the others back.
constexpr Duration kIdleFirstItem = std::chrono::seconds(1);

thread_local PipelineItem* current_item = nullptr;

[[noreturn]] void throw_cancelled() {
  throw Error("this item has been cancelled, because its pipeline has ended");
}

}  // namespace

PipelineItem::PipelineItem(std::shared_ptr<Pipeline> pipeline, uint64_t index)
    : pipeline_(std::move(pipeline)),
      index_(index),
      seed_(c10::twang_mix64(pipeline_->seed_ + index)),
      generator_(at::make_generator<at::CPUGeneratorImpl>(seed_)),
      first_position_(position_of(generator_)) {
  const MutexLock lock(pipeline_->mutex_);
  pipeline_->items_.emplace(index_, this);
  current_item = this;
}

PipelineItem::~PipelineItem() {
  current_item = nullptr;
  flush();
  open();
  stop_dispatching();
  const MutexLock lock(pipeline_->mutex_);
  pipeline_->items_.erase(index_);
  pipeline_->owners_.emplace(index_, std::move(owners_));
}

PipelineItem* PipelineItem::current() {
  return current_item;
}

void PipelineItem::start() {
  if (index_ > 0) await_opening();
  if (index_ >= pipeline_->in_flight_) await_owners_of(index_ - pipeline_->in_flight_);
  MutexLock lock(pipeline_->mutex_);
  const bool is_sequential = pipeline_->is_sequential_ || pipeline_->refuses_turns_;
  lock.unlock();
  if (is_sequential) take_turn();
  become_dispatcher();
}

void PipelineItem::await_opening() {
  Pipeline& pipeline = *pipeline_;
  MutexLock lock(pipeline.mutex_);
  while (!pipeline.is_open_) {
    throw_if_cancelled();
    const uint64_t seen = pipeline.operators_;
    if (changed_.wait_for(lock, kIdleFirstItem) == std::cv_status::timeout &&
        pipeline.dispatcher_ == 0 && pipeline.operators_ == seen) {
      pipeline.is_open_ = true;
      pipeline.wake_all();
    }
  }
}

/// An item ends on the driver long before its owners have freed its activations.
void PipelineItem::await_owners_of(uint64_t index) {
  MutexLock lock(pipeline_->mutex_);
  const auto ended = pipeline_->owners_.extract(index);
  lock.unlock();
  if (!ended) return;
  for (const auto& owner : ended.mapped()) owner->synchronize({pipeline_->serial_, index});
}

void PipelineItem::open() {
  if (index_ != 0 || pipeline_->is_open_) return;
  const MutexLock lock(pipeline_->mutex_);
  pipeline_->is_open_ = true;
  pipeline_->wake_all();
}

void PipelineItem::take_turn() {
  throw_if_cancelled();
  if (has_turn()) return;
  flush();
  stop_dispatching();
  {
    MutexLock lock(pipeline_->mutex_);
    while (!has_turn()) {
      throw_if_cancelled();
      if (pipeline_->refuses_turns_) throw_cancelled();
      changed_.wait(lock);
    }
  }
  become_dispatcher();
}

void PipelineItem::before_backward() {
  open();
  take_turn();
}

void PipelineItem::before_change(const char* what) {
  take_turn();
  Pipeline& pipeline = *pipeline_;
  const MutexLock lock(pipeline.mutex_);
  if (std::exchange(pipeline.is_sequential_, true)) return;
  if (pipeline.is_open_ && pipeline.begun_ > index_ + 1) pipeline.cancel_later_items(what);
}

void PipelineItem::before_operator(InstructionStream& owner) {
  if (std::ranges::find(owners_, &owner, &std::shared_ptr<InstructionStream>::get) ==
      owners_.end()) {
    owners_.push_back(owner.share());
  }
  throw_if_cancelled();
  if (pipeline_->dispatcher_ != index_ || pipeline_->oldest_candidate_ < index_) {
    stop_dispatching();
    become_dispatcher();
  }
  pipeline_->operators_.fetch_add(1, std::memory_order_relaxed);
}

/// A first item that is back at its first module has been through the whole model.
void PipelineItem::note_parameter(const std::shared_ptr<const std::string>& module) {
  if (pipeline_->is_open_) return;
  if (first_module_ == nullptr) first_module_ = module;
  if (*module != *first_module_) {
    has_left_first_module_ = true;
  } else if (has_left_first_module_) {
    open();
  }
}

/// A checkpoint's recomputations depend on little, and out of order they would all run at once.
uint8_t PipelineItem::instruction_flags() {
  if (running_task_id() < 0) return 0;
  has_recomputed_ |= c10::GradMode::is_enabled();
  return has_recomputed_ ? kInBackward : kInBackward | kMayOvertake;
}

void PipelineItem::become_dispatcher() {
  Pipeline& pipeline = *pipeline_;
  MutexLock lock(pipeline.mutex_);
  pipeline.oldest_candidate_ = std::min(pipeline.oldest_candidate_.load(), index_);
  pipeline.candidates_.insert(index_);
  while (index_ < pipeline.cancelled_from_) {
    const uint64_t seen = pipeline.operators_;
    if (pipeline.oldest_candidate_ != index_) {
      changed_.wait(lock);
    } else if (pipeline.dispatcher_ == Pipeline::kNoItem ||
               (changed_.wait_for(lock, kIdleDispatcher) == std::cv_status::timeout &&
                pipeline.operators_ == seen)) {
      pipeline.dispatcher_ = index_;
      break;
    }
  }
  pipeline.candidates_.erase(index_);
  pipeline.oldest_candidate_ =
      pipeline.candidates_.empty() ? Pipeline::kNoItem : *pipeline.candidates_.begin();
  pipeline.wake(pipeline.oldest_candidate_);
  throw_if_cancelled();
}

void PipelineItem::stop_dispatching() {
  const MutexLock lock(pipeline_->mutex_);
  if (pipeline_->dispatcher_ != index_) return;
  pipeline_->dispatcher_ = Pipeline::kNoItem;
  pipeline_->wake(pipeline_->oldest_candidate_);
}

/// It sleeps at once, since the owners on this host need the cores that spinning would take.
void PipelineItem::wait(const std::shared_ptr<Event>& event) {
  const bool was_dispatcher = pipeline_->dispatcher_ == index_;
  stop_dispatching();
  MutexLock lock(pipeline_->mutex_);
  throw_if_cancelled();
  awaited_ = event;
  lock.unlock();
  event->sleep_until(kNever);
  lock.lock();
  awaited_ = nullptr;
  lock.unlock();
  throw_if_cancelled();
  if (was_dispatcher) become_dispatcher();
}

void PipelineItem::interrupt() {
  wake();
  if (awaited_) awaited_->set();
}

void PipelineItem::throw_if_cancelled() const {
  if (index_ >= pipeline_->cancelled_from_) throw_cancelled();
}

void PipelineItem::flush() {
  for (const auto& owner : owners_) owner->flush();
}

std::optional<uint64_t> PipelineItem::seed_for_draw() {
  const std::lock_guard lock(generator_.mutex());
  if (generator_.current_seed() != seed_) return std::nullopt;
  return generator_.get<at::CPUGeneratorImpl>()->random64();
}

bool PipelineItem::has_drawn() const {
  return position_of(generator_) != first_position_;
}

/// A generator of the user's, an accelerator's and batch norm's statistics may all be shared.
void PipelineItem::before_stateful_operator(const c10::FunctionSchema& schema,
                                            std::vector<c10::IValue>& arguments) {
  const auto argument = [&](int place) -> c10::IValue& {
    return arguments[arguments.size() - schema.arguments().size() + place];
  };
  const std::optional<int> place = schema.argumentIndexWithName("generator");
  if (!place) {
    const c10::IValue& mean = argument(schema.argumentIndexWithName("running_mean").value_or(0));
    const bool is_training =
        argument(schema.argumentIndexWithName("training").value_or(0)).toBool();
    if (is_training && mean.isTensor() && mean.toTensor().defined()) take_turn();
    return;
  }
  bool is_on_cpu = true;
  for (int i = 0; i < std::ssize(schema.arguments()); ++i) {
    const c10::IValue& value = argument(i);
    is_on_cpu &= !value.isTensor() || !value.toTensor().defined() || value.toTensor().is_cpu();
  }
  c10::IValue& given = argument(*place);
  if (is_on_cpu && (given.isNone() || is_default_cpu_generator(given.toGenerator()))) {
    given = generator_;
  } else if (given.isNone() || given.toGenerator() != generator_) {
    take_turn();
  }
}

}  // namespace gradwire
