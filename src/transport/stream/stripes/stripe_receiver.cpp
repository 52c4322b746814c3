#include "transport/stream/stripes/stripe_receiver.h"

#include "base/spinner.h"
#include "os/socket.h"

namespace gradwire {
namespace {

using Interest = StripePool::Interest;

/// How much a thread reads from one stripe before it turns to others.
constexpr size_t kTurnBytes = 2 * limits::kMiB;
constexpr size_t kBytesPerAcknowledgement = 8 * kPacketBytes;

}  // namespace

struct StripeReceiver::Stripe {
  Stripe(uint64_t id, std::shared_ptr<Stream> connection)
      : id(id), connection(std::move(connection)) {}

  std::span<char> header_bytes() { return {reinterpret_cast<char*>(&header), sizeof header}; }

  const uint64_t id;
  const std::shared_ptr<Stream> connection;
  std::atomic<bool> is_tick_due = false;
  std::atomic<uint64_t> received = 0;
  std::atomic<uint64_t> acknowledged = 0;

  Mutex mutex;  // also orders the threads' calls of `arm`
  /// The thread that sets it has the fields below to itself.
  bool is_busy GUARDED_BY(mutex) = false;

  PieceHeader header{};
  bool is_in_piece = false;
  /// Where the next bytes go.
  std::span<char> target = header_bytes();
  std::string unsent_acknowledgement;
};

void StripeReceiver::add(uint64_t id, std::shared_ptr<Stream> connection) {
  const auto stripe = std::make_shared<Stripe>(id, std::move(connection));
  const MutexLock lock(mutex_);
  if (is_closed_ || stripes_.contains(id)) return;
  const int socket = stripe->connection->socket();
  if (!pool_.add(socket, [this, stripe, link = host_.link()] { serve(*stripe); })) return;
  stripes_[id] = stripe;
  pool_.arm(socket, Interest::kInputOrRoom);
}

void StripeReceiver::end(uint64_t id) {
  {
    const MutexLock lock(mutex_);
    if (const auto found = stripes_.find(id); found != stripes_.end()) {
      return shutdown_socket(found->second->connection->socket());
    }
  }
  host_.send_record(RecordHeader::Kind::kStripeEnded, bytes_of(StripeEnd{id, 0}), {});
}

void StripeReceiver::tick() {
  const MutexLock lock(mutex_);
  for (const auto& [id, stripe] : stripes_) {
    if (stripe->acknowledged == stripe->received) continue;
    stripe->is_tick_due = true;
    pool_.arm(stripe->connection->socket(), Interest::kInputOrRoom);
  }
}

void StripeReceiver::close() {
  MutexLock lock(mutex_);
  is_closed_ = true;
  const auto stripes = std::exchange(stripes_, {});
  lock.unlock();
  for (const auto& [id, stripe] : stripes) {
    pool_.remove(stripe->connection->socket());
    shutdown_socket(stripe->connection->socket());
  }
}

size_t StripeReceiver::size() {
  const MutexLock lock(mutex_);
  return stripes_.size();
}

/// A stripe that has ended stays busy.
void StripeReceiver::serve(Stripe& stripe) {
  if (const MutexLock lock(stripe.mutex); std::exchange(stripe.is_busy, true)) return;
  try {
    const bool has_more = read_pieces(stripe);
    const MutexLock lock(stripe.mutex);
    stripe.is_busy = false;
    // The stream may hold bytes that the socket no longer announces, whereas there is always room.
    pool_.arm(stripe.connection->socket(), has_more ? Interest::kInputOrRoom : Interest::kInput);
  } catch (const std::exception& error) {
    is_broken_connection(error.what()) ? retire(stripe) : host_.link()->close(error.what());
  }
}

/// Whether it stopped only because its turn was over.
bool StripeReceiver::read_pieces(Stripe& stripe) {
  TransferWait wait;
  for (const uint64_t stop_at = stripe.received + kTurnBytes; stripe.received < stop_at;) {
    const size_t size = stripe.connection->read(stripe.target);
    stripe.target = stripe.target.subspan(size);
    stripe.received += size;
    bytes_received_.fetch_add(size, std::memory_order_relaxed);
    if (stripe.target.empty()) advance(stripe);
    acknowledge(stripe);
    if (size == 0 && !(reassembly_.awaits_pieces() && wait.yield())) return false;
  }
  return true;
}

/// Called when `target` is full.
void StripeReceiver::advance(Stripe& stripe) {
  if (stripe.is_in_piece) {
    stripe.is_in_piece = false;
    stripe.target = stripe.header_bytes();
    if (reassembly_.finish(stripe.header)) host_.read();
  } else {
    stripe.target = reassembly_.begin(stripe.header);
    stripe.is_in_piece = true;
  }
}

/// What finds no room waits for the next bytes. The sender ends a stripe that stalls.
void StripeReceiver::acknowledge(Stripe& stripe) {
  std::string& unsent = stripe.unsent_acknowledgement;
  if (unsent.empty()) {
    const uint64_t received = stripe.received;
    if (received - stripe.acknowledged < kBytesPerAcknowledgement && !stripe.is_tick_due) return;
    stripe.is_tick_due = false;
    stripe.acknowledged = received;
    unsent = bytes_of(received);
  }
  unsent.erase(0, stripe.connection->write(unsent, {}));
}

/// The record goes first, so that it precedes the answer of an `end` that finds no stripe.
void StripeReceiver::retire(Stripe& stripe) {
  if (stripe.is_in_piece) reassembly_.abandon(stripe.header);
  host_.send_record(RecordHeader::Kind::kStripeEnded,
                    bytes_of(StripeEnd{stripe.id, stripe.received}), {});
  pool_.remove(stripe.connection->socket());
  const MutexLock lock(mutex_);
  stripes_.erase(stripe.id);
}

}  // namespace gradwire
