#include "cluster/rendezvous/store.h"

#include <fcntl.h>
#include <torch/version.h>

#include <algorithm>
#include <csignal>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/text.h"
#include "os/socket.h"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

/// For one operation. None of ours waits for another worker.
constexpr Duration kOperationTimeout = 30s;
constexpr Duration kShortestTimeout = 3s;

using StorePointer = c10::intrusive_ptr<c10d::Store>;

/// c10d waits for an answer for ever, whatever its timeout, so it waits on a thread that can be
/// left behind. Nothing if that happens, so `operation` must own what it uses.
template <class Operation>
auto within(Duration timeout, Operation operation) -> std::optional<decltype(operation())> {
  std::packaged_task task(std::move(operation));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_for(timeout) == std::future_status::timeout) {
    thread.detach();
    return std::nullopt;
  }
  thread.join();
  return result.get();
}

/// A Store on one of c10d's, with a timeout on each operation.
class TorchStore final : public Store {
 public:
  /// `store` owns `listener`, and has one if it is the server.
  TorchStore(StorePointer store, std::optional<int> listener, std::string place, Duration timeout)
      : store_(std::move(store)),
        listener_(listener),
        place_(std::move(place)),
        timeout_(timeout) {}

  void append(const std::string& key, const std::string& bytes) override {
    run([key = prefix_ + key, bytes](c10d::Store& store) {
      store.append(key, {bytes.begin(), bytes.end()});
      return true;
    });
  }
  std::string get(const std::string& key) override {
    const auto bytes = run([key = prefix_ + key](c10d::Store& store) { return store.get(key); });
    return {bytes.begin(), bytes.end()};
  }
  int64_t add(const std::string& key, int64_t amount) override {
    return run(
        [key = prefix_ + key, amount](c10d::Store& store) { return store.add(key, amount); });
  }
  bool is_server() const override { return listener_.has_value(); }
  void keep_to_loopback() override {
    if (listener_) accept_only_loopback(*listener_);
  }

 private:
  template <class Operation>
  std::invoke_result_t<Operation, c10d::Store&> run(const Operation& operation) {
    try {
      auto result = within(timeout_, [store = store_, operation] { return operation(*store); });
      if (result) return std::move(*result);
    } catch (const c10::Error& error) {
      throw StoreGone(
          concat("the store at ", place_, " went away: ", error.what_without_backtrace()));
    }
    throw StoreGone(concat("the store at ", place_, " has stopped answering"));
  }

  const std::string prefix_ = "gradwire/";
  const StorePointer store_;
  const std::optional<int> listener_;
  const std::string place_;
  const Duration timeout_;
};

bool launcher_hosts_store(const RendezvousConfig& config) {
  return environment("TORCHELASTIC_USE_AGENT_STORE") == "True" &&
         environment("MASTER_PORT") == std::to_string(config.port);
}

std::string loopback_hint(const RendezvousConfig& config) {
  if (config.is_loopback() || !is_loopback(config.master_address())) return "";
  return concat(" Here it means this very host, ", config.master_address(),
                ". If rank 0 runs on another, give that host's numeric address.");
}

/// TCPStore would do this itself, but noisily, and deaf to Ctrl-C.
void await_server(const RendezvousConfig& config, TimePoint deadline,
                  const std::function<void()>& pause) {
  for (;; pause()) {
    try {
      probe_tcp(config.master_address(), config.port, 1s);
      return;
    } catch (const IoError& error) {
      if (Clock::now() < deadline) continue;
      throw Error(concat("rank 0's store at ", config.describe(), " cannot be reached (",
                         error.what(), "). Is rank 0 running, and is that its address?",
                         loopback_hint(config)));
    }
  }
}

/// The server's thread inherits this. It writes to clients that may have gone, and SIGPIPE would
/// end any process that does not ignore it as Python does.
void block_sigpipe_on_this_thread() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

/// Stores have keys from torch 2.16 on.
template <class TcpOptions>
bool require_key(TcpOptions& options, const RendezvousConfig& config) {
  if constexpr (requires { options.tlsPsk; }) {
    if (config.is_private) options.tlsPsk = config.store_key;
    return config.is_private;
  }
  return false;
}

std::shared_ptr<Store> open_tcp(const RendezvousConfig& config, TimePoint deadline,
                                const std::function<void()>& pause) {
  c10d::TCPStoreOptions options;
  options.port = config.port;
  options.waitWorkers = false;
  options.multiTenant = true;  // so that init_process_group can use the same port
  const bool has_key = require_key(options, config);
  if (config.rank == 0 && !launcher_hosts_store(config)) {
    // Left to itself, TCPStore listens on every interface.
    const std::string host = config.is_loopback() ? config.master_address() : "";
    if (Descriptor listener = listen_tcp(host, config.port)) {
      options.isServer = true;
      options.masterListenFd = listener.release();
    }
  }
  if (!options.isServer) await_server(config, deadline, pause);
  const Duration timeout = std::clamp(deadline - Clock::now(), kShortestTimeout, kOperationTimeout);
  options.timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout);
  std::optional<StorePointer> store;
  try {
    store = within(timeout, [host = config.master_address(), options]() -> StorePointer {
      block_sigpipe_on_this_thread();
      return c10::make_intrusive<c10d::TCPStore>(host, options);
    });
  } catch (const c10::Error&) {
    if (options.isServer) throw;
  }
  if (!store && config.is_private) {
    throw Error(concat("the driver at ", config.describe(), " does not answer",
                       has_key ? " to this key" : "", ". ", config.key_advice,
                       " Both need the same release of torch, which here is " TORCH_VERSION "."));
  }
  if (!store) {
    throw Error(concat("what listens at ", config.describe(), " does not answer as a store. ",
                       "Has another program taken the port, or is rank 0 stopped?"));
  }
  return std::make_shared<TorchStore>(std::move(*store), options.masterListenFd, config.describe(),
                                      timeout);
}

/// FileStore would wait for minutes for a missing folder to appear.
void check_can_write(const std::string& path) {
  const Descriptor file =
      Descriptor::open([&] { return ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0644); });
  if (!file) throw_errno("cannot open the file " + path + " of the init_method");
}

}  // namespace

std::shared_ptr<Store> Store::open(const RendezvousConfig& config, TimePoint deadline,
                                   const std::function<void()>& pause) {
  try {
    if (config.path.empty()) return open_tcp(config, deadline, pause);
    check_can_write(config.path);
    return std::make_shared<TorchStore>(c10::make_intrusive<c10d::FileStore>(config.path, -1),
                                        std::nullopt, config.describe(), kOperationTimeout);
  } catch (const c10::Error& error) {
    throw Error(concat("cannot open the store at ", config.describe(), ": ",
                       error.what_without_backtrace()));
  }
}

}  // namespace gradwire
