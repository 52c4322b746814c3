#include "transport/stream/stripes/stripe_sender.h"

#include <algorithm>
#include <optional>

#include "base/text.h"
#include "os/socket.h"

namespace gradwire {
namespace {

using Interest = StripePool::Interest;

constexpr size_t kPieceBytes = 4 * kPacketBytes;
/// Less is not worth waking a thread at the receiver.
constexpr size_t kSmallestStriped = limits::kMiB;
/// Less is not worth waiting for the handshakes.
constexpr size_t kSmallestAwaitingStripes = 32 * limits::kMiB;
/// How many pieces a thread of the pool writes to one stripe before it turns to others.
constexpr int kPiecesPerTurn = 8;
/// The pause after stripes have stalled or could not be opened.
constexpr int kTicksAfterFailure = 30;

}  // namespace

struct StripeSender::Stripe {
  Stripe(uint64_t id, std::shared_ptr<Stream> connection, size_t window)
      : id(id), out(std::move(connection), window) {}

  const uint64_t id;
  /// For the thread that has set `is_busy`.
  OutgoingStripe out;
  std::atomic<int> quiet_ticks = 0;
  std::atomic<bool> has_pieces = false;
  std::atomic<bool> is_broken = false;

  // Guarded by StripeSender::mutex_.
  bool is_busy = false;
  /// Whether it waits for nothing but a piece.
  bool is_idle = false;
  /// How much the receiver had read when it ended the stripe.
  std::optional<uint64_t> final_position;
};

bool StripeSender::accepts(size_t bytes) {
  if (bytes < kSmallestStriped) return false;
  MutexLock lock(mutex_);
  if (is_closed_) return false;
  const size_t working = count_working();
  const size_t missing = pool_.stripes_per_link() - working;
  const bool dials = missing > 0 && !is_dialing_ && ticks_before_dialing_ == 0;
  if (dials) {
    is_dialing_ = true;
    dialing_ticks_ = 0;
    awaited_stripes_ = missing;
  }
  const bool is_worth_waiting =
      is_dialing_ && !is_unreachable_ && bytes >= kSmallestAwaitingStripes;
  lock.unlock();
  if (dials) host_.dial_stripes(missing);
  return working > 0 || is_worth_waiting;
}

void StripeSender::send(std::span<const Part> parts) {
  Pieces pieces;
  try {
    for (const auto& [blob, blob_size, offset, bytes] : parts) {
      for (size_t start = 0; start < bytes.size(); start += kPieceBytes) {
        const std::string_view piece = bytes.substr(start, kPieceBytes);
        pieces.push_back(std::make_shared<Piece>(
            PieceHeader{blob, blob_size, offset + start, piece.size()}, piece));
      }
    }
    {
      const MutexLock lock(mutex_);
      if (is_closed_) return;
      queue_.insert(queue_.end(), pieces.begin(), pieces.end());
    }
    reroute_if_stranded();
    write_or_copy(pieces);
  } catch (const std::exception& error) {
    host_.link()->close(concat(kCannotQueue, error.what()));
    for (const auto& piece : pieces) piece->drop();
  }
}

/// Writes from the front while a stripe has room, and copies from the back while it has none. So
/// the oldest pieces have the most time to be acknowledged, which saves their copies.
void StripeSender::write_or_copy(const Pieces& pieces) {
  std::shared_ptr<Stripe> own = acquire();
  wake_idle(own ? pieces.size() - 1 : pieces.size());
  Step last = Step::kNoRoom;
  try {
    bool may_step = true;
    for (size_t left = pieces.size(); left > 0;) {
      if (may_step && (own || (own = acquire()))) {
        last = step(*own);
        if (last == Step::kBroken) release(*std::exchange(own, nullptr), last);
        if (last == Step::kWrote && pieces.back()->is_queued) continue;
      }
      may_step = pieces[--left]->keep(pages_);
    }
  } catch (const std::exception&) {
    if (own) release(*own, Step::kNoRoom);
    throw;
  }
  if (own) release(*own, last);
}

std::shared_ptr<StripeSender::Stripe> StripeSender::acquire() {
  const MutexLock lock(mutex_);
  std::shared_ptr<Stripe> best;
  for (const auto& [id, stripe] : stripes_) {
    if (stripe->is_busy || stripe->is_broken) continue;
    if (!best || (stripe->is_idle && !best->is_idle)) best = stripe;
  }
  if (best) best->is_busy = true;
  return best;
}

void StripeSender::wake_idle(size_t count) {
  const MutexLock lock(mutex_);
  for (const auto& [id, stripe] : stripes_) {
    if (count == 0) return;
    if (stripe->is_busy || stripe->is_broken || !std::exchange(stripe->is_idle, false)) continue;
    pool_.arm(stripe->out.socket(), Interest::kRoom);
    --count;
  }
}

void StripeSender::serve(Stripe& stripe) {
  MutexLock lock(mutex_);
  if (std::exchange(stripe.is_busy, true)) return;
  const std::optional<uint64_t> final_position = stripe.final_position;
  lock.unlock();
  if (final_position) return retire(stripe, *final_position);
  Step last = Step::kWrote;
  for (int count = 0; count < kPiecesPerTurn && last == Step::kWrote; ++count) last = step(stripe);
  release(stripe, last);
}

StripeSender::Step StripeSender::step(Stripe& stripe) {
  if (stripe.is_broken) return Step::kBroken;
  try {
    return write_piece(stripe);
  } catch (const std::exception& error) {
    if (!is_broken_connection(error.what())) host_.link()->close(error.what());
    note_broken(stripe);
    return Step::kBroken;
  }
}

StripeSender::Step StripeSender::write_piece(Stripe& stripe) {
  OutgoingStripe& out = stripe.out;
  if (out.read_acknowledgements()) stripe.quiet_ticks = 0;
  stripe.has_pieces = out.has_pieces();
  if (!out.flush()) return Step::kNoRoom;
  if (out.is_window_full()) return Step::kWindowFull;
  {
    const MutexLock lock(mutex_);
    if (queue_.empty()) return Step::kNoPiece;
    if (!stripe.has_pieces.exchange(true)) stripe.quiet_ticks = 0;
    out.add(queue_.front());
    queue_.front()->is_queued = false;
    queue_.pop_front();
  }
  return out.flush() ? Step::kWrote : Step::kNoRoom;
}

void StripeSender::note_broken(Stripe& stripe) {
  if (stripe.is_broken.exchange(true)) return;
  shutdown_socket(stripe.out.socket());
  host_.send_record(RecordHeader::Kind::kEndStripe, bytes_of(StripeEnd{stripe.id, 0}), {});
  replace_broken();
}

/// A broken stripe's socket is always ready, so it is armed only once it can be retired.
void StripeSender::release(Stripe& stripe, Step last) {
  const MutexLock lock(mutex_);
  stripe.is_busy = stripe.is_idle = false;
  if (stripe.is_broken && !stripe.final_position) return;
  stripe.is_idle = (last == Step::kWrote || last == Step::kNoPiece) && queue_.empty();
  const Interest interest = last == Step::kWindowFull ? Interest::kInput : Interest::kRoom;
  pool_.arm(stripe.out.socket(), stripe.is_idle ? Interest::kNothing : interest);
}

void StripeSender::note_ended(const StripeEnd& end) {
  const MutexLock lock(mutex_);
  const auto found = stripes_.find(end.stripe);
  if (found == stripes_.end() || found->second->final_position) return;
  Stripe& stripe = *found->second;
  stripe.final_position = end.position;
  stripe.is_broken = true;
  shutdown_socket(stripe.out.socket());
  pool_.arm(stripe.out.socket(), Interest::kNothing);
}

void StripeSender::retire(Stripe& stripe, uint64_t position) {
  pool_.remove(stripe.out.socket());
  {
    const MutexLock lock(mutex_);
    stripes_.erase(stripe.id);
  }
  try {
    reroute(stripe.out.missing_at(position));
  } catch (const std::exception& error) {
    host_.link()->close(error.what());
  }
  replace_broken();
}

/// The queue may have counted on a stripe that has broken, and woken no other.
void StripeSender::replace_broken() {
  wake_idle(pool_.stripes_per_link());
  reroute_if_stranded();
}

void StripeSender::reroute_if_stranded() {
  try {
    MutexLock lock(mutex_);
    if ((is_dialing_ && !is_unreachable_) || count_working() > 0) return;
    const Pieces stranded(queue_.begin(), queue_.end());
    queue_.clear();
    lock.unlock();
    reroute(stranded);
  } catch (const std::exception& error) {
    host_.link()->close(concat(kCannotQueue, error.what()));
  }
}

void StripeSender::reroute(const Pieces& pieces) {
  for (const auto& piece : pieces) {
    piece->is_queued = false;
    Blob bytes = piece->take(pages_);
    if (bytes.size() == 0) continue;
    host_.send_record(RecordHeader::Kind::kPiece, bytes_of(piece->header()), std::move(bytes));
  }
}

void StripeSender::add(uint64_t id, std::shared_ptr<Stream> connection) {
  const auto stripe =
      std::make_shared<Stripe>(id, std::move(connection), kWindow / pool_.stripes_per_link());
  const MutexLock lock(mutex_);
  if (is_closed_) return;
  if (!pool_.add(stripe->out.socket(), [this, stripe, link = host_.link()] { serve(*stripe); }))
    return;
  stripes_[id] = stripe;
  --awaited_stripes_;
  pool_.arm(stripe->out.socket(), Interest::kRoom);
}

void StripeSender::note_dialed() {
  {
    const MutexLock lock(mutex_);
    is_dialing_ = false;
    is_unreachable_ = count_working() == 0;
    if (awaited_stripes_ > 0) ticks_before_dialing_ = kTicksAfterFailure;
  }
  reroute_if_stranded();
}

/// A connection can die without a word at either end, and nothing else would notice.
void StripeSender::tick() {
  MutexLock lock(mutex_);
  if (is_dialing_ && ++dialing_ticks_ >= kDialingTicks) is_unreachable_ = true;
  ticks_before_dialing_ = std::max(ticks_before_dialing_ - 1, 0);
  for (const auto& [id, stripe] : stripes_) {
    if (stripe->is_broken) continue;
    const bool has_pieces = stripe->has_pieces;
    if (++stripe->quiet_ticks >= (has_pieces ? kStalledTicks : kIdleTicks)) {
      if (has_pieces) ticks_before_dialing_ = kTicksAfterFailure;
      shutdown_socket(stripe->out.socket());
    } else if (has_pieces && !stripe->is_busy) {
      pool_.arm(stripe->out.socket(), Interest::kInputOrRoom);
    }
  }
  if (queue_.empty()) return;
  lock.unlock();
  reroute_if_stranded();
}

void StripeSender::close() {
  MutexLock lock(mutex_);
  is_closed_ = true;
  const auto stripes = std::exchange(stripes_, {});
  const auto queue = std::exchange(queue_, {});
  lock.unlock();
  for (const auto& piece : queue) piece->drop();
  for (const auto& [id, stripe] : stripes) {
    pool_.remove(stripe->out.socket());
    shutdown_socket(stripe->out.socket());
  }
}

size_t StripeSender::size() {
  const MutexLock lock(mutex_);
  return count_working();
}

size_t StripeSender::count_working() const {
  return std::ranges::count_if(stripes_, [](const auto& each) { return !each.second->is_broken; });
}

}  // namespace gradwire
