#include "runtime/runtime.h"

#include <thread>

#include "autograd/backward.h"
#include "base/printable.h"
#include "base/text.h"
#include "cluster/rendezvous/listen_address.h"
#include "cluster/rendezvous/rendezvous.h"
#include "observe/observer.h"

namespace gradwire {
namespace {

void check_options(const Options& options) {
  if (options.num_worker_threads < 1) {
    throw Error(concat("num_worker_threads must be at least 1, not ", options.num_worker_threads));
  }
  for (const auto& [name, timeout] : {std::pair{"rpc_timeout", options.rpc_timeout},
                                      std::pair{"join_timeout", options.join_timeout},
                                      std::pair{"failure_timeout", options.failure_timeout}}) {
    if (timeout < Timeout::zero()) throw Error(concat(name, " must not be negative"));
  }
  if (options.ucx && options.encrypt) {
    throw Error("UCX neither encrypts nor authenticates, so the option ucx needs encrypt=False");
  }
  parse_device_maps(options.device_maps);
}

void check_callees(const DeviceMaps& maps, Peers& peers) {
  for (const auto& [callee, map] : maps) {
    try {
      peers.find(callee);
    } catch (const Error& error) {
      throw Error(concat("Node ", peers.self().name,
                         " has invalid target node names in its device maps: ", error.what()));
    }
  }
}

}  // namespace

std::shared_ptr<Runtime> Runtime::join(const std::string& name, const Options& options,
                                       std::shared_ptr<Embedder> embedder, std::string program,
                                       const std::optional<std::string>& secret) {
  check_options(options);
  auto point = RendezvousConfig::parse(options.init_method, options.rank, options.world_size);
  const std::string full_name = name_for_rank(name, std::max(point.rank, 0));
  const Key key = secret ? Key(*secret, "spawn()") : Key::load();
  point.store_key = to_hex(key.sign("store", ""));
  point.key_advice = key.how_to_share();
  point.resolve(options.join_timeout, [&, has_warned = false]() mutable {
    if (!std::exchange(has_warned, true)) {
      embedder->warn(concat("worker '", full_name, "' waits for the name '", point.host,
                            "' to have an address"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    embedder->check_interrupt();
  });
  const ListenAddress address = ListenAddress::choose(point);
  std::unique_ptr<Platform> platform = make_real_platform(options, address, key, *embedder);
  auto rendezvous = std::make_shared<Rendezvous>(point, key, options.join_timeout, *embedder);
  MemberList member_list = rendezvous->join(point.rank < 0 ? name : full_name,
                                            platform->network().address(), std::move(program));
  if (address.needs_only_loopback(member_list)) {
    platform->keep_to_loopback();
    rendezvous->keep_to_loopback();
  }
  auto runtime = create(std::move(platform), std::move(embedder), std::move(member_list), options);
  {
    const MutexLock lock(runtime->store_mutex_);
    runtime->store_ = std::move(rendezvous);
  }
  return runtime;
}

std::shared_ptr<Runtime> Runtime::create(std::unique_ptr<Platform> platform,
                                         std::shared_ptr<Embedder> embedder, MemberList member_list,
                                         const Options& options) {
  std::shared_ptr<Runtime> runtime(
      new Runtime(std::move(platform), std::move(embedder), std::move(member_list), options),
      [](Runtime* unused) {
        if (!unused->env_.process.inherited()) delete unused;
      });
  runtime->env_.owner = runtime;
  runtime->client.set_device_maps(parse_device_maps(options.device_maps));
  runtime->platform_->start(runtime);
  return runtime;
}

Runtime::Runtime(std::unique_ptr<Platform> platform, std::shared_ptr<Embedder> embedder,
                 MemberList member_list, const Options& options)
    : embedder_(std::move(embedder)),
      platform_(std::move(platform)),
      env_{platform_->scheduler(), *embedder_},
      peers(env_, platform_->network(), std::move(member_list), options.failure_timeout),
      barriers(env_, peers, work_tracker),
      flow(env_, peers, codec),
      send_queue(env_, codec, work_tracker),
      client(env_, peers, codec, flow, send_queue, work_tracker, options.rpc_timeout),
      server(env_, peers, codec, flow, send_queue, work_tracker),
      contexts(env_, peers),
      references(env_, peers, codec, client, server, work_tracker),
      step_executor(env_, peers.self().id, contexts),
      tensor_client(env_, peers, codec),
      tensor_server(env_, peers, codec, send_queue, work_tracker),
      backward_(std::make_unique<Backward>(env_, peers, codec, client, server, send_queue, contexts,
                                           work_tracker)),
      observer_(std::make_unique<Observer>(
          env_, peers,
          StatusService::Sources{client, server, references, contexts, *backward_, barriers})),
      dynamic_join_(peers),
      shutdown_(peers, work_tracker),
      dynamic_leave_(env_, peers, work_tracker,
                     [this](PeerId peer) { return client.has_calls_to(peer); }) {}

Runtime::~Runtime() = default;

std::shared_ptr<Runtime> Runtime::of(const Reference& reference) {
  return std::static_pointer_cast<Runtime>(reference.table().env().owner.lock());
}

void Runtime::start() {
  Promise<bool>& entered = dynamic_join_.entered();
  // A member can call a newcomer that has yet to learn who is in the group, the caller included.
  if (peers.is_dynamic()) server.serve_after(entered);
  peers.start();
  try {
    if (!peers.is_dynamic()) return check_callees(client.device_maps(), peers);
    dynamic_join_.enter();
    env_.scheduler.wait(entered.done(), kNever);
    if (entered.failure()) entered.failure()->raise();
  } catch (...) {
    stop();
    throw;
  }
}

Event& Runtime::begin_shutdown() {
  env_.refuse_if_inherited();
  if (shutting_down_.exchange(true)) throw Error("this worker is shutting down already");
  if (peers.is_dynamic()) return dynamic_leave_.begin();
  // Now, before any other worker can finish: one that joins a new job at once must not find this
  // store still there.
  close_store();
  return shutdown_.begin();
}

void Runtime::shut_down(Duration timeout) {
  if (stopping_) return;
  if (env_.scheduler.is_pool_thread()) {
    throw Error("a graceful shutdown waits for all functions, so it cannot be called from one");
  }
  Event& finished = begin_shutdown();
  try {
    if (!env_.scheduler.wait(finished, deadline_after(env_.scheduler.now(), timeout))) {
      const PeerId awaited = peers.is_dynamic() ? dynamic_leave_.awaited() : shutdown_.awaited();
      env_.embedder.raise(client.timed_out(awaited, timeout, "its part of shutdown()"));
    }
    observer_->collector.end_all();
  } catch (...) {
    stop();
    throw;
  }
  stop();
}

void Runtime::stop() {
  if (env_.process.inherited() || stopping_.exchange(true)) return;
  close_store();
  observer_->recorder.flush();
  peers.stop();
  platform_->stop(embedder_->running_function_timeout());
}

void Runtime::close_store() {
  const MutexLock lock(store_mutex_);
  store_.reset();
}

std::map<std::string, size_t> Runtime::counts() {
  const References::Counts held = references.counts();
  return {{"calls", client.in_flight()},
          {"held_back", client.held_back()},
          {"values", held.values},
          {"handles", held.handles},
          {"transfers", held.transfers},
          {"contexts", contexts.size()},
          {"passes", backward_->passes()},
          {"barriers", barriers.size()},
          {"remote_storages", tensor_server.storages()}};
}

}  // namespace gradwire
