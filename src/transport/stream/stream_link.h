#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "base/fair_mutex.h"
#include "base/mutex.h"
#include "os/event_loop.h"
#include "transport/link.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"
#include "transport/stream/socket_set.h"
#include "transport/stream/stripes/stripe_receiver.h"
#include "transport/stream/stripes/stripe_sender.h"

namespace gradwire {

/// A Link over any Stream. Senders write on their own threads, and whichever thread notices
/// incoming bytes first reads them; the I/O thread only picks up what they leave. Over TCP, large
/// blobs take stripes.
class StreamLink final : public Link,
                         public std::enable_shared_from_this<StreamLink>,
                         private StripeHost {
 public:
  /// The link's network. Its methods have the rules of Network::Listener.
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void deliver(StreamLink& link, Frame frame) = 0;
    virtual void remove(StreamLink& link, const std::string& reason) = 0;
    /// On the I/O thread. See StripeHost.
    virtual void dial_stripes(StreamLink& link, size_t count) = 0;
  };

  StreamLink(PeerId peer, Owner& owner, EventLoop& loop, SocketSet& sockets, PagePool& pages,
             StripePool& stripe_pool)
      : peer_(peer),
        owner_(owner),
        loop_(loop),
        sockets_(sockets),
        pages_(pages),
        reassembly_(pages),
        stripe_sender_(*this, stripe_pool, pages),
        stripe_receiver_(*this, stripe_pool, reassembly_),
        reader_(std::in_place, pages, reassembly_) {}

  void send(FrameView frame) override;
  void close(std::string reason) override;
  uint64_t bytes_received() const override {
    return bytes_read_.load() + stripe_receiver_.bytes_received();
  }
  std::string_view kind() const override;
  PeerId peer() const { return peer_; }
  StripeSender& stripe_sender() { return stripe_sender_; }
  StripeReceiver& stripe_receiver() { return stripe_receiver_; }

  /// Delivers what has arrived. Thread-safe.
  void read() override;
  /// Reads, and writes what was waiting for room. Thread-safe.
  void service();
  /// Only writes. Thread-safe.
  void write_backlog();
  bool is_closing() const { return closing_; }

  /// These are for the I/O thread.
  void attach(std::shared_ptr<Stream> stream);
  /// Stops watching the stream's socket, which is about to be replaced.
  void suspend();
  /// Watches the new one.
  void resume();
  /// Once a second.
  void tick();
  /// Ends the link, and tells the peer why, but not the owner. Reads may still be under way, but
  /// none starts.
  void detach();

 private:
  std::shared_ptr<Link> link() override { return shared_from_this(); }
  void send_record(RecordHeader::Kind kind, std::string_view head, Blob blob) override;
  void dial_stripes(size_t count) override;

  std::shared_ptr<Stream> stream() const;
  template <class Add>
  bool queue_and_write(const Add& add);
  void send_from_sources(FrameView frame);
  std::vector<uint64_t> place_blobs(FrameView frame);
  std::vector<StripeSender::Part> number_striped(FrameView frame, std::span<const uint64_t> places)
      REQUIRES(write_mutex_);
  void give_up_writing(const std::exception& error) REQUIRES(write_mutex_);
  void stop_writing() REQUIRES(write_mutex_);
  void write_or_copy(FrameWriter::Chunks chunks) REQUIRES(write_mutex_);
  FrameWriter::Progress write_some() REQUIRES(write_mutex_);
  void await_room();
  void read_some(uint64_t stop_at);
  void follow_transfer(Stream& source, uint64_t stop_at);
  void resend(Stream& stream, const FrameReader::Resend& due);
  void note_stripe_end(const FrameReader::StripeNotice& notice);
  void watch_readable();
  bool note_close(std::string reason);
  void note_peers_reason(std::string reason);
  std::string close_reason() const;

  const PeerId peer_;
  Owner& owner_;
  EventLoop& loop_;
  SocketSet& sockets_;
  PagePool& pages_;
  Reassembly reassembly_;
  StripeSender stripe_sender_;
  StripeReceiver stripe_receiver_;
  /// From the stream alone.
  std::atomic<uint64_t> bytes_read_ = 0;
  std::atomic<bool> closing_ = false;
  /// The stream has refused a write, so the rest of its input may tell why.
  std::atomic<bool> write_failed_ = false;
  std::atomic<bool> backlog_ = false;

  /// The I/O thread's. A socket in `sockets_` has one only while it lacks room, since a watch wakes
  /// that thread for all that arrives.
  std::optional<EventLoop::Watch> watch_;

  /// Held only briefly, so that reading never waits for writing.
  mutable Mutex stream_mutex_;
  std::shared_ptr<Stream> stream_ GUARDED_BY(stream_mutex_);
  std::string close_reason_ GUARDED_BY(stream_mutex_);

  FairMutex write_mutex_;  // taken before `stream_mutex_`
  FrameWriter writer_ GUARDED_BY(write_mutex_);
  std::shared_ptr<Stream> written_stream_ GUARDED_BY(write_mutex_);
  uint64_t striped_count_ GUARDED_BY(write_mutex_) = 0;
  bool writable_ GUARDED_BY(write_mutex_) = true;
  bool write_posted_ GUARDED_BY(write_mutex_) = false;
  bool awaiting_room_ GUARDED_BY(write_mutex_) = false;

  /// Whoever raises this from 0 reads, until it is 0 again.
  std::atomic<uint32_t> read_requests_ = 0;
  std::atomic<bool> read_posted_ = false;
  std::optional<FrameReader> reader_;  // empty once the link has ended
};

}  // namespace gradwire
