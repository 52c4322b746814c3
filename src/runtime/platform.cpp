#include "runtime/platform.h"

#include <optional>
#include <vector>

#include "base/burst_poller.h"
#include "base/parameter_lock.h"
#include "base/text.h"
#include "base/thread_pool.h"
#include "cluster/rendezvous/listen_address.h"
#include "device/staging.h"
#include "gradwire/options.h"
#include "os/cgroups.h"
#include "transport/connection/socket_network.h"
#include "transport/ucx/network.h"

namespace gradwire {
namespace {

SocketNetwork::Settings network_settings(const Options& options, const ListenAddress& address) {
  SocketNetwork::Settings settings{address.host, options.transport == Transport::kAuto,
                                   options.encrypt};
  settings.handshake_timeout =
      std::max<Duration>(settings.handshake_timeout, options.failure_timeout);
  settings.master = address.master;
  settings.second_host = address.second_host;
  settings.longest_outage = options.failure_timeout;
  return settings;
}

class RealPlatform final : public Platform, private Scheduler {
 public:
  RealPlatform(const Options& options, const ListenAddress& address, const Key& key,
               Embedder& embedder)
      : network_(network_settings(options, address), key),
        spinner_(network_, is_under_cpu_quota()),
        pool_(
            ThreadPool::Settings::for_calls(options.num_worker_threads, options.rpc_timeout),
            [this](TimePoint when, Job job) { at(when, std::move(job)); }, spinner_, embedder) {
    if (options.ucx) start_ucx(options, address.one_host(), embedder);
  }

  Scheduler& scheduler() override { return *this; }
  Network& network() override { return ucx_ ? static_cast<Network&>(*ucx_) : network_; }
  void keep_to_loopback() override { network_.keep_to_loopback(); }
  void start(std::weak_ptr<void> owner) override { pool_.start(std::move(owner)); }
  void stop(Duration grace) override { pool_.stop(grace); }

 private:
  void start_ucx(const Options& options, const std::string& address, Embedder& embedder) {
    std::vector<std::string> warnings;
    try {
      std::unique_ptr<ucx::Fabric> fabric = ucx::Fabric::open(address);
      warnings = fabric->warnings();
      const auto warn = [this, &embedder](const std::string& message) {
        pool_.post(Lane::kPrompt, [&embedder, message] { embedder.warn(message); });
      };
      ucx_.emplace(network_, std::move(fabric),
                   ucx::UcxNetwork::Settings{options.failure_timeout, warn, allocate_on_device});
    } catch (const std::exception& error) {
      embedder.warn(concat("UCX cannot start, so tensors take the ordinary links: ", error.what()));
    }
    for (const std::string& warning : warnings) embedder.warn("UCX says: " + warning);
  }

  TimePoint now() override { return Clock::now(); }
  void at(TimePoint when, Job job) override { network_.loop().at(when, std::move(job)); }
  void post(Lane lane, Job job) override { pool_.post(lane, std::move(job)); }
  bool wait(Event& event, TimePoint deadline) override {
    if (event.is_set()) return true;
    const ParameterLock::Pause pause;
    return pool_.wait(event, deadline);
  }
  void post_call(uint32_t depth, Job&& job, Refusal&& refuse) override {
    pool_.post(Lane::kHandler, std::move(job), depth, std::move(refuse));
  }
  void note_unawaited_call() override { burst_.note_call(); }
  bool is_pool_thread() override { return pool_.is_pool_thread(); }

  SocketNetwork network_;
  std::optional<ucx::UcxNetwork> ucx_;
  Spinner spinner_;
  ThreadPool pool_;
  BurstPoller burst_{network_, *this};
};

}  // namespace

std::unique_ptr<Platform> make_real_platform(const Options& options, const ListenAddress& address,
                                             const Key& key, Embedder& embedder) {
  return std::make_unique<RealPlatform>(options, address, key, embedder);
}

}  // namespace gradwire
