#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"
#include "transport/tcp/resumable_stream.h"

namespace gradwire::simulation {

/// A simulated TCP connection. A reset loses what has not arrived.
struct Connection {
  std::array<std::string, 2> arrived;  // by the side that reads it
  bool is_reset = false;
};

/// The real encoding and resuming of one end of a TCP link, over simulated connections.
class ResumingEnd {
 public:
  /// Runs the job when bytes that are sent now arrive, and then has the other end read.
  using Transmit = std::function<void(Job)>;

  ResumingEnd(const std::shared_ptr<Connection>& connection, int side, Transmit transmit);

  void resume(const std::shared_ptr<Connection>& connection);
  void send(FrameView frame);
  /// The next frame that has arrived whole.
  std::optional<Frame> next();

 private:
  std::shared_ptr<Stream> end_of(const std::shared_ptr<Connection>& connection);
  void write();

  const int side_;
  const Transmit transmit_;
  const std::shared_ptr<PagePool> pages_ = std::make_shared<PagePool>();
  Reassembly reassembly_{*pages_};
  ResumableStream stream_;
  FrameWriter writer_;
  FrameReader reader_{*pages_, reassembly_};
};

}  // namespace gradwire::simulation
