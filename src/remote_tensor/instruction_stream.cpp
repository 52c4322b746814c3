#include "remote_tensor/instruction_stream.h"

#include "base/limits.h"
#include "remote_tensor/pipeline_item.h"
#include "remote_tensor/tensor_client.h"

namespace gradwire {
namespace {

/// A batch leaves when it has this many instructions, or this much work.
constexpr size_t kBatchInstructions = 48;
constexpr size_t kBatchWork = 4 * limits::kMiB;
/// How far a driver may run ahead. Each instruction counts as `kInstructionBytes` besides its data.
constexpr size_t kMostUnconfirmedBytes = 64 * limits::kMiB;
constexpr size_t kInstructionBytes = limits::kKiB;
constexpr size_t kMostSignatures = 20'000;

}  // namespace

const std::string& InstructionStream::owner_name() const {
  client.env_.refuse_if_inherited();
  return client.peers_.member(owner).name;
}

std::shared_ptr<InstructionStream> InstructionStream::share() {
  return client.env_.share(this);
}

void InstructionStream::check() {
  PipelineItem* item = PipelineItem::current();
  if (item != nullptr) item->before_operator(*this);
  client.check();
  if (lost_) client.raise_loss(owner);
  if (unconfirmed_bytes_ > kMostUnconfirmedBytes) synchronize(item ? item->id() : ItemId());
}

Duration InstructionStream::synchronize(ItemId item) {
  client.check();
  Instruction instruction(Opcode::kSynchronize);
  instruction.header.item = item;
  return Duration(Reader(request(std::move(instruction)).bytes).get<Duration::rep>());
}

void InstructionStream::append(Instruction instruction) {
  enqueue(std::move(instruction), 0);
}

Payload InstructionStream::request(Instruction instruction) {
  instruction.urgent = true;
  Payload reply = client.await_reply(
      owner, [&](uint64_t request) { enqueue(std::move(instruction), request); });
  unconfirmed_bytes_ = 0;
  return reply;
}

void InstructionStream::enqueue(Instruction instruction, uint64_t request) {
  unconfirmed_bytes_ += kInstructionBytes + instruction.queued_bytes;
  instruction.header.epoch = TensorClient::epoch_of_this_thread();
  instruction.header.request = request;
  {
    const MutexLock lock(mutex_);
    write_releases();
    instruction.header.write(batch_);
    batch_.put_count(instruction.attached.size()).put(instruction.body.view());
    std::ranges::move(instruction.attached, std::back_inserter(attached_));
    work_ += instruction.work;
    if (++count_ >= kBatchInstructions || work_ >= kBatchWork || instruction.urgent) {
      return send_batch();
    }
  }
  client.flush_soon();
}

void InstructionStream::release(StorageId storage) {
  if (lost_ || client.env_.process.inherited()) return;
  {
    const MutexLock lock(released_mutex_);
    released_.push_back(storage);
  }
  client.flush_soon();
}

void InstructionStream::flush() {
  const MutexLock lock(mutex_);
  write_releases();
  if (!batch_.view().empty()) send_batch();
}

void InstructionStream::write_releases() {
  const MutexLock lock(released_mutex_);
  if (released_.empty()) return;
  InstructionHeader{Opcode::kFree}.write(batch_);
  batch_.put_count(0).put_section([&] {
    mutex_.assume_held();
    released_mutex_.assume_held();
    batch_.put(released_);
  });
  released_.clear();
}

void InstructionStream::send_batch() {
  count_ = work_ = 0;
  client.send(owner, batches_sent_++,
              {.bytes = std::exchange(batch_, {}).take(), .tensors = std::exchange(attached_, {})});
}

std::shared_ptr<const std::string> InstructionStream::find_results(const std::string& signature) {
  const MutexLock lock(results_mutex_);
  const auto found = results_.find(signature);
  return found == results_.end() ? nullptr : found->second;
}

void InstructionStream::note_results(std::string signature, std::string description) {
  const MutexLock lock(results_mutex_);
  if (results_.size() >= kMostSignatures) results_.clear();
  results_.emplace(std::move(signature), std::make_shared<std::string>(std::move(description)));
}

}  // namespace gradwire
