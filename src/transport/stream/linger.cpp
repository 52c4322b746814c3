#include "transport/stream/linger.h"

#include "os/socket.h"

namespace gradwire {
namespace {

constexpr Duration kLongestLinger = std::chrono::seconds(10);
constexpr Duration kLingerInterval = std::chrono::milliseconds(10);

/// The stream of a link that has ended, and the bytes that it has yet to carry.
struct ClosingStream {
  ClosingStream(std::shared_ptr<Stream> stream, FrameWriter writer)
      : stream(std::move(stream)), writer(std::move(writer)) {}
  ClosingStream(const ClosingStream&) = delete;
  ClosingStream& operator=(const ClosingStream&) = delete;
  ~ClosingStream() { shutdown_socket(stream->socket()); }

  /// Whether there is nothing more to wait for.
  bool drain() {
    if (has_peer_closed(stream->socket())) return true;
    FrameWriter::Progress progress = FrameWriter::Progress::kMore;
    while (progress == FrameWriter::Progress::kMore) progress = writer.write_some(*stream);
    // Closing a TCP socket that has unread input discards the output that is still in the kernel.
    return progress == FrameWriter::Progress::kDone &&
           (stream->rings_doorbell() || !has_unacknowledged_bytes(stream->socket()));
  }

  const std::shared_ptr<Stream> stream;
  FrameWriter writer;
  const TimePoint deadline = Clock::now() + kLongestLinger;
};

void keep_draining(EventLoop& loop, const std::shared_ptr<ClosingStream>& closing) {
  try {
    if (closing->drain() || Clock::now() > closing->deadline) return;
    loop.at(Clock::now() + kLingerInterval, [&loop, closing] { keep_draining(loop, closing); });
  } catch (const std::exception&) {
    // Ignore it: the peer sees the connection close, without the reason.
  }
}

}  // namespace

void drain_and_close(EventLoop& loop, std::shared_ptr<Stream> stream, FrameWriter writer) {
  stream->prepare_to_close();
  keep_draining(loop, std::make_shared<ClosingStream>(std::move(stream), std::move(writer)));
}

}  // namespace gradwire
