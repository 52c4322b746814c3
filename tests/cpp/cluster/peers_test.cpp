#include <gtest/gtest.h>

#include "simulation/link_end.h"
#include "simulation/sim_fixture.h"

namespace gradwire::simulation {
namespace {

/// A network whose peers disconnect at the first frame, before the sender takes its next step.
class ClosingNetwork final : public Network {
 public:
  bool stopped = false;

  std::string address() const override { return ""; }
  void start(PeerId /*self*/, std::string /*greeting*/, Listener& listener) override {
    listener_ = &listener;
  }
  std::shared_ptr<Link> connect(PeerId peer, const std::string& /*address*/) override {
    return std::make_shared<ClosingLink>(*listener_, peer);
  }
  Blob allocate(size_t size) override { return Blob::allocate(size); }
  void stop() override { stopped = true; }

 private:
  struct ClosingLink final : Link {
    ClosingLink(Listener& listener, PeerId peer) : listener(listener), peer(peer) {}
    void send(FrameView /*frame*/) override { listener.on_closed(peer, *this, "it hung up"); }
    void close(std::string /*reason*/) override {}
    uint64_t bytes_received() const override { return 0; }
    std::string_view kind() const override { return "tcp"; }

    Listener& listener;
    const PeerId peer;
  };

  Listener* listener_ = nullptr;
};

TEST(Stopping, APeerThatDisconnectsAtTheCloseMessageIsNotLostWhileOthersCouldBeToldSo) {
  SimFixture fixture(3, false, {});
  ClosingNetwork network;
  Peers peers(fixture.create(0).env(), network, {0, fixture.members}, Duration::zero());
  std::vector<PeerId> lost;
  peers.on_lost([&](PeerId id) {
    EXPECT_TRUE(network.stopped);
    lost.push_back(id);
  });
  peers.start();
  ASSERT_TRUE(peers.watch(1) && peers.watch(2));
  peers.stop();
  EXPECT_EQ(lost, (std::vector<PeerId>{0, 1, 2}));
}

TEST(Stopping, AShutdownIsTheReasonEvenIfAnotherLinkEndsBeforeTheCloseMessageIsRead) {
  SimFixture fixture(2, false, {});
  Peers& peers = fixture.start(0).peers;
  ASSERT_TRUE(fixture.start(1).peers.watch(0));
  fixture.settle();
  Network::Listener& listener = fixture.nodes[0].listener();
  const LinkEnd half_open(fixture.nodes[0], 1);
  listener.on_closed(1, half_open, "its connection closed");
  listener.on_frame(1, {message(MessageType::kClose).take(), {}});
  fixture.settle();
  ASSERT_TRUE(peers.is_lost(1));
  EXPECT_EQ(peers.end_reason(1), "it has shut down");
}

}  // namespace
}  // namespace gradwire::simulation
