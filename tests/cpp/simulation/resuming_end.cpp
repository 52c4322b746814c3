#include "simulation/resuming_end.h"

namespace gradwire::simulation {
namespace {

/// So small that a reset often falls inside a record.
constexpr size_t kSegmentBytes = 100;
constexpr size_t kWindow = 64 * limits::kKiB;

class ConnectionEnd final : public Stream {
 public:
  ConnectionEnd(std::shared_ptr<Connection> connection, int side, ResumingEnd::Transmit transmit)
      : connection_(std::move(connection)), side_(side), transmit_(std::move(transmit)) {}

  size_t read(std::span<char> into) override {
    std::string& bytes = connection_->arrived[side_];
    if (bytes.empty()) check();
    const size_t size = bytes.copy(into.data(), into.size());
    bytes.erase(0, size);
    return size;
  }

  size_t write(std::string_view first, std::string_view /*second*/) override {
    check();
    first = first.substr(0, std::max(kSegmentBytes, first.size() / 2));
    transmit_([connection = connection_, to = 1 - side_, bytes = std::string(first)] {
      if (!connection->is_reset) connection->arrived[to] += bytes;
    });
    return first.size();
  }

  std::string_view kind() const override { return "tcp"; }
  int socket() const override { return -1; }

 private:
  void check() const {
    if (connection_->is_reset) throw IoError("its connection broke");
  }

  const std::shared_ptr<Connection> connection_;
  const int side_;
  const ResumingEnd::Transmit transmit_;
};

}  // namespace

ResumingEnd::ResumingEnd(const std::shared_ptr<Connection>& connection, int side, Transmit transmit)
    : side_(side),
      transmit_(std::move(transmit)),
      stream_(end_of(connection), {[](const std::string&) {}, [] {}}, kWindow) {}

std::shared_ptr<Stream> ResumingEnd::end_of(const std::shared_ptr<Connection>& connection) {
  return std::make_shared<ConnectionEnd>(connection, side_, transmit_);
}

void ResumingEnd::resume(const std::shared_ptr<Connection>& connection) {
  stream_.resume(end_of(connection));
  write();
}

void ResumingEnd::send(FrameView frame) {
  std::vector<uint64_t> places;
  for (const std::string_view blob : frame.blobs) {
    places.push_back(blob.empty() ? BlobEntry::kInline : BlobEntry::kChunked);
  }
  for (const auto& chunk : writer_.add(frame, places)) {
    chunk->copy = Blob::allocate(chunk->bytes.size());
    chunk->bytes.copy(chunk->copy.data(), chunk->copy.size());
    chunk->bytes = chunk->copy.view();
  }
  write();
}

std::optional<Frame> ResumingEnd::next() {
  std::optional<Frame> frame = reader_.next(stream_, UINT64_MAX);
  if (!frame) write();
  return frame;
}

void ResumingEnd::write() {
  while (writer_.write_some(stream_) == FrameWriter::Progress::kMore) {
  }
}

}  // namespace gradwire::simulation
