#include "transport/ucx/fabric.h"

#include "gradwire/error.h"

#ifdef GRADWIRE_UCX

#include <pthread.h>

#include <future>
#include <optional>
#include <utility>

#include "transport/ucx/worker_pool.h"

namespace gradwire::ucx {
namespace {

/// c10::DeviceType::CUDA, which torch uses for ROCm as well.
constexpr DeviceId kGpuType = 1;

/// The Fabric on UCX, which posts every operation to the peer's engine on its own thread.
class ThreadedFabric final : public Fabric {
 public:
  explicit ThreadedFabric(const std::string& host) {
    const auto start = std::make_shared<std::packaged_task<void()>>([&] {
      pthread_setname_np(pthread_self(), "gradwire-ucx");
      workers_.emplace(host, loop_);
      warnings_ = workers_->warnings();
      machine_ = workers_->machine();
      reaches_gpus_ = workers_->context().gpu_memory().has_value();
    });
    std::future<void> started = start->get_future();
    loop_.post([start] { (*start)(); });
    started.get();
  }
  ~ThreadedFabric() override { stop(); }

  std::vector<std::string> warnings() const override { return warnings_; }
  std::string machine() const override { return machine_; }
  bool reaches(DeviceId device) const override {
    return device == kHostMemory || (reaches_gpus_ && device >> 8U == kGpuType);
  }
  EventLoop& loop() override { return loop_; }

  void expect(PeerId peer, std::string machine, Addressed addressed) override {
    loop_.post([this, peer, machine = std::move(machine), addressed = std::move(addressed)] {
      workers_->expect(peer, machine, addressed);
    });
  }

  void connect(PeerId peer, std::string address, Done failed) override {
    loop_.post([this, peer, address = std::move(address), failed = std::move(failed)] {
      workers_->connect(peer, address, failed);
    });
  }

  void send(PeerId self, PeerId to, Piece piece, Done done) override {
    loop_.post([this, self, to, piece, done = std::move(done)] {
      workers_->engine_for(to).send(self, to, piece, done);
    });
  }

  void receive(PeerId from, Piece piece, Done done) override {
    loop_.post([this, from, piece, done = std::move(done)] {
      workers_->engine_for(from).receive(from, piece, done);
    });
  }

  void disconnect(PeerId peer) override {
    loop_.post([this, peer] { workers_->disconnect(peer); });
  }

  void stop() override {
    loop_.stop([this] { workers_.reset(); });
  }

 private:
  std::vector<std::string> warnings_;
  std::string machine_;
  bool reaches_gpus_ = false;
  std::optional<WorkerPool> workers_;  // the loop's thread's
  EventLoop loop_;
};

}  // namespace

bool Fabric::is_built() {
  return true;
}

std::unique_ptr<Fabric> Fabric::open(const std::string& host) {
  return std::make_unique<ThreadedFabric>(host);
}

}  // namespace gradwire::ucx

#else

bool gradwire::ucx::Fabric::is_built() {
  return false;
}

std::unique_ptr<gradwire::ucx::Fabric> gradwire::ucx::Fabric::open(const std::string& /*host*/) {
  throw Error("gradwire was built without it (install libucx-dev 1.13 or later, and build again)");
}

#endif
