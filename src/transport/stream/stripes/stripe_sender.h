#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "transport/stream/stripes/outgoing_stripe.h"
#include "transport/stream/stripes/stripe_host.h"
#include "transport/stream/stripes/stripe_pool.h"

namespace gradwire {

/// A link's outgoing stripes, and the queue of pieces that they share. The thread that sends writes
/// to one stripe, and the pool's threads to the others. Thread-safe.
///
/// What a stripe did not deliver goes over the link's own stream, once the receiver has said how
/// much it read. So does the queue, when no stripe is left.
class StripeSender {
 public:
  /// The most bytes that wait for an acknowledgement, apart from one piece for each stripe.
  static constexpr size_t kWindow = size_t{16} << 20;
  /// A stripe is ended after so many ticks without an acknowledgement, if it holds pieces or not.
  static constexpr int kStalledTicks = 5;
  static constexpr int kIdleTicks = 30;
  /// The longest that pieces wait for the first stripe.
  static constexpr int kDialingTicks = 3;

  /// Some bytes of the blob with that number, from `offset` on.
  struct Part {
    uint64_t blob;
    uint64_t blob_size;
    uint64_t offset;
    std::string_view bytes;
  };

  StripeSender(StripeHost& host, StripePool& pool, PagePool& pages)
      : host_(host), pool_(pool), pages_(pages) {}

  /// Whether a frame with so many bytes in large blobs should take the stripes. Has them dialed.
  bool accepts(size_t bytes);
  /// Returns when all of `parts` is acknowledged or copied, and never waits for the peer.
  void send(std::span<const Part> parts);

  /// The receiver has ended a stripe.
  void note_ended(const StripeEnd& end);

  /// These four are for the I/O thread.
  void add(uint64_t id, std::shared_ptr<Stream> connection);
  void note_dialed();
  /// Once a second.
  void tick();
  void close();

  /// How many stripes work.
  size_t size();

 private:
  struct Stripe;
  using Pieces = std::vector<std::shared_ptr<Piece>>;
  enum class Step : uint8_t { kWrote, kNoPiece, kNoRoom, kWindowFull, kBroken };

  void write_or_copy(const Pieces& pieces);
  std::shared_ptr<Stripe> acquire();
  void wake_idle(size_t count);
  void serve(Stripe& stripe);
  Step step(Stripe& stripe);
  Step write_piece(Stripe& stripe);
  void note_broken(Stripe& stripe);
  void release(Stripe& stripe, Step last);
  void retire(Stripe& stripe, uint64_t position);
  void replace_broken();
  void reroute_if_stranded();
  void reroute(const Pieces& pieces);
  size_t count_working() const REQUIRES(mutex_);

  StripeHost& host_;
  StripePool& pool_;
  PagePool& pages_;

  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Stripe>> stripes_ GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<Piece>> queue_ GUARDED_BY(mutex_);
  bool is_dialing_ GUARDED_BY(mutex_) = false;
  int dialing_ticks_ GUARDED_BY(mutex_) = 0;
  /// Whether dialing has brought no stripe, the last time or for too long. Then nothing waits for
  /// it.
  bool is_unreachable_ GUARDED_BY(mutex_) = false;
  size_t awaited_stripes_ GUARDED_BY(mutex_) = 0;
  int ticks_before_dialing_ GUARDED_BY(mutex_) = 0;
  bool is_closed_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
