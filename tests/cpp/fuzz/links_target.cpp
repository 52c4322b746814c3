// What a link reads before a message: addresses, hellos, frames, ring counters, block
// announcements.
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "fuzz/target.h"
#include "os/descriptor_passing.h"
#include "os/socket.h"
#include "transport/connection/handshake.h"
#include "transport/connection/socket_network.h"
#include "transport/shm/shm_stream.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"

namespace gradwire::fuzz {
namespace {

enum class Subject : uint8_t { kAddress, kHello, kStream, kSharedMemory };

/// What the other end of a shared-memory link does next.
enum class PeerAction : uint8_t {
  kRead,
  kSendBytes,
  kWriteBlock,
  kTrim,
  kAnnounce,
  kOverwriteIncomingRing,
  kOverwriteOutgoingRing,
  kWrite,
  kShutDown,
};
enum class PassedDescriptor : uint8_t { kNothing, kMemory, kSocket };

/// Covers a ring's counters, and the first of its bytes.
constexpr size_t kRingStart = 1024;
constexpr std::string_view kBlob = "a blob";
constexpr size_t kMostBlockBytes = 16 * limits::kKiB;

template <class Message>
void check_round_trip(std::string_view bytes) {
  const std::string encoded = Message::decode(bytes).encode();
  require(Message::decode(encoded).encode() == encoded, "decoding undoes encoding");
}

/// Gives back what was written to it, at most `step` bytes at a time.
struct LoopbackStream final : Stream {
  size_t read(std::span<char> into) override {
    const size_t size = bytes.copy(into.data(), std::min(into.size(), step), position);
    position += size;
    return size;
  }
  size_t write(std::string_view first, std::string_view second) override {
    bytes.append(first).append(second);
    return first.size() + second.size();
  }
  std::string_view kind() const override { return "loopback"; }
  int socket() const override { return -1; }

  std::string bytes;
  size_t step = 1;
  size_t position = 0;
};

void read_frames(FrameReader& reader, Stream& stream, std::vector<Frame>& frames) {
  while (auto frame = reader.next(stream, UINT64_MAX)) {
    for (const Blob& blob : frame->blobs) touch(blob.view());
    frames.push_back(std::move(*frame));
  }
  for (const auto& [kind, entry] : reader.take_resends()) {
    if (kind == RecordHeader::Kind::kResend)
      touch(stream.reclaim_block(entry.place, entry.size).view());
  }
}

void read_stream(Reader in) {
  LoopbackStream loopback;
  loopback.step = in.get<uint8_t>() + 1;
  loopback.bytes = in.rest();
  const auto pages = std::make_shared<PagePool>();
  Reassembly reassembly(*pages);
  FrameReader reader(*pages, reassembly);
  std::vector<Frame> frames;
  read_frames(reader, loopback, frames);
  require(reader.bytes_read() == loopback.bytes.size(),
          "a reader takes all that it does not refuse");
  size_t delivered = 0;
  for (const Frame& frame : frames) {
    delivered += frame.head.size();
    for (const Blob& blob : frame.blobs) delivered += blob.size();
  }
  require(delivered <= loopback.bytes.size(), "a frame holds only bytes that were sent");
}

/// A ring's memory, made once because that is slow.
struct RingMemory {
  Descriptor descriptor = Ring::create_memory();
  Mapping mapping = Mapping::shared(descriptor);

  Ring fresh_ring() const {
    std::memset(mapping.data(), 0, kRingStart);
    return Ring(descriptor);
  }
  void overwrite(Reader& in) const {
    const auto word = in.get<uint8_t>() % (kRingStart / sizeof(uint64_t));
    reinterpret_cast<uint64_t*>(mapping.data())[word] = in.get<uint64_t>();
  }
};

std::vector<Descriptor> socket_pair() {
  return Descriptor::open_many([] {
    std::vector<int> ends(2);
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) == 0,
            "descriptors do not leak");
    return ends;
  });
}

void announce(int socket, Reader& in) {
  const std::string_view bytes = in.get_text();
  const auto enclosure = in.get_enum(PassedDescriptor::kSocket);
  Descriptor enclosed;
  if (enclosure == PassedDescriptor::kMemory) {
    enclosed = create_shared_memory(in.get<uint16_t>() % kMostBlockBytes);
  } else if (enclosure == PassedDescriptor::kSocket) {
    enclosed = std::move(socket_pair()[0]);
  }
  const std::array numbers{enclosed.get()};
  send_descriptors(socket, bytes, std::span(numbers).first(enclosed ? 1 : 0));
}

void read_shared_memory(Reader in) {
  static const RingMemory incoming;
  static const RingMemory outgoing;
  static const Doorbell doorbell;
  std::vector<Descriptor> sockets = socket_pair();
  const int far_socket = sockets[1].get();
  Ring far_ring = incoming.fresh_ring();
  ShmBlockWriter far_writer(far_socket);
  ShmStream stream(std::move(sockets[0]), outgoing.fresh_ring(), Ring(incoming.descriptor),
                   Doorbell(Descriptor::open([] { return dup(doorbell.memory()); }),
                            Descriptor::open([] { return dup(doorbell.signal()); })),
                   0);
  const auto pages = std::make_shared<PagePool>();
  Reassembly reassembly(*pages);
  FrameReader reader(*pages, reassembly);
  std::vector<Frame> frames;

  while (!in.at_end()) {
    switch (in.get_enum(PeerAction::kShutDown)) {
      case PeerAction::kRead:
        frames.clear();
        if (in.get<bool>()) stream.notice_readable();
        read_frames(reader, stream, frames);
        break;
      case PeerAction::kSendBytes:
        far_ring.write(in.get_text());
        break;
      case PeerAction::kWriteBlock:
        far_writer.write_block(in.get_text());
        break;
      case PeerAction::kTrim:
        far_writer.trim();
        break;
      case PeerAction::kAnnounce:
        announce(far_socket, in);
        break;
      case PeerAction::kOverwriteIncomingRing:
        incoming.overwrite(in);
        break;
      case PeerAction::kOverwriteOutgoingRing:
        outgoing.overwrite(in);
        break;
      case PeerAction::kWrite: {
        static const std::string filler(limits::kMiB, 'x');
        stream.write("head", std::string_view(filler).substr(0, in.get<uint8_t>() * 4099));
        break;
      }
      case PeerAction::kShutDown:
        shutdown_socket(far_socket);
        break;
    }
  }
}

void run(std::string_view input) {
  Reader in(input);
  switch (in.get_enum(Subject::kSharedMemory)) {
    case Subject::kAddress:
      return check_round_trip<SocketNetwork::Address>(in.rest());
    case Subject::kHello:
      return check_round_trip<Hello>(in.rest());
    case Subject::kStream:
      return read_stream(in);
    case Subject::kSharedMemory:
      return read_shared_memory(in);
  }
}

/// Two frames, the first with a blob in each of `places`.
std::string frames_with(const std::vector<uint64_t>& places) {
  const std::vector<std::string_view> blobs(places.size(), kBlob);
  FrameWriter writer;
  writer.add({"first", blobs}, places);
  writer.add({"second"}, {});
  LoopbackStream loopback;
  while (writer.write_some(loopback) != FrameWriter::Progress::kDone) {
  }
  return loopback.bytes;
}

/// A record of that kind, with one blob.
std::string record_of(RecordHeader::Kind kind, std::string_view head) {
  const std::vector<std::string_view> blobs{kBlob};
  FrameWriter writer;
  writer.add({head, blobs}, std::array{BlobEntry::kChunked}, kind);
  LoopbackStream loopback;
  writer.write_some(loopback);
  return loopback.bytes;
}

std::vector<std::string> seeds() {
  constexpr uint64_t kInline = BlobEntry::kInline;
  constexpr uint64_t kChunked = BlobEntry::kChunked;
  const auto about = [](Subject subject) { return std::move(Writer().put(subject)); };
  std::vector<std::string> seeds{
      about(Subject::kAddress).take() + SocketNetwork::Address{"::1", 1, "token", true}.encode(),
      about(Subject::kHello).take() + Hello{3, "token", Medium::kLocal, true, "greeting"}.encode(),
  };
  const std::string piece = record_of(RecordHeader::Kind::kPiece,
                                      bytes_of(PieceHeader{0, kBlob.size(), 0, kBlob.size()}));
  for (const std::string& frames :
       {frames_with({BlobEntry::kStriped}) + piece, frames_with({}), frames_with({kInline}),
        frames_with({kChunked, kInline, kChunked})}) {
    seeds.push_back(about(Subject::kStream).put(uint8_t{6}).take() + frames);
    Writer actions = about(Subject::kSharedMemory);
    seeds.push_back(
        actions.put(PeerAction::kSendBytes).put(frames).put(PeerAction::kRead).put(true).take());
  }

  Writer written = about(Subject::kSharedMemory);
  written.put(PeerAction::kWriteBlock)
      .put("a blob")
      .put(PeerAction::kSendBytes)
      .put(frames_with({1, kInline}));
  written.put(PeerAction::kRead).put(false).put(PeerAction::kRead).put(false);
  seeds.push_back(written.put(PeerAction::kTrim)
                      .put(PeerAction::kTrim)
                      .put(PeerAction::kRead)
                      .put(true)
                      .take());

  Writer announced = about(Subject::kSharedMemory);
  announced.put(PeerAction::kAnnounce).put(Writer().put(int64_t{7}).view());
  announced.put(PassedDescriptor::kMemory).put(uint16_t{4096});
  announced.put(PeerAction::kSendBytes).put(frames_with({7})).put(PeerAction::kRead).put(true);
  seeds.push_back(announced.put(PeerAction::kShutDown).take());

  Writer resent = about(Subject::kSharedMemory);
  resent.put(PeerAction::kAnnounce)
      .put(Writer().put(int64_t{7}).view())
      .put(PassedDescriptor::kNothing);
  resent.put(PeerAction::kSendBytes)
      .put(frames_with({7}))
      .put(PeerAction::kSendBytes)
      .put(record_of(RecordHeader::Kind::kResend, bytes_of(BlobEntry{kBlob.size(), 7})));
  seeds.push_back(resent.put(PeerAction::kRead).put(true).take());

  Writer counters = about(Subject::kSharedMemory);
  for (const PeerAction action :
       {PeerAction::kOverwriteIncomingRing, PeerAction::kOverwriteOutgoingRing}) {
    counters.put(action).put(uint8_t{0}).put(uint64_t{0});
    counters.put(action).put(uint8_t{16}).put(uint64_t{0});
  }
  seeds.push_back(
      counters.put(PeerAction::kWrite).put(uint8_t{200}).put(PeerAction::kRead).put(true).take());
  return seeds;
}

const Target kLinks("links", run, seeds);

}  // namespace
}  // namespace gradwire::fuzz
