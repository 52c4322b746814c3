#include "remote_tensor/driver_session.h"

#include <ATen/Parallel.h>

#include "base/text.h"
#include "device/devices.h"
#include "torch_internals/accelerators.h"
#include "torch_internals/dispatcher.h"

namespace gradwire {

void DriverSession::add_batch(uint64_t number, IncomingMessage batch) {
  MutexLock lock(mutex_);
  if (number != next_batch_) {
    if (number > next_batch_ && early_batches_.emplace(number, std::move(batch)).second) return;
    throw ProtocolError("a batch of instructions that has come before");
  }
  batches_.push_back(std::move(batch));
  while (auto early = early_batches_.extract(++next_batch_)) {
    batches_.push_back(std::move(early.mapped()));
  }
  lock.unlock();
  note_arrival();
}

void DriverSession::add_transfer(uint64_t id, Transfer transfer) {
  MutexLock lock(mutex_);
  transfers_.emplace(id, std::move(transfer));
  lock.unlock();
  note_arrival();
}

void DriverSession::note_arrival() {
  MutexLock lock(mutex_);
  has_arrivals_ = true;
  if (std::exchange(running_, true)) return;
  lock.unlock();
  env_.scheduler.post(Lane::kPrompt, [self = shared_from_this(),
                                      token = std::make_shared<WorkTracker::Token>(
                                          work_tracker_.begin())] { self->run_instructions(); });
}

void DriverSession::run_instructions() {
  const KernelsOnlyGuard kernels_only;
  at::get_num_threads();  // which gives a new thread the process's number of compute threads
  if (!storages_.device.is_cpu()) select_device(storages_.device);
  busy_until_ = Clock::now();
  while (true) {
    try {
      if (has_arrivals_) take_arrivals();
      if (const Decoded* instruction = queue_.next()) {
        run(*instruction);
        for (const StorageId id : queue_.finish()) storages_.erase(id);
        continue;
      }
    } catch (const std::exception& error) {
      // The driver may wait for a reply to the rest of the batch.
      peers_.disconnect(driver_, concat("its instructions could not be read: ", error.what()));
      is_abandoned_ = true;
      take_arrivals();
    }
    end_spans();
    count_busy_time();
    const MutexLock lock(mutex_);
    if (has_arrivals_) continue;
    running_ = false;
    return;
  }
}

void DriverSession::take_arrivals() {
  MutexLock lock(mutex_);
  has_arrivals_ = false;
  std::deque<IncomingMessage> batches = std::exchange(batches_, {});
  lock.unlock();
  if (is_abandoned_ || peers_.is_lost(driver_)) {
    queue_ = {};
    awaited_.clear();
    return;
  }
  for (IncomingMessage& batch : batches) queue_batch(std::move(batch));
  release_receives();
}

void DriverSession::queue_batch(IncomingMessage batch) {
  const auto payload = std::make_shared<const Payload>(codec_.open(std::move(batch)));
  std::span<const at::Tensor> tensors = payload->tensors;
  for (Reader in(payload->bytes); !in.at_end();) {
    InstructionHeader header = InstructionHeader::read(in);
    const bool is_receive = header.opcode == Opcode::kReceive;
    const auto count = in.get<uint32_t>();
    if (count > tensors.size()) throw ProtocolError("an instruction without its tensors");
    Reader body(in.get_text());
    const auto number =
        queue_.add({std::move(header), tensors.first(count), body, payload}, is_receive);
    tensors = tensors.subspan(count);
    if (!is_receive) continue;
    const auto from = body.get<PeerId>();
    awaited_.emplace(body.get<uint64_t>(), AwaitedTransfer{from, number});
  }
}

void DriverSession::release_receives() {
  std::erase_if(awaited_, [this](const auto& entry) {
    const auto& [id, awaited] = entry;
    // Read first, since a worker counts as lost only after its last frame.
    const bool is_hopeless = !peers_.watch(awaited.from);
    const MutexLock lock(mutex_);
    if (!is_hopeless && !transfers_.contains(id)) return false;
    queue_.release(awaited.receive);
    return true;
  });
}

void DriverSession::count_busy_time() {
  const TimePoint now = Clock::now();
  busy_ += now - std::exchange(busy_until_, now);
}

void DriverSession::run(const Decoded& instruction) {
  Reader in = instruction.body;
  const InstructionHeader& header = instruction.header;
  switch (header.opcode) {
    case Opcode::kFree:
      for (const StorageId id : in.get_list<StorageId>()) {
        if (queue_.try_free(id)) storages_.erase(id);
      }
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
  head.put(header.request);
  Failure failure;
  if (has_failed(header.epoch)) {
    failure = failure_;
  } else {
    try {
      const Payload reply = execute(instruction);
      if (header.request == 0) return;
      return send(driver_, head, reply);
    } catch (const std::exception&) {
      failure = describe_current_error(instruction);
    }
  }
  if (header.request == 0) return fail_epoch(header.epoch, std::move(failure));
  failure.write(head.put(true));
  peers_.send(driver_, head);
}

Payload DriverSession::execute(const Decoded& instruction) {
  Reader in = instruction.body;
  switch (instruction.header.opcode) {
    case Opcode::kReserve: {
      const auto id = in.get<StorageId>();
      storages_.reserve(id, in.get<uint64_t>());
      return {};
    }
    case Opcode::kWrite:
      if (instruction.attached.empty()) throw ProtocolError("a write without its tensor");
      storages_.read_tensor(in).copy_(storages_.on_device(instruction.attached.front()));
      return {};
    case Opcode::kCopy: {
      const at::Tensor destination = storages_.read_tensor(in);
      destination.copy_(storages_.read_tensor(in));
      return {};
    }
    case Opcode::kRead:
      return {.tensors = {storages_.read_tensor(in)}};
    case Opcode::kRunOperator:
      enter_module(instruction.header, in.get_text());
      return operators_.run(in, instruction.attached, instruction.header.first_result);
    case Opcode::kFindOperator:
      return {.bytes = Writer().put(OperatorRunner::has(in)).take()};
    default:
      count_busy_time();
      return {.bytes = Writer().put(busy_.count()).take()};
  }
}

/// Completes `head` with the payload, or with the device's failure. Does not wait for the device.
void DriverSession::send(PeerId to, const Writer& head, const Payload& payload) {
  const c10::Device device = storages_.device;
  DeviceMap to_host = device.is_cpu() ? DeviceMap() : DeviceMap(id_of(device), kHostMemory);
  OutgoingMessage outgoing = codec_.pack(Writer(head).put(false), to, {}, payload, to_host);
  if (!outgoing.is_on_device()) return peers_.send(to, outgoing.view());
  send_queue_.send(
      to, std::move(outgoing),
      [&peers = peers_, to](const OutgoingMessage& ready) { peers.send(to, ready.view()); },
      [&peers = peers_, to, failed = head](const std::string& reason) mutable {
        const std::string& name = peers.self().name;
        const std::string text = concat("the device of worker '", name, "' has failed: ", reason);
        Failure{.message = text, .worker = name}.write(failed.put(true));
        peers.send(to, failed);
      });
}

/// The receiver waits for this, so it gets a failure if it gets no tensor.
void DriverSession::run_send(const Decoded& instruction) {
  Reader in = instruction.body;
  const auto to = in.get<PeerId>();
  Writer head = message(MessageType::kTensorTransfer);
  head.put(driver_).put(in.get<uint64_t>());
  if (!has_failed(instruction.header.epoch)) {
    try {
      return send(to, head, {.tensors = {storages_.read_tensor(in)}});
    } catch (const std::exception&) {
      fail_epoch(instruction.header.epoch, describe_current_error(instruction));
    }
  }
  failure_.write(head.put(true));
  peers_.send(to, head);
}

void DriverSession::run_receive(const Decoded& instruction) {
  Reader in = instruction.body;
  const uint32_t epoch = instruction.header.epoch;
  const auto from = in.get<PeerId>();
  MutexLock lock(mutex_);
  auto arrived = transfers_.extract(in.get<uint64_t>());
  lock.unlock();
  if (!arrived) return fail_epoch(epoch, peers_.loss(from, "an operation on a remote tensor"));
  if (auto* failure = std::get_if<Failure>(&arrived.mapped())) {
    return fail_epoch(epoch, std::move(*failure));
  }
  if (has_failed(epoch)) return;
  try {
    const Payload payload = codec_.open(std::get<IncomingMessage>(std::move(arrived.mapped())));
    storages_.read_tensor(in).copy_(storages_.on_device(payload.tensors.at(0)));
  } catch (const std::exception&) {
    fail_epoch(epoch, describe_current_error(instruction));
  }
}

/// A trace shows each stretch of operators under its item, and under the module whose parameter was
/// used last.
void DriverSession::enter_module(const InstructionHeader& header, std::string_view name) {
  const std::pair item(header.item, (header.flags & kInBackward) != 0);
  if (item != std::exchange(traced_item_, item)) end_spans();
  if (!name.empty() && name != module_) {
    module_ = name;
    module_span_.reset();
  }
  if (header.item && !item_span_) {
    item_span_.emplace(env_.timeline,
                       TracePoint{TracePoint::Kind::kModule, driver_, header.item.index + 1,
                                  item.second ? "backward" : "forward"});
  }
  if (!module_span_) {
    module_span_.emplace(env_.timeline, TracePoint{TracePoint::Kind::kModule, driver_, 0, module_});
  }
}

void DriverSession::end_spans() {
  module_span_.reset();
  item_span_.reset();
}

/// Keeps the exception's type, and adds where it happened to its text.
Failure DriverSession::describe_current_error(const Decoded& instruction) {
  const std::string& worker = peers_.self().name;
  std::string place = "a copy of a remote tensor";
  if (Reader in = instruction.body; instruction.header.opcode == Opcode::kRunOperator) {
    const std::string_view module = in.get_text();
    place = in.get_text();
    if (!module.empty()) place += concat(" of the module '", module, "'");
  }
  place = concat("in ", place, " on worker '", worker, "'");
  if (instruction.header.request == 0) place += ", which the driver had not waited for";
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
