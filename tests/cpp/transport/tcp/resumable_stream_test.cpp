#include "transport/tcp/resumable_stream.h"

#include <random>

#include "transport/endpoint.h"

namespace gradwire::test {
namespace {

/// A simulated connection that takes and gives random amounts. A reset loses what is under way.
struct Wire {
  std::mt19937& random;
  std::array<std::string, 2> under_way = {};
  std::array<bool, 2> is_reset = {};
};

class WireEnd final : public Stream {
 public:
  WireEnd(std::shared_ptr<Wire> wire, int side) : wire_(std::move(wire)), side_(side) {}

  size_t read(std::span<char> into) override {
    std::string& bytes = wire_->under_way[1 - side_];
    if (bytes.empty()) check();
    const size_t size = bytes.copy(into.data(), some_of(into.size()));
    bytes.erase(0, size);
    return size;
  }

  size_t write(std::string_view first, std::string_view /*second*/) override {
    check();
    first = first.substr(0, some_of(first.size()));
    if (!wire_->is_reset[1 - side_]) wire_->under_way[side_] += first;
    return first.size();
  }

  std::string_view kind() const override { return "tcp"; }
  int socket() const override { return -1; }

 private:
  void check() const {
    if (wire_->is_reset[side_]) throw IoError("its connection broke");
  }
  size_t some_of(size_t size) const {
    return std::min<size_t>(size, wire_->random() % (wire_->random() % 2 == 0 ? 9 : 3000));
  }

  const std::shared_ptr<Wire> wire_;
  const int side_;
};

/// One end of a link. It writes only when the stream has said that it can, as a StreamLink does.
struct ResumingPeer {
  static constexpr size_t kWindow = 8000;

  ResumingPeer(const std::shared_ptr<Wire>& wire, int side)
      : sent(pattern(200'000, side)),
        stream(std::make_shared<WireEnd>(wire, side),
               {[this](const std::string&) { ++breaks; }, [this] { may_write = true; }}, kWindow) {}

  void write(size_t most) {
    if (!may_write) return;
    const std::string_view next = std::string_view(sent).substr(written, most);
    const size_t size = next.empty() ? 0 : stream.write(next.substr(0, 1), next.substr(1));
    written += size;
    if (size == 0 && (!next.empty() || !stream.flush())) may_write = stream.waits_for_socket();
  }

  void read(size_t most) {
    std::string piece(most, '?');
    received.append(piece, 0, stream.read(piece));
  }

  const std::string sent;
  size_t written = 0;
  std::string received;
  int breaks = 0;
  bool may_write = true;
  ResumableStream stream;
};

TEST(ResumableStream, LosesAndRepeatsNoByteWhateverIsReset) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    auto wire = std::make_shared<Wire>(random);
    std::array<ResumingPeer, 2> peers{ResumingPeer(wire, 0), ResumingPeer(wire, 1)};
    std::array<bool, 2> has_resumed{true, true};
    int resets = 0;
    const auto is_done = [&](int side) { return peers[side].received == peers[1 - side].sent; };
    for (int step = 0; !is_done(0) || !is_done(1); ++step) {
      ASSERT_LT(step, 1'000'000) << "it hangs with the seed " << seed;
      const int side = static_cast<int>(random() % 2);
      ResumingPeer& peer = peers[side];
      const size_t amount = 1 + (random() % 2000);
      if (random() % 150 == 0) {
        // The other end may never hear of it.
        for (std::string& bytes : wire->under_way) bytes.resize(random() % (bytes.size() + 1));
        wire->is_reset[side] = true;
        wire->is_reset[1 - side] = random() % 2 == 0;
        wire = std::make_shared<Wire>(random);
        has_resumed = {false, false};
        ++resets;
      } else if (!has_resumed[side] && random() % 5 == 0) {
        peer.stream.resume(std::make_shared<WireEnd>(wire, side));
        has_resumed[side] = peer.may_write = true;
      } else {
        random() % 2 == 0 ? peer.write(amount) : peer.read(amount);
      }
      ASSERT_LE(peer.breaks, resets);
    }
    EXPECT_GT(resets, 0);
  }
}

TEST(ResumableStream, KeepsNoMoreThanItsWindowForAPeerThatDoesNotRead) {
  std::mt19937 random(1);
  ResumingPeer peer(std::make_shared<Wire>(random), 0);
  while (peer.may_write) peer.write(100);
  EXPECT_GE(peer.stream.kept_bytes(), ResumingPeer::kWindow);
  EXPECT_LT(peer.stream.kept_bytes(), ResumingPeer::kWindow + 200);
}

TEST(ResumableStream, RefusesAnAcknowledgementOfWhatItNeverSent) {
  std::mt19937 random(1);
  const auto wire = std::make_shared<Wire>(random);
  ResumingPeer peer(wire, 0);
  wire->under_way[1] = Writer().put(uint64_t{0}).put(uint32_t{0}).put(uint64_t{1}).take();
  EXPECT_TRUE(throws<ProtocolError>("never sent", [&] {
    while (!wire->under_way[1].empty()) peer.read(1);
  }));
}

}  // namespace
}  // namespace gradwire::test
