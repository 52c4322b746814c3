#include "remote_tensor/tensor_client.h"

#include <c10/util/ScopeExit.h>

#include "base/text.h"
#include "remote_tensor/pipeline_item.h"

namespace gradwire {
namespace {

constexpr Duration kFlushDelay = std::chrono::milliseconds(5);

struct SeenEpoch {
  uint64_t client = 0;
  uint32_t epoch = 0;
};
thread_local SeenEpoch seen_epoch;
std::atomic<uint64_t> clients_made = 0;

}  // namespace

TensorClient::TensorClient(const Environment& env, Peers& peers, const MessageCodec& codec)
    : env_(env), peers_(peers), codec_(codec), serial_(++clients_made) {
  peers.handle(MessageType::kInstructionReply, [this](PeerId from, Reader& in, Frame& frame) {
    const auto request = in.get<uint64_t>();
    if (in.get<bool>()) {
      Failure failure = Failure::read(in);
      if (const auto reply = take_request(from, request)) reply->fail(std::move(failure));
    } else {
      IncomingMessage incoming = codec_.receive(from, in, frame);
      if (const auto reply = take_request(from, request)) reply->succeed(std::move(incoming));
    }
  });
  peers.handle(MessageType::kEpochFailure, [this](PeerId, Reader& in, Frame&) {
    const auto epoch = in.get<uint32_t>();
    end_epoch(epoch, Failure::read(in));
  });
  peers.on_lost([this](PeerId lost) { on_lost(lost); });
}

InstructionStream& TensorClient::stream_to(PeerId owner) {
  env_.refuse_if_inherited();
  peers_.watch(owner);
  const MutexLock lock(mutex_);
  InstructionStream& stream = streams_.try_emplace(owner, *this, owner).first->second;
  if (peers_.is_lost(owner)) stream.lost_ = true;
  return stream;
}

uint32_t TensorClient::epoch_of_this_thread() {
  return seen_epoch.epoch;
}

void TensorClient::check() {
  env_.refuse_if_inherited();
  const SeenEpoch before = std::exchange(seen_epoch, {serial_, epoch_});
  if (before.client != serial_ || before.epoch == seen_epoch.epoch) return;
  MutexLock lock(mutex_);
  const Failure failure = failure_;
  const std::shared_ptr<UnobservedError> unobserved = std::move(unobserved_);
  lock.unlock();
  if (unobserved) unobserved->mark_observed();
  env_.embedder.raise(failure);
}

std::map<PeerId, Duration> TensorClient::synchronize() {
  std::map<PeerId, Duration> busy;
  for (InstructionStream* stream : streams()) {
    if (!stream->lost_) busy[stream->owner] = stream->synchronize();
  }
  check();
  return busy;
}

size_t TensorClient::add_barrier() {
  check();
  size_t owners = 0;
  for (InstructionStream* stream : streams()) {
    if (stream->lost_) continue;
    stream->append(Instruction(Opcode::kSynchronize));
    ++owners;
  }
  return owners;
}

Failure TensorClient::loss_of(PeerId owner) {
  Failure loss = peers_.loss(owner, "an operation on a remote tensor");
  if (peers_.is_stopping()) {
    loss.message = concat("This tensor was on worker '", loss.worker,
                          "', whose job has ended. Save a split model, and take the values that "
                          "you need with item(), tolist() or numpy(), before leaving the job");
  }
  return loss;
}

void TensorClient::raise_loss(PeerId owner) {
  env_.embedder.raise(loss_of(owner));
  std::abort();  // `raise` is virtual, and so not known to throw
}

void TensorClient::send(PeerId owner, uint64_t number, const Payload& batch) {
  try {
    Writer head = message(MessageType::kInstructions);
    head.put(number);
    peers_.send(owner, codec_.pack(std::move(head), owner, {}, batch).view());
  } catch (const std::exception& error) {
    // Other owners may wait for a tensor from this batch, and only a loss ends their wait.
    const std::string reason = concat("its instructions could not be sent: ", error.what());
    peers_.disconnect(owner, reason);
    if (owner != peers_.self().id) return;
    // A worker has no link to itself, and the others cannot lose it as an owner alone.
    for (InstructionStream* stream : streams()) peers_.disconnect(stream->owner, reason);
    on_lost(owner);
  }
}

Payload TensorClient::await_reply(PeerId owner, c10::function_ref<void(uint64_t)> send_request) {
  const uint64_t request = next_number_++;
  const auto reply = std::make_shared<Promise<IncomingMessage>>();
  {
    const MutexLock lock(mutex_);
    if (streams_.at(owner).lost_) {
      reply->fail(loss_of(owner));
    } else {
      requests_.emplace(request, PendingReply{owner, reply});
    }
  }
  {
    const auto forget = c10::make_scope_exit([&] { take_request(owner, request); });
    send_request(request);
    for (InstructionStream* stream : streams()) stream->flush();  // the others work meanwhile
    if (PipelineItem* item = PipelineItem::current()) {
      item->wait({reply, &reply->done()});
    } else {
      env_.scheduler.wait(reply->done(), kNever);
    }
  }
  if (reply->failure()) {
    check();
    env_.embedder.raise(*reply->failure());
  }
  return codec_.open(std::move(reply->value()));
}

std::shared_ptr<Promise<IncomingMessage>> TensorClient::take_request(PeerId owner,
                                                                     uint64_t request) {
  const MutexLock lock(mutex_);
  const auto found = requests_.find(request);
  if (found == requests_.end() || found->second.owner != owner) return nullptr;
  return std::move(requests_.extract(found).mapped().reply);
}

void TensorClient::flush_soon() {
  if (flush_due_.load(std::memory_order_relaxed) || flush_due_.exchange(true)) return;
  env_.scheduler.at(env_.scheduler.now() + kFlushDelay, [this] {
    env_.scheduler.post(Lane::kPrompt, [this] {
      flush_due_ = false;
      for (InstructionStream* stream : streams()) stream->flush();
    });
  });
}

std::vector<InstructionStream*> TensorClient::streams() {
  std::vector<InstructionStream*> all;
  const MutexLock lock(mutex_);
  all.reserve(streams_.size());
  for (auto& [owner, stream] : streams_) all.push_back(&stream);
  return all;
}

void TensorClient::end_epoch(uint32_t epoch, Failure failure) {
  std::shared_ptr<UnobservedError> earlier;  // logs once the lock is released
  const MutexLock lock(mutex_);
  if (epoch != epoch_ || peers_.is_stopping()) return;
  earlier = std::exchange(unobserved_, std::make_shared<UnobservedError>());
  unobserved_->hold(env_, "an operation on a remote tensor", failure.message);
  failure_ = std::move(failure);
  ++epoch_;
}

void TensorClient::on_lost(PeerId lost) {
  std::vector<std::shared_ptr<Promise<IncomingMessage>>> replies;
  std::shared_ptr<UnobservedError> unobserved;
  {
    const MutexLock lock(mutex_);
    if (lost == peers_.self().id) unobserved = std::move(unobserved_);
    const auto stream = streams_.find(lost);
    if (stream == streams_.end()) return;
    stream->second.lost_ = true;
    for (const auto& [request, pending] : requests_) {
      if (pending.owner == lost) replies.push_back(pending.reply);
    }
  }
  for (const auto& reply : replies) reply->fail(loss_of(lost));
}

}  // namespace gradwire
