#pragma once

#include <memory>
#include <string_view>

#include "transport/link.h"
#include "transport/stream/record.h"

namespace gradwire {

/// What stripes need from their link. They call it on any thread.
///
/// A stripe is an extra connection that carries pieces of large blobs one way, so that several
/// cores can encrypt and decrypt them. A link works without stripes, and loses nothing with one.
class StripeHost {
 public:
  virtual ~StripeHost() = default;

  virtual std::shared_ptr<Link> link() = 0;
  /// Queues a record for the link's own stream. `blob` may be empty.
  virtual void send_record(RecordHeader::Kind kind, std::string_view head, Blob blob) = 0;
  /// Delivers the frames that have become whole.
  virtual void read() = 0;
  /// Later calls StripeSender::add up to `count` times, and then StripeSender::note_dialed.
  virtual void dial_stripes(size_t count) = 0;
};

}  // namespace gradwire
