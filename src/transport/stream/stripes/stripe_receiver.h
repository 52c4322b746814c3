#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "transport/stream/stream.h"
#include "transport/stream/stripes/reassembly.h"
#include "transport/stream/stripes/stripe_host.h"
#include "transport/stream/stripes/stripe_pool.h"

namespace gradwire {

/// A link's incoming stripes. The pool's threads read each piece straight into its blob. When a
/// stripe ends, the sender is told how much of it was read. Thread-safe.
class StripeReceiver {
 public:
  StripeReceiver(StripeHost& host, StripePool& pool, Reassembly& reassembly)
      : host_(host), pool_(pool), reassembly_(reassembly) {}

  /// These four are for the I/O thread.
  void add(uint64_t id, std::shared_ptr<Stream> connection);
  /// The sender has given the stripe up. It gets an answer even if the stripe is not known.
  void end(uint64_t id);
  /// Once a second.
  void tick();
  void close();

  size_t size();
  uint64_t bytes_received() const { return bytes_received_.load(std::memory_order_relaxed); }

 private:
  struct Stripe;

  void serve(Stripe& stripe);
  bool read_pieces(Stripe& stripe);
  void advance(Stripe& stripe);
  static void acknowledge(Stripe& stripe);
  void retire(Stripe& stripe);

  StripeHost& host_;
  StripePool& pool_;
  Reassembly& reassembly_;
  std::atomic<uint64_t> bytes_received_ = 0;

  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Stripe>> stripes_ GUARDED_BY(mutex_);
  bool is_closed_ GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire
