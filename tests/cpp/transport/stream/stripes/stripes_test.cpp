#include <random>

#include "support/sockets.h"
#include "transport/endpoint.h"
#include "transport/piecewise_source.h"

namespace gradwire::test {
namespace {

constexpr size_t kStripes = 4;

/// One end of a connection. `before` runs ahead of each read and write, and limits its size.
class TappedStream final : public Stream {
 public:
  enum class Action : bool { kRead, kWrite };
  using Tap = std::function<size_t(Action, size_t size)>;

  TappedStream(Descriptor socket, Tap before)
      : socket_(std::move(socket)), before_(std::move(before)) {}

  size_t read(std::span<char> into) override {
    return socket_.read(into.first(limit(Action::kRead, into.size())));
  }
  size_t write(std::string_view first, std::string_view second) override {
    const size_t size = limit(Action::kWrite, first.size() + second.size());
    first = first.substr(0, size);
    return size == 0 ? first.size() + second.size()  // as a proxy that has lost its other side
                     : socket_.write(first, second.substr(0, size - first.size()));
  }
  std::string_view kind() const override { return "tcp"; }
  int socket() const override { return socket_.socket(); }

 private:
  size_t limit(Action action, size_t size) { return before_ ? before_(action, size) : size; }

  SocketStream socket_;
  const Tap before_;
};

using Action = TappedStream::Action;

/// A worker's links, over pairs of sockets. Its stripes have the taps that a test gives them.
class StripedWorker final : private StreamLink::Owner {
 public:
  StripedWorker() {
    on_loop([&] { sockets_.start(loop_); });
  }
  StripedWorker(const StripedWorker&) = delete;
  StripedWorker& operator=(const StripedWorker&) = delete;
  ~StripedWorker() override = default;

  /// All must stop before one is destroyed.
  void stop() {
    loop_.stop([&] {
      sockets_.stop();
      for (const auto& [link, far] : far_ends_) link->detach();
    });
    pool.stop();
  }

  /// Returns this worker's end, and the other's.
  std::array<std::shared_ptr<StreamLink>, 2> link_with(StripedWorker& other) {
    std::array links{make_link(), other.make_link()};
    std::vector<Descriptor> ends = socket_pair();
    attach(links[0], std::move(ends[0]), {&other, links[1]});
    other.attach(links[1], std::move(ends[1]), {this, links[0]});
    return links;
  }

  void on_loop(const Job& job) {
    const auto done = std::make_shared<Event>();
    loop_.post([&job, done] {
      job();
      done->set();
    });
    ASSERT_TRUE(happens(*done));
  }

  size_t frames() {
    const MutexLock lock(mutex_);
    return frames_.size();
  }
  /// Whether `count` frames come, each of which has the blob that its head is the seed of.
  testing::AssertionResult receives(size_t count) {
    if (!eventually([&] { return frames() >= count || is_closed; }) || is_closed) {
      return testing::AssertionFailure() << "only " << frames() << " came";
    }
    const MutexLock lock(mutex_);
    std::set<std::string> heads;
    for (const Frame& frame : std::exchange(frames_, {})) {
      const Blob& blob = frame.blobs.at(0);
      if (blob.view() != pattern(blob.size(), std::stoul(frame.head))) {
        return testing::AssertionFailure() << "frame " << frame.head << " has other bytes";
      }
      if (!heads.insert(frame.head).second || heads.size() > count) {
        return testing::AssertionFailure() << "frame " << frame.head << " is one too many";
      }
    }
    return testing::AssertionSuccess();
  }

  StripePool pool{{kStripes, 2 * kStripes}};
  /// These give the taps of a new outgoing stripe's two ends.
  std::function<TappedStream::Tap()> sender_tap = [] { return nullptr; };
  std::function<TappedStream::Tap()> receiver_tap = [] { return nullptr; };
  std::atomic<bool> can_dial = true;
  std::atomic<bool> gets_no_answer = false;
  std::atomic<uint64_t> stripes_dialed = 0;
  std::atomic<bool> is_closed = false;

 private:
  struct FarEnd {
    StripedWorker* worker;
    std::shared_ptr<StreamLink> link;
  };

  std::shared_ptr<StreamLink> make_link() {
    return std::make_shared<StreamLink>(0, static_cast<Owner&>(*this), loop_, sockets_, *pages_,
                                        pool);
  }

  void attach(const std::shared_ptr<StreamLink>& link, Descriptor socket, const FarEnd& far) {
    on_loop([&] {
      far_ends_[link.get()] = far;
      link->attach(std::make_shared<SocketStream>(std::move(socket)));
    });
  }

  void dial_stripes(StreamLink& link, size_t count) override {
    if (gets_no_answer) return;
    for (; count > 0 && can_dial; --count) {
      const uint64_t id = ++stripes_dialed;
      std::vector<Descriptor> ends = socket_pair();
      const FarEnd& far = far_ends_.at(&link);
      const auto incoming = std::make_shared<TappedStream>(std::move(ends[1]), receiver_tap());
      far.worker->loop_.post([=] { far.link->stripe_receiver().add(id, incoming); });
      link.stripe_sender().add(id,
                               std::make_shared<TappedStream>(std::move(ends[0]), sender_tap()));
    }
    link.stripe_sender().note_dialed();
  }
  void deliver(StreamLink& /*link*/, Frame frame) override {
    const MutexLock lock(mutex_);
    frames_.push_back(std::move(frame));
  }
  void remove(StreamLink& /*link*/, const std::string& /*reason*/) override { is_closed = true; }

  const std::shared_ptr<PagePool> pages_ = std::make_shared<PagePool>();
  SocketSet sockets_;
  std::map<StreamLink*, FarEnd> far_ends_;  // the I/O thread's
  Mutex mutex_;
  std::vector<Frame> frames_ GUARDED_BY(mutex_);
  EventLoop loop_;
};

/// Holds each of `count` stripes in its first `action` on a piece, until all are in theirs.
class Meeting {
 public:
  explicit Meeting(size_t count) : absent_(count) {}

  std::function<TappedStream::Tap()> taps(Action action) {
    return [this, action] {
      return [this, action, has_come = false](Action now, size_t size) mutable {
        if (now == action && size > sizeof(PieceHeader) && !std::exchange(has_come, true)) {
          if (--absent_ == 0) is_complete.set();
          EXPECT_TRUE(happens(is_complete));
        }
        return size;
      };
    };
  }

  Event is_complete;

 private:
  std::atomic<size_t> absent_;
};

class Stripes : public testing::Test {
 protected:
  void TearDown() override {
    for (StripedWorker* worker : {&near, &far, &third}) worker->stop();
  }

  /// Spoils the blob as soon as it may.
  static void send_blob(Link& on, size_t seed, size_t size = 4 * limits::kMiB) {
    std::string bytes = pattern(size, seed);
    send(on, std::to_string(seed), {bytes});
    std::ranges::fill(bytes, 0);
  }

  static void open_stripes(StreamLink& on) {
    on.stripe_sender().accepts(limits::kMiB);
    ASSERT_TRUE(eventually([&] { return on.stripe_sender().size() == kStripes; }));
  }

  void tick(int count = 1) {
    for (; count > 0; --count) {
      near.on_loop([&] { link->tick(); });
      far.on_loop([&] { links[1]->tick(); });
    }
  }

  std::optional<Meeting> meeting;
  StripedWorker near;
  StripedWorker far;
  StripedWorker third;
  const std::array<std::shared_ptr<StreamLink>, 2> links = near.link_with(far);
  const std::shared_ptr<StreamLink> link = links[0];
};

TEST_F(Stripes, OneBlobIsWrittenByAsManyThreadsAtOnce) {
  near.sender_tap = meeting.emplace(kStripes).taps(Action::kWrite);
  open_stripes(*link);
  send_blob(*link, 1);
  EXPECT_TRUE(far.receives(1));
  EXPECT_TRUE(meeting->is_complete.is_set());
}

TEST_F(Stripes, BothDirectionsOfALinkAreReadAtOnce) {
  near.receiver_tap = far.receiver_tap = meeting.emplace(2 * kStripes).taps(Action::kRead);
  for (const auto& end : links) open_stripes(*end);
  for (const auto& end : links) send_blob(*end, 1, 16 * limits::kMiB);
  EXPECT_TRUE(far.receives(1) && near.receives(1));
  EXPECT_TRUE(meeting->is_complete.is_set());
}

TEST_F(Stripes, AWorkerReadsFromDifferentPeersAtOnce) {
  near.receiver_tap = third.receiver_tap = meeting.emplace(2 * kStripes).taps(Action::kRead);
  const auto other = third.link_with(far)[0];
  open_stripes(*link);
  open_stripes(*other);
  send_blob(*link, 1, 16 * limits::kMiB);
  send_blob(*other, 2, 16 * limits::kMiB);
  EXPECT_TRUE(far.receives(2));
  EXPECT_TRUE(meeting->is_complete.is_set());
}

TEST_F(Stripes, ASmallFrameDoesNotWaitForThem) {
  // This thread is the last to come.
  near.receiver_tap = meeting.emplace(kStripes + 1).taps(Action::kRead);
  open_stripes(*link);
  send_blob(*link, 1);
  send_blob(*link, 2, limits::kKiB);
  EXPECT_TRUE(far.receives(1));
  meeting->is_complete.set();
  EXPECT_TRUE(far.receives(1));
}

TEST_F(Stripes, NoByteIsLostOrRepeatedWhereverTheyBreak) {
  std::mt19937 random(1);
  std::atomic<int> breaks = 0;
  near.sender_tap = near.receiver_tap = [&]() -> TappedStream::Tap {
    return [&, calls_left = random() % 200, most = 1 + random() % 200'000](Action,
                                                                           size_t size) mutable {
      if (calls_left-- > 0) return std::min<size_t>(size, most);
      ++breaks;
      throw IoError("its connection broke");
    };
  };
  constexpr size_t kThreads = 3;
  constexpr size_t kRounds = 30;
  for (size_t round = 0; round < kRounds; ++round) {
    std::array<std::jthread, kThreads> threads;
    for (size_t seed = 0; seed < kThreads; ++seed) {
      threads.at(seed) =
          std::jthread(send_blob, std::ref(*link), seed, limits::kMiB + (round * 77'777));
    }
    ASSERT_TRUE(far.receives(kThreads));
  }
  EXPECT_GT(breaks, kStripes);
  near.stop();  // before what its taps use
  far.stop();
}

TEST_F(Stripes, APieceThatFindsOneBrokenTakesAnother) {
  const auto breaks_next = std::make_shared<std::atomic<bool>>(false);
  near.sender_tap = [=, sender = std::this_thread::get_id()] {
    return [=](Action, size_t size) {
      if (std::this_thread::get_id() != sender || !breaks_next->exchange(false)) return size;
      throw IoError("its connection broke");
    };
  };
  open_stripes(*link);
  // The source's last piece is sent by itself.
  PiecewiseSource source(pattern((2 * PiecewiseSource::kPiece) + 1, 1));
  size_t pieces_left = 2;
  source.between_pieces = [&] {
    const uint64_t sent = (3 - pieces_left) * PiecewiseSource::kPiece;
    EXPECT_TRUE(eventually([&] { return links[1]->bytes_received() > sent; }));
    *breaks_next = --pieces_left == 0;
  };
  link->send({"1", std::array{source.view()}, std::array<BlobSource*, 1>{&source}});
  EXPECT_TRUE(far.receives(1));
}

TEST_F(Stripes, OneThatSwallowsBytesIsEndedAndItsPiecesStillArrive) {
  const auto swallowed = std::make_shared<std::atomic<size_t>>(0);
  near.sender_tap = [=] {
    return [=](Action action, size_t size) {
      if (action == Action::kRead) return size;
      *swallowed += size;
      return size_t{0};
    };
  };
  open_stripes(*link);
  send_blob(*link, 1, 2 * StripeSender::kWindow);
  ASSERT_TRUE(eventually([&] { return *swallowed >= StripeSender::kWindow; }));
  tick(StripeSender::kStalledTicks - 1);
  EXPECT_EQ(far.frames(), 0);
  tick();
  EXPECT_TRUE(far.receives(1));
  EXPECT_LT(*swallowed, StripeSender::kWindow + (kStripes * 256 * limits::kKiB));

  send_blob(*link, 2);
  EXPECT_TRUE(far.receives(1));
  EXPECT_EQ(near.stripes_dialed, kStripes);
}

TEST_F(Stripes, IdleOnesCloseAtBothEndsAndOpenAgain) {
  open_stripes(*link);
  tick(StripeSender::kIdleTicks - 1);
  EXPECT_EQ(link->stripe_sender().size(), kStripes);
  tick();
  EXPECT_TRUE(eventually([&] { return near.pool.size() + far.pool.size() == 0; }));
  open_stripes(*link);
  send_blob(*link, 1);
  EXPECT_TRUE(far.receives(1));
}

TEST_F(Stripes, AHugeBlobWaitsForThem) {
  const auto carried = std::make_shared<std::atomic<size_t>>(0);
  near.sender_tap = [=] {
    return [=](Action action, size_t size) {
      if (action == Action::kWrite) ++*carried;
      return size;
    };
  };
  send_blob(*link, 1, 32 * limits::kMiB);
  EXPECT_TRUE(far.receives(1));
  EXPECT_GT(*carried, 0);
}

TEST_F(Stripes, AHugeBlobArrivesIfNoneCanBeOpened) {
  near.can_dial = false;
  send_blob(*link, 1, 32 * limits::kMiB);
  EXPECT_TRUE(far.receives(1));
  EXPECT_FALSE(link->stripe_sender().accepts(limits::kGiB));
}

TEST_F(Stripes, AHugeBlobDoesNotWaitLongForThem) {
  near.gets_no_answer = true;
  send_blob(*link, 1, 32 * limits::kMiB);
  tick(StripeSender::kDialingTicks);
  EXPECT_TRUE(far.receives(1));
  EXPECT_FALSE(link->stripe_sender().accepts(limits::kGiB));
}

TEST_F(Stripes, OneThatBringsNonsenseClosesItsLink) {
  near.receiver_tap = [] {
    return [](Action, size_t) -> size_t { throw IoError("TLS failed: bad record mac"); };
  };
  link->stripe_sender().accepts(limits::kMiB);
  EXPECT_TRUE(eventually([&] { return near.is_closed && far.is_closed; }));
  EXPECT_TRUE(eventually([&] { return near.pool.size() + far.pool.size() == 0; }));
}

TEST(StripeLimit, LinksGetFewerStripesAsAWorkerRunsOutAndThenNone) {
  constexpr size_t kWithAll = limits::kStripes / 2 / kStripes;
  constexpr size_t kWithAny = kWithAll + (limits::kStripes / 2);
  Endpoint hub(0, "tls+stripes");
  Endpoint spoke(1, "tls+stripes");
  std::vector<std::shared_ptr<Link>> links;
  for (size_t count = 0; count <= kWithAny; ++count) {
    const auto link = links.emplace_back(hub.network.connect(1, spoke.network.address()));
    send(*link, "up");
    spoke.next();
    StripeSender& stripes = dynamic_cast<StreamLink&>(*link).stripe_sender();
    stripes.accepts(limits::kMiB);
    const size_t expected = count < kWithAll ? kStripes : count < kWithAny ? 1 : 0;
    ASSERT_TRUE(eventually([&] {
      return expected > 0 ? stripes.size() == expected : !stripes.accepts(limits::kGiB);
    })) << count;
  }
  send(*links.back(), "large", {pattern(4 * limits::kMiB)});
  EXPECT_TRUE(spoke.next().blobs.at(0).view() == pattern(4 * limits::kMiB));
}

}  // namespace
}  // namespace gradwire::test
