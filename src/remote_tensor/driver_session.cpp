#include "remote_tensor/driver_session.h"

#include <ATen/Parallel.h>

#include "base/text.h"
#include "torch_internals/dispatcher.h"

namespace gradwire {

void DriverSession::add_batch(IncomingMessage batch) {
  {
    const MutexLock lock(mutex_);
    batches_.push_back(std::move(batch));
    if (std::exchange(running_, true)) return;
  }
  env_.scheduler.post(Lane::kPrompt, [self = shared_from_this(),
                                      token = std::make_shared<WorkTracker::Token>(
                                          work_tracker_.begin())] { self->run_batches(); });
}

void DriverSession::add_transfer(uint64_t id, Transfer transfer) {
  {
    const MutexLock lock(mutex_);
    transfers_.emplace(id, std::move(transfer));
  }
  changed_.set();
}

void DriverSession::run_batches() {
  const KernelsOnlyGuard kernels_only;
  at::get_num_threads();  // which gives a new thread the process's number of compute threads
  while (true) {
    MutexLock lock(mutex_);
    if (batches_.empty()) {
      module_span_.reset();
      running_ = false;
      return;
    }
    IncomingMessage batch = std::move(batches_.front());
    batches_.pop_front();
    lock.unlock();
    try {
      if (!peers_.is_lost(driver_)) run_batch(std::move(batch));
    } catch (const std::exception& error) {
      // The driver may wait for a reply to the rest of the batch.
      peers_.disconnect(driver_, concat("its instructions could not be read: ", error.what()));
    }
  }
}

void DriverSession::run_batch(IncomingMessage batch) {
  const Payload payload = codec_.open(std::move(batch));
  std::span<const at::Tensor> tensors = payload.tensors;
  for (Reader in(payload.bytes); !in.at_end();) {
    const Opcode opcode = in.get_enum(Opcode::kSynchronize);
    const auto epoch = in.get<uint32_t>();
    const auto request = in.get<uint64_t>();
    const auto count = in.get<uint32_t>();
    if (count > tensors.size()) throw ProtocolError("an instruction without its tensors");
    run({opcode, epoch, request, tensors.first(count), Reader(in.get_text())});
    tensors = tensors.subspan(count);
  }
}

void DriverSession::run(const Decoded& instruction) {
  Reader in = instruction.body;
  switch (instruction.opcode) {
    case Opcode::kFree:
      for (const StorageId id : in.get_list<StorageId>()) storages_.erase(id);
      return;
    case Opcode::kFreeResults:
      for (auto id = in.get<StorageId>(); storages_.erase(id);) ++id;
      return;
    case Opcode::kSend:
      return run_send(instruction);
    case Opcode::kReceive:
      return run_receive(instruction);
    default:
      break;
  }
  Writer head = message(MessageType::kInstructionReply);
  head.put(instruction.request);
  Failure failure;
  if (has_failed(instruction.epoch)) {
    failure = failure_;
  } else {
    try {
      const Payload reply = execute(instruction);
      if (instruction.request == 0) return;
      return peers_.send(driver_, codec_.pack(Writer(head).put(false), driver_, {}, reply).view());
    } catch (const std::exception&) {
      failure = describe_current_error(instruction);
    }
  }
  if (instruction.request == 0) return fail_epoch(instruction.epoch, std::move(failure));
  failure.write(head.put(true));
  peers_.send(driver_, head);
}

Payload DriverSession::execute(Decoded instruction) {
  Reader& in = instruction.body;
  switch (instruction.opcode) {
    case Opcode::kReserve: {
      const auto id = in.get<StorageId>();
      storages_.reserve(id, in.get<uint64_t>());
      return {};
    }
    case Opcode::kWrite:
      if (instruction.attached.empty()) throw ProtocolError("a write without its tensor");
      storages_.read_tensor(in).copy_(instruction.attached.front());
      return {};
    case Opcode::kRead:
      return {.tensors = {storages_.read_tensor(in)}};
    case Opcode::kRunOperator:
      enter_module(in.get_text());
      return operators_.run(in, instruction.attached);
    default:
      return {};
  }
}

/// The receiver waits for this, so it gets a failure if it gets no tensor.
void DriverSession::run_send(Decoded instruction) {
  const auto to = instruction.body.get<PeerId>();
  Writer head = message(MessageType::kTensorTransfer);
  head.put(driver_).put(instruction.body.get<uint64_t>());
  if (!has_failed(instruction.epoch)) {
    try {
      const Payload payload{.tensors = {storages_.read_tensor(instruction.body)}};
      return peers_.send(to, codec_.pack(Writer(head).put(false), to, {}, payload).view());
    } catch (const std::exception&) {
      fail_epoch(instruction.epoch, describe_current_error(instruction));
    }
  }
  failure_.write(head.put(true));
  peers_.send(to, head);
}

void DriverSession::run_receive(Decoded instruction) {
  const auto from = instruction.body.get<PeerId>();
  try {
    Transfer transfer = await_transfer(from, instruction.body.get<uint64_t>());
    if (auto* failure = std::get_if<Failure>(&transfer)) {
      return fail_epoch(instruction.epoch, std::move(*failure));
    }
    if (has_failed(instruction.epoch)) return;
    const Payload payload = codec_.open(std::get<IncomingMessage>(std::move(transfer)));
    storages_.read_tensor(instruction.body).copy_(payload.tensors.at(0));
  } catch (const std::exception&) {
    fail_epoch(instruction.epoch, describe_current_error(instruction));
  }
}

DriverSession::Transfer DriverSession::await_transfer(PeerId from, uint64_t id) {
  while (true) {
    changed_.reset();
    // Read first, since a worker counts as lost only after its last frame.
    const PeerId lost = peers_.is_lost(driver_) ? driver_ : from;
    const bool is_hopeless = !peers_.watch(lost);
    {
      const MutexLock lock(mutex_);
      if (auto arrived = transfers_.extract(id)) return std::move(arrived.mapped());
    }
    if (is_hopeless) return peers_.loss(lost, "an operation on a remote tensor");
    module_span_.reset();
    env_.scheduler.wait(changed_, kNever);
  }
}

/// A trace shows each stretch of operators under the module whose parameter was used last.
void DriverSession::enter_module(std::string_view name) {
  if (!name.empty() && name != module_) {
    module_ = name;
    module_span_.reset();
  }
  if (!module_span_) {
    module_span_.emplace(env_.timeline, TracePoint{TracePoint::Kind::kModule, driver_, 0, module_});
  }
}

/// Keeps the exception's type, and adds where it happened to its text.
Failure DriverSession::describe_current_error(const Decoded& instruction) {
  const std::string& worker = peers_.self().name;
  std::string place = "a copy of a remote tensor";
  if (Reader in = instruction.body; instruction.opcode == Opcode::kRunOperator) {
    const std::string_view module = in.get_text();
    place = in.get_text();
    if (!module.empty()) place += concat(" of the module '", module, "'");
  }
  place = concat("in ", place, " on worker '", worker, "'");
  if (instruction.request == 0) place += ", which the driver had not waited for";
  std::exception_ptr error;
  try {
    throw;
  } catch (c10::Error& caught) {
    caught.add_context(place);
    error = std::current_exception();
  } catch (const std::exception& caught) {
    error = std::make_exception_ptr(Error(concat(caught.what(), " (", place, ")")));
  }
  Failure failure = env_.embedder.describe(error);
  failure.kind = Failure::Kind::kRemote;
  failure.worker = worker;
  return failure;
}

void DriverSession::fail_epoch(uint32_t epoch, Failure failure) {
  if (has_failed(epoch)) return;
  failed_epoch_ = epoch;
  failure_ = std::move(failure);
  Writer head = message(MessageType::kEpochFailure);
  failure_.write(head.put(epoch));
  peers_.send(driver_, head);
}

}  // namespace gradwire
