#include "remote_tensor/pipeline.h"

#include "base/text.h"
#include "remote_tensor/pipeline_item.h"

namespace gradwire {
namespace {

std::atomic<uint64_t> pipelines_made = 0;

struct PipelineRegistry {
  Mutex mutex;
  std::map<uint64_t, std::weak_ptr<Pipeline>> by_serial GUARDED_BY(mutex);
};

PipelineRegistry& pipeline_registry() {
  static auto& registry = *new PipelineRegistry();  // never freed, since items may outlive `main`
  return registry;
}

}  // namespace

std::shared_ptr<Pipeline> Pipeline::create(uint64_t in_flight, uint64_t seed) {
  std::shared_ptr<Pipeline> pipeline(new Pipeline(++pipelines_made, in_flight, seed));
  PipelineRegistry& registry = pipeline_registry();
  const MutexLock lock(registry.mutex);
  std::erase_if(registry.by_serial, [](const auto& entry) { return entry.second.expired(); });
  registry.by_serial.emplace(pipeline->serial_, pipeline);
  return pipeline;
}

std::shared_ptr<Pipeline> Pipeline::of(ItemId item) {
  PipelineRegistry& registry = pipeline_registry();
  const MutexLock lock(registry.mutex);
  const auto found = registry.by_serial.find(item.pipeline);
  return found != registry.by_serial.end() ? found->second.lock() : nullptr;
}

uint64_t Pipeline::newest_serial() {
  return pipelines_made;
}

void Pipeline::give_turn(uint64_t index, uint64_t begun) {
  const MutexLock lock(mutex_);
  if (conflict_) throw Error(*conflict_);
  turn_ = index;
  begun_ = begun;
  wake(index);
}

void Pipeline::refuse_turns() {
  const MutexLock lock(mutex_);
  refuses_turns_ = true;
  wake_all();
}

void Pipeline::cancel() {
  const MutexLock lock(mutex_);
  cancel_from(0);
}

void Pipeline::note_change(ItemId reader, const char* what) {
  const MutexLock lock(mutex_);
  if (reader.index > turn_) cancel_later_items(what);
}

void Pipeline::note_change_for_all(const char* what) {
  PipelineRegistry& registry = pipeline_registry();
  MutexLock listing(registry.mutex);
  const auto all = registry.by_serial;
  listing.unlock();
  for (const auto& [serial, weak] : all) {
    const std::shared_ptr<Pipeline> pipeline = weak.lock();
    if (!pipeline) continue;
    const MutexLock lock(pipeline->mutex_);
    if (pipeline->begun_ > pipeline->turn_ + 1) pipeline->cancel_later_items(what);
  }
}

uint64_t Pipeline::progress() {
  const MutexLock lock(mutex_);
  const auto item = items_.find(turn_);
  return item != items_.end() && item->second->is_waiting() ? ++operators_ : operators_.load();
}

void Pipeline::cancel_later_items(const char* what) {
  if (conflict_) return;
  conflict_ = concat("a pipeline cannot go on after its item ", turn_.load(), ", because ", what,
                     " was changed while later items were using it. In a plain loop they would "
                     "see the change. Make such changes, as optimizer.step() does, after the "
                     "pipeline's last item, or give it in_flight=1");
  cancel_from(turn_ + 1);
}

void Pipeline::cancel_from(uint64_t index) {
  cancelled_from_ = std::min(cancelled_from_.load(), index);
  for (auto each = items_.lower_bound(index); each != items_.end(); ++each) {
    each->second->interrupt();
  }
}

void Pipeline::wake(uint64_t index) {
  if (const auto item = items_.find(index); item != items_.end()) item->second->wake();
}

void Pipeline::wake_all() {
  for (const auto& [index, item] : items_) item->wake();
}

}  // namespace gradwire
