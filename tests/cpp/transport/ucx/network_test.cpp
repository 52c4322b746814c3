#include <ATen/ops/arange.h>

#include <array>
#include <atomic>
#include <cstring>
#include <optional>
#include <utility>

#include "device/devices.h"
#include "device/staging.h"
#include "fake_accelerator/fake_accelerator.h"
#include "support/team.h"
#include "transport/endpoint.h"
#include "transport/ucx/messages.h"

namespace gradwire::test {
namespace {

using limits::kKiB;
using limits::kMiB;
using ucx::Fabric;

/// A device whose memory is the host's, so that real UCX can move it.
constexpr DeviceId kDevice = 20 << 8;
constexpr DeviceId kFullDevice = kDevice + 1;

/// Real UCX, with what passes through it counted, and faults on demand.
class InstrumentedFabric final : public Fabric {
 public:
  std::vector<std::string> warnings() const override { return real_->warnings(); }
  std::string machine() const override { return real_->machine(); }
  bool reaches(DeviceId device) const override { return has_devices || real_->reaches(device); }
  EventLoop& loop() override { return real_->loop(); }
  void disconnect(PeerId peer) override { real_->disconnect(peer); }
  void stop() override { real_->stop(); }

  void expect(PeerId peer, std::string machine, Addressed addressed) override {
    if (lacks_address) return loop().post([addressed] { addressed("", "no room"); });
    real_->expect(peer, std::move(machine), std::move(addressed));
  }

  void connect(PeerId peer, std::string address, Done failed) override {
    break_connection = failed;
    real_->connect(peer, std::move(address), std::move(failed));
  }

  void send(PeerId self, PeerId to, Piece piece, Done done) override {
    if (drops_sends) return;
    if (holds_completion) {
      done = [this, done](const std::string& /*error*/) {
        held_completion = done;
        completion_is_held.set();
      };
    }
    real_->send(self, to, count(piece), std::move(done));
  }

  void receive(PeerId from, Piece piece, Done done) override {
    last_landing = piece.bytes.data();
    real_->receive(from, count(piece), std::move(done));
  }

  std::atomic<bool> has_devices = false;
  std::atomic<bool> lacks_address = false;
  std::atomic<bool> drops_sends = false;
  std::atomic<bool> holds_completion = false;
  std::atomic<size_t> host_bytes = 0;  // both leave out the probes
  std::atomic<size_t> device_bytes = 0;
  std::atomic<const char*> last_landing = nullptr;
  Done break_connection;  // set before UCX is up
  Done held_completion;   // set before the next
  Event completion_is_held;

 private:
  Piece count(Piece piece) {
    if (piece.number != 0)
      (piece.device != kHostMemory ? device_bytes : host_bytes) += piece.bytes.size();
    return {piece.number, piece.bytes};
  }

  const std::unique_ptr<Fabric> real_ = Fabric::open("127.0.0.1");
};

Blob allocate_plainly(DeviceId device, size_t size) {
  if (device == kFullDevice) throw std::bad_alloc();
  Blob memory = Blob::allocate(size);
  char* data = memory.data();
  return {data, size, std::move(memory).release(), device};
}

class PlainSource final : public BlobSource {
 public:
  explicit PlainSource(size_t size) : bytes(pattern(size)), decoy_(size, '?') {}

  void read(const Take& take) override {
    take(std::string_view(bytes).substr(0, bytes.size() - 1));
    if (before_last_byte) before_last_byte();
    take({&bytes.back(), 1});
  }
  Blob snapshot() override {
    Blob copy = allocate_plainly(has_room ? kDevice : kFullDevice, bytes.size());
    std::memcpy(copy.data(), bytes.data(), bytes.size());
    return copy;
  }
  DeviceId device() const override { return kDevice; }
  DeviceId destination() const override { return target; }

  /// Overwrites the bytes afterwards.
  void send_by(Link& link) {
    const std::array<std::string_view, 1> blobs{decoy_};
    const std::array<BlobSource*, 1> sources{this};
    link.send({"from a device", blobs, sources});
    bytes.assign(bytes.size(), 'x');
  }

  std::string bytes;
  bool has_room = true;
  DeviceId target = kDevice;
  std::function<void()> before_last_byte;

 private:
  const std::string decoy_;
};

/// A worker's network, with UCX behind an InstrumentedFabric.
struct Side {
  Side(PeerId self, std::string_view kind, Duration timeout,
       AllocateOnDevice allocate = allocate_plainly,
       InstrumentedFabric* made = new InstrumentedFabric)
      : tap(*made),
        end(self, kind, std::unique_ptr<Fabric>(made), {timeout, nullptr, allocate, timeout}) {}

  InstrumentedFabric& tap;
  Endpoint end;
};

class UcxLinks : public testing::Test {
 protected:
  static constexpr size_t kSize = 5 * kMiB + 3;

  void SetUp() override {
    if (!Fabric::is_built()) GTEST_SKIP() << "gradwire was built without UCX";
  }

  void make(std::string_view kind = "tcp", Duration timeout = kWaitLimit) {
    a.emplace(0, kind, timeout);
    b.emplace(1, kind, timeout);
  }

  void connect() {
    link = a->end.network.connect(1, b->end.network.address());
    ASSERT_TRUE(happens(b->end.linked));
    ASSERT_TRUE(ucx_comes_up(*link) && ucx_comes_up(*b->end.accepted));
  }

  void connect_with_devices(std::string_view kind = "tcp") {
    make(kind);
    a->tap.has_devices = b->tap.has_devices = true;
    connect();
  }

  /// Where the bytes have landed.
  DeviceId carry(PlainSource& source) {
    source.send_by(*link);
    const Frame frame = b->end.next();
    EXPECT_TRUE(frame.blobs.at(0).view() == pattern(kSize));
    return frame.blobs.at(0).device();
  }

  void expect_to_carry(Link& from, Endpoint& to) {
    send(from, "large", {pattern(kSize)});
    EXPECT_TRUE(to.next().blobs.at(0).view() == pattern(kSize));
  }

  const UcxTransports transports{"tcp"};
  std::optional<Side> a;
  std::optional<Side> b;
  std::shared_ptr<Link> link;
};

TEST_F(UcxLinks, GiveUcxTheLargeBlobsAndNothingElse) {
  make();
  connect();
  const uint64_t before = b->end.accepted->bytes_received();
  send(*link, "mixed", {"small", pattern(kSize), pattern(128 * kKiB - 1), pattern(128 * kKiB)});
  EXPECT_EQ(b->end.next().blobs.size(), 4);
  EXPECT_EQ(a->tap.host_bytes, kSize + 128 * kKiB);
  EXPECT_EQ(b->tap.host_bytes, kSize + 128 * kKiB);
  EXPECT_TRUE(eventually([&] { return b->end.accepted->bytes_received() > before + kSize; }));
  EXPECT_LT(b->end.accepted->bytes_received(), before + kSize + 257 * kKiB);
  EXPECT_TRUE(a->end.warnings().empty());
}

TEST_F(UcxLinks, LeaveHostMemoryToASharedMemoryLinkButNotDeviceMemory) {
  connect_with_devices("shm");
  expect_to_carry(*link, b->end);
  PlainSource source(kSize);
  EXPECT_EQ(carry(source), kDevice);
  EXPECT_EQ(a->tap.host_bytes, 0);
  EXPECT_EQ(a->tap.device_bytes, kSize);
}

TEST_F(UcxLinks, WorkWhenBothEndsDialAtOnce) {
  make();
  link = a->end.network.connect(1, b->end.network.address());
  const std::shared_ptr<Link> back = b->end.network.connect(0, a->end.network.address());
  ASSERT_TRUE(ucx_comes_up(*link) && ucx_comes_up(*back));
  expect_to_carry(*link, b->end);
  expect_to_carry(*back, a->end);
  EXPECT_EQ(a->tap.host_bytes, 2 * kSize);
}

TEST_F(UcxLinks, SayOnceThatAPeerHasNoUcxWhoeverDialed) {
  for (const bool ucx_dials : {true, false}) {
    Side with(0, "tcp", kWaitLimit);
    Endpoint without(1, "tcp");
    Endpoint& dialer = ucx_dials ? with.end : without;
    Endpoint& acceptor = ucx_dials ? without : with.end;
    const auto dialed = dialer.network.connect(ucx_dials ? 1 : 0, acceptor.network.address());
    for (int round = 0; round < 2; ++round) {
      expect_to_carry(*dialed, acceptor);
      expect_to_carry(*acceptor.accepted, dialer);
    }
    EXPECT_TRUE(eventually([&] { return !with.end.warnings().empty(); }));
    EXPECT_EQ(with.end.warnings(),
              std::vector<std::string>{"large tensors for worker 1 take the ordinary link instead "
                                       "of UCX: that worker does not use UCX"});
  }
}

TEST_F(UcxLinks, FallBackWhenNoProbeGetsThrough) {
  a.emplace(0, "tcp", std::chrono::milliseconds(50));
  b.emplace(1, "tcp", kWaitLimit);  // so that the reason is a's own
  a->tap.drops_sends = true;
  link = a->end.network.connect(1, b->end.network.address());
  expect_to_carry(*link, b->end);
  ASSERT_TRUE(eventually([&] { return !a->end.warnings().empty(); }));
  EXPECT_NE(a->end.warnings().front().find("nothing moved"), std::string::npos);
  expect_to_carry(*link, b->end);
  expect_to_carry(*b->end.accepted, a->end);
  EXPECT_EQ(link->kind(), "tcp");
}

TEST_F(UcxLinks, FallBackAtBothEndsWhenOneCannotMakeAUcpWorker) {
  make();
  b->tap.lacks_address = true;
  link = a->end.network.connect(1, b->end.network.address());
  expect_to_carry(*link, b->end);
  expect_to_carry(*b->end.accepted, a->end);
  for (Endpoint* end : {&a->end, &b->end}) {
    ASSERT_TRUE(eventually([&] { return !end->warnings().empty(); }));
    EXPECT_TRUE(end->warnings().front().ends_with("no room"));
  }
  EXPECT_EQ(link->kind(), "tcp");
}

TEST_F(UcxLinks, FallBackAtBothEndsWhenAnIdleConnectionBreaks) {
  make();
  connect();
  a->tap.break_connection("a cable is out");
  ASSERT_TRUE(eventually([&] { return b->end.accepted->kind() == "tcp"; }));
  expect_to_carry(*link, b->end);
  expect_to_carry(*b->end.accepted, a->end);
  EXPECT_EQ(a->tap.host_bytes, 0);
  ASSERT_TRUE(eventually([&] { return !a->end.warnings().empty(); }));
  EXPECT_TRUE(a->end.warnings().front().ends_with("a cable is out"));
}

TEST_F(UcxLinks, FinishASetUpThatHasBegunBeforeTheyStop) {
  make();
  link = a->end.network.connect(1, b->end.network.address());
  send(*link, "after the hello");
  ASSERT_EQ(b->end.next().head, "after the hello");
  b->end.network.prepare_to_stop();
  EXPECT_EQ(b->end.accepted->kind(), "tcp+ucx");
}

TEST_F(UcxLinks, BeginNoSetUpWhenTheyAreAboutToStop) {
  make();
  b->end.network.prepare_to_stop();
  link = a->end.network.connect(1, b->end.network.address());
  expect_to_carry(*link, b->end);
  ASSERT_TRUE(eventually([&] { return !a->end.warnings().empty(); }));
  EXPECT_TRUE(a->end.warnings().front().ends_with("is shutting down"));
  EXPECT_EQ(b->tap.last_landing, nullptr);
}

TEST_F(UcxLinks, CloseWhenATransferStallsThoughTheLinkLives) {
  make("tcp", std::chrono::seconds(3));
  connect();
  a->tap.drops_sends = true;
  send(*link, "large", {pattern(kSize)});
  ASSERT_TRUE(happens(a->end.closed) && happens(b->end.closed));
  EXPECT_NE((a->end.close_reason + b->end.close_reason).find("a transfer by UCX failed"),
            std::string::npos);
}

TEST_F(UcxLinks, DeliverNothingUntilTheSenderConfirmsTheTransfer) {
  make();
  connect();
  const uint64_t before = b->end.accepted->bytes_received();
  a->tap.holds_completion = true;
  send(*link, "large", {pattern(kMiB)});
  ASSERT_TRUE(happens(a->tap.completion_is_held));
  ASSERT_TRUE(eventually([&] { return b->end.accepted->bytes_received() > before + kMiB; }));
  send(*link, "small");
  EXPECT_EQ(b->end.next().head, "small");
  a->tap.loop().post([&] { std::exchange(a->tap.held_completion, nullptr)(""); });
  EXPECT_EQ(b->end.next().head, "large");
}

TEST_F(UcxLinks, NeverReuseMemoryThatALostSenderCouldStillWriteTo) {
  make();
  connect();
  const char* probe = b->tap.last_landing;
  a->tap.drops_sends = true;
  send(*link, "large", {pattern(kMiB)});
  ASSERT_TRUE(eventually([&] { return b->tap.last_landing != probe; }));
  link->close("enough");
  ASSERT_TRUE(happens(b->end.closed));
  b->tap.stop();
  std::array<Blob, 4> later;
  for (Blob& blob : later) {
    blob = b->end.network.allocate(kMiB);
    EXPECT_NE(static_cast<const void*>(blob.data()), b->tap.last_landing.load());
  }
}

TEST_F(UcxLinks, MoveDeviceMemoryAsItWasAtTheSendWithNoStopOnTheHost) {
  connect_with_devices();
  PlainSource source(kSize);
  EXPECT_EQ(carry(source), kDevice);
  EXPECT_EQ(a->tap.device_bytes + b->tap.device_bytes, 2 * kSize);
  EXPECT_EQ(a->tap.host_bytes + b->tap.host_bytes, 0);
  EXPECT_TRUE(a->end.warnings().empty());
}

TEST_F(UcxLinks, MoveATensorFromOneTestDeviceStraightIntoAnother) {
  fake_register();
  a.emplace(0, "tcp", kWaitLimit, allocate_on_device);
  b.emplace(1, "tcp", kWaitLimit, allocate_on_device);
  a->tap.has_devices = b->tap.has_devices = true;
  connect();
  const c10::Device target(c10::kPrivateUse1, 1);
  const at::Tensor values = at::arange(700'001, at::kFloat);
  const at::Tensor sent = values.to(c10::Device(c10::kPrivateUse1, 0));
  ASSERT_TRUE(sent.cpu().equal(values));  // a source's producer has ended

  DeviceSource source(sent, values.nbytes(), id_of(target));
  const std::string decoy(values.nbytes(), '?');
  const std::array<std::string_view, 1> blobs{decoy};
  const std::array<BlobSource*, 1> sources{&source};
  link->send({"a tensor", blobs, sources});
  ASSERT_EQ(sent.zero_().cpu().sum().item<float>(), 0);

  Blob blob = std::move(b->end.next().blobs.at(0));
  const void* landing = blob.data();
  const at::Tensor got = place_on_device(std::move(blob), target, at::kFloat, values.sizes(), {1});
  EXPECT_EQ(got.data_ptr(), landing);
  EXPECT_TRUE(got.cpu().equal(values));
  EXPECT_EQ(a->tap.host_bytes + b->tap.host_bytes, 0);
}

TEST_F(UcxLinks, PassThroughTheHostWhenADeviceIsFull) {
  connect_with_devices();
  PlainSource source(kSize);
  source.has_room = false;
  source.target = kFullDevice;
  EXPECT_EQ(carry(source), kHostMemory);
  EXPECT_EQ(a->tap.host_bytes, kSize);
}

TEST_F(UcxLinks, SaySoAndStageInPiecesWhenUcxCannotReachADevice) {
  make();
  connect();
  const uint64_t before = b->end.accepted->bytes_received();
  PlainSource source(kSize);
  source.before_last_byte = [&] {
    EXPECT_TRUE(eventually([&] { return b->end.accepted->bytes_received() > before + 4 * kMiB; }));
  };
  EXPECT_EQ(carry(source), kHostMemory);
  EXPECT_EQ(a->tap.host_bytes, kSize);
  for (Endpoint* end : {&a->end, &b->end}) {
    ASSERT_EQ(end->warnings().size(), 1);
    EXPECT_NE(end->warnings().front().find("built with CUDA"), std::string::npos);
  }
}

TEST_F(UcxLinks, AreSwitchedOnByAWorkersOption) {
  Team team({"a", "b"}, {.transport = Transport::kTcp, .encrypt = false, .ucx = true});
  team[1].define("echo", [](const std::string& text) { return text; });
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(team[0].call<std::string>("b", "echo", pattern(kSize)) == pattern(kSize));
    EXPECT_TRUE(eventually([&] { return team.link_kind(0, 1) == "tcp+ucx"; }));
  }
}

TEST(UcxOption, IsRefusedWithEncryption) {
  EXPECT_TRUE(throws<Error>("ucx needs encrypt=False", [] { Worker("a", {.ucx = true}).join(); }));
}

}  // namespace
}  // namespace gradwire::test
