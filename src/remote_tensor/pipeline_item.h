#pragma once

#include <ATen/core/Generator.h>

#include <condition_variable>
#include <memory>
#include <optional>
#include <vector>

#include "base/event.h"
#include "remote_tensor/pipeline.h"
#include "torch_internals/operator_hook.h"

namespace gradwire {

/// A guard that makes this thread's work one item of a Pipeline. The methods that wait throw Error
/// once the item is cancelled. All but the last three are for the item's own thread.
class PipelineItem final : private OperatorHook {
 public:
  PipelineItem(std::shared_ptr<Pipeline> pipeline, uint64_t index);
  PipelineItem(const PipelineItem&) = delete;
  PipelineItem& operator=(const PipelineItem&) = delete;
  ~PipelineItem() override;

  /// Null unless this thread runs an item.
  static PipelineItem* current();

  ItemId id() const { return {pipeline_->serial_, index_}; }

  /// Waits until the item's function may start.
  void start();

  bool has_turn() const { return pipeline_->turn_ >= index_; }
  /// Waits until the caller has taken the results of all earlier items.
  void take_turn();
  void before_backward();
  /// Comes before a change to state whose readers are unknown, such as a module's attribute.
  void before_change(const char* what);

  /// Comes before each operator on `owner`. Waits while another item dispatches.
  void before_operator(InstructionStream& owner);
  /// `module` is the name of the module whose parameter an operator uses.
  void note_parameter(const std::shared_ptr<const std::string>& module);
  /// The flags of an instruction that this thread gives now.
  uint8_t instruction_flags();

  /// Lets other items dispatch until `event` is set.
  void wait(const std::shared_ptr<Event>& event);

  /// What takes the place of the default CPU generator.
  at::Generator generator() const { return generator_; }
  /// A seed for a draw that need not be waited for. Nothing if the function has seeded the
  /// generator itself, and so expects the numbers of one process.
  std::optional<uint64_t> seed_for_draw();
  bool has_drawn() const;

  /// These three are for the Pipeline, under its mutex.
  bool is_waiting() const { return awaited_ != nullptr; }
  void wake() { changed_.notify_one(); }
  void interrupt();

 private:
  void before_stateful_operator(const c10::FunctionSchema& schema,
                                std::vector<c10::IValue>& arguments) override;
  void throw_if_cancelled() const;
  void await_opening();
  void await_owners_of(uint64_t index);
  void open();
  void become_dispatcher();
  void stop_dispatching();
  void flush();

  const std::shared_ptr<Pipeline> pipeline_;
  const uint64_t index_;
  const uint64_t seed_;
  at::Generator generator_;
  const uint64_t first_position_;
  std::vector<std::shared_ptr<InstructionStream>> owners_;
  std::shared_ptr<const std::string> first_module_;
  bool has_left_first_module_ = false;
  bool has_recomputed_ = false;

  // These two go with the pipeline's mutex.
  std::condition_variable changed_;
  std::shared_ptr<Event> awaited_;
};

}  // namespace gradwire
