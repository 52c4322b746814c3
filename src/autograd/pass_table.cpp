#include "autograd/pass_table.h"

#include "base/text.h"
#include "device/devices.h"
#include "torch_internals/leaves.h"

namespace gradwire {
namespace {

constexpr std::string_view kActivity = "a backward pass";

/// For each other worker, the Sends from which it finds its part.
std::map<PeerId, Frontier> seeds_of(const LocalSubgraph& subgraph, PeerId self) {
  std::map<PeerId, Frontier> seeds;
  const auto add = [&](const Frontier& send_ids) {
    for (const SendId& send_id : send_ids) {
      if (creator_of(send_id.id) != self) seeds[creator_of(send_id.id)].push_back(send_id);
    }
  };
  std::unordered_set<GlobalId> seen;
  Frontier grouped;
  for (const Recv* recv : subgraph.recvs) {
    add(recv->remote_edge.frontier);
    append_members(recv->remote_edge.groups, seen, grouped);
  }
  add(grouped);
  for (auto& [peer, send_ids] : seeds) {
    std::ranges::sort(send_ids);
    send_ids.erase(std::unique(send_ids.begin(), send_ids.end()), send_ids.end());
  }
  return seeds;
}

/// The entry of `root`. Before its first pass that is an id below all of its own, and above those
/// of every lower root.
template <class Table>
GlobalId& last_started_by(PeerId root, Table& table) {
  return table.try_emplace(root, make_id(root, 0)).first->second;
}

void refuse_if_batched(const at::Tensor& gradient) {
  if (is_batched_gradient(gradient)) {
    throw Error(
        "batched gradients (vmap, is_grads_batched, vectorize) do not cross workers; run one "
        "backward pass for each");
  }
}

}  // namespace

PassTable::PassTable(const Environment& env, Peers& peers, const MessageCodec& codec,
                     DeviceSendQueue& send_queue, Contexts& contexts, Serve serve)
    : env_(env),
      peers_(peers),
      codec_(codec),
      send_queue_(send_queue),
      contexts_(contexts),
      serve_(std::move(serve)) {
  peers.handle(MessageType::kStartPass,
               [this](PeerId from, Reader& in, Frame&) { on_start(from, in); });
  peers.handle(MessageType::kGradient,
               [this](PeerId from, Reader& in, Frame& frame) { on_gradient(from, in, frame); });
  peers.handle(MessageType::kPassDone,
               [this](PeerId from, Reader& in, Frame&) { on_done(from, in); });
  peers.handle(MessageType::kAbortPass, [this](PeerId, Reader& in, Frame&) {
    if (const auto pass = find(in.get<GlobalId>())) {
      pass->fail({.message = "the backward pass failed on another worker"});
    }
  });
  peers.on_lost([this](PeerId lost) { on_lost(lost); });
  contexts.on_release([this](GlobalId context) {
    // If its creator was lost, that is the better explanation.
    const bool orphaned = peers_.is_lost(creator_of(context));
    for (const auto& pass : all()) {
      if (!pass->needs_context(context)) continue;
      fail(*pass,
           orphaned ? peers_.loss(creator_of(context), kActivity) : contexts_.not_found(context));
    }
  });
}

std::shared_ptr<Pass> PassTable::start_as_root(PassOptions options, const LocalSubgraph& subgraph) {
  const PeerId self = peers_.self().id;
  const std::map<PeerId, Frontier> seeds = seeds_of(subgraph, self);
  // These throw for a worker that is no member, so they come before the pass is in the table.
  for (const auto& [peer, send_ids] : seeds) peers_.watch(peer);
  for (const Recv* recv : subgraph.recvs) peers_.watch(creator_of(recv->remote_edge.send.id));

  const MutexLock starting(start_mutex_);
  auto pass = std::make_shared<Pass>(env_, make_id(self, next_number_++));
  pass->options = std::move(options);
  {
    const MutexLock lock(mutex_);
    passes_.emplace(pass->id, pass);
    last_started_[self] = pass->id;
  }
  require(*pass, subgraph);
  // A pass that is bound to fail starts nobody, and so frees no graph. Otherwise it starts
  // everybody, since a worker keeps early gradients until it is started.
  if (pass->failure()) return pass;
  for (const auto& [peer, send_ids] : seeds) {
    pass->expect(peer);
    contexts_.note_outgoing(peer, pass->options.context);
    Writer start = message(MessageType::kStartPass);
    pass->options.write(start.put(pass->id));
    write_frontier(send_ids, start);
    peers_.send(peer, start);
    if (!peers_.is_lost(peer)) continue;
    pass->fail(peers_.loss(peer, kActivity));
    pass->note_finished(peer);
  }
  return pass;
}

void PassTable::require(Pass& pass, const LocalSubgraph& subgraph) {
  std::set<PeerId> peers{creator_of(pass.id), peers_.self().id};
  std::set<GlobalId> contexts{pass.options.context};
  for (const Send* send : subgraph.sends) {
    peers.insert(send->receiver);
    contexts.insert(send->remote_edge.send.context);
  }
  for (const Recv* recv : subgraph.recvs) {
    peers.insert(creator_of(recv->remote_edge.send.id));
    contexts.insert(recv->remote_edge.send.context);
    if (recv->missing_context != 0) contexts.insert(recv->missing_context);
  }
  pass.depend_on(peers, contexts);
  for (const PeerId peer : peers) {
    if (!peers_.watch(peer)) pass.fail(peers_.loss(peer, kActivity));
  }
  for (const GlobalId context : contexts) {
    if (!contexts_.contains(context)) pass.fail(contexts_.not_found(context));
  }
}

void PassTable::fail(Pass& pass, Failure failure) {
  pass.fail(std::move(failure));
  abort_peers(pass);
}

void PassTable::abort_peers(Pass& pass) {
  const MutexLock starting(start_mutex_);
  for (const PeerId peer : pass.take_peers_to_abort()) {
    peers_.send(peer, message(MessageType::kAbortPass).put(pass.id));
  }
}

void PassTable::end_as_root(Pass& pass) {
  try {
    try {
      pass.await_peers();
    } catch (const Pass::Stopped&) {
      abort_peers(pass);
      pass.await_aborted_peers();
    }
  } catch (...) {
    fail(pass, {.message = "the backward pass was interrupted"});
    forget(pass);
    throw;
  }
  forget(pass);
}

void PassTable::end_as_peer(Pass& pass) {
  forget(pass);
  report_to_root(pass.id, pass.failure());
}

void PassTable::report_to_root(GlobalId pass, const std::optional<Failure>& failure) {
  Writer done = message(MessageType::kPassDone);
  done.put(pass).put(failure.has_value());
  if (failure) failure->write(done);
  peers_.send(creator_of(pass), done);
}

void PassTable::post_gradient(Pass& pass, const Recv& recv, const at::Tensor& gradient) {
  const SendId& send = recv.remote_edge.send;
  // For a second derivative, the gradient crosses like any other tensor of the context.
  const bool recorded = pass.options.create_graph;
  Payload payload;
  DeviceMap devices;
  if (gradient.defined()) {
    if (!gradient.is_cpu() || recv.origin != kHostMemory)
      devices = {id_of(gradient.device()), recv.origin};
    refuse_if_batched(gradient);
    payload.tensors.push_back(recorded || !gradient.requires_grad() ? gradient : gradient.detach());
  }
  Writer head = message(MessageType::kGradient);
  head.put(pass.id).put(send.id).put(pass.gradients_posted++);
  const PeerId to = creator_of(send.id);
  const CallScope scope{recorded ? send.context : 0, recorded};
  OutgoingMessage outgoing = codec_.pack(std::move(head), to, scope, payload, devices);
  if (outgoing.is_on_device()) return send_from_device(pass.id, to, std::move(outgoing));
  peers_.send(to, outgoing.view());
}

void PassTable::send_from_device(GlobalId pass, PeerId to, OutgoingMessage gradient) {
  // This worker's part may have ended by the time of a failure, so the root is told directly.
  const auto fail = [this, pass](const std::string& reason) {
    const std::string& name = peers_.self().name;
    const Failure failure{Failure::Kind::kBackward,
                          concat("The backward pass failed on worker '", name,
                                 "': a gradient could not be sent: ", reason),
                          name};
    report_to_root(pass, failure);
  };
  send_queue_.send(
      to, std::move(gradient),
      [this, to](const OutgoingMessage& ready) { peers_.send(to, ready.view()); }, fail);
}

at::Tensor PassTable::open_gradient(IncomingMessage incoming) const {
  Payload payload = codec_.open(std::move(incoming));
  return payload.tensors.empty() ? at::Tensor() : std::move(payload.tensors.front());
}

void PassTable::on_start(PeerId root, Reader& in) {
  const auto id = in.get<GlobalId>();
  PassOptions options = PassOptions::read(in);
  Frontier seeds = read_frontier(in);
  contexts_.note_incoming(root, options.context);
  std::shared_ptr<Pass> pass;
  {
    const MutexLock lock(mutex_);
    GlobalId& last = last_started_by(root, last_started_);
    if (creator_of(id) != root || id <= last) throw ProtocolError("a pass starts out of order");
    // Those that it skips, and that had early gradients here, will never start.
    passes_.erase(passes_.upper_bound(last), passes_.lower_bound(id));
    last = id;
    std::shared_ptr<Pass>& entry = passes_[id];
    if (!entry) entry = std::make_shared<Pass>(env_, id);
    pass = entry;
  }
  pass->options = std::move(options);
  serve_(std::move(pass), std::move(seeds));
}

void PassTable::on_gradient(PeerId from, Reader& in, Frame& frame) {
  const auto id = in.get<GlobalId>();
  Pass::Arrival arrival{in.get<GlobalId>(), from, in.get<uint64_t>(),
                        codec_.receive(from, in, frame)};
  const PeerId root = creator_of(id);
  std::shared_ptr<Pass> pass = find(id);
  if (!pass && root != peers_.self().id && peers_.watch(root)) {
    const MutexLock lock(mutex_);
    if (!peers_.is_lost(root) && id > last_started_by(root, last_started_)) {
      passes_.try_emplace(id, std::make_shared<Pass>(env_, id));
    }
    if (const auto entry = passes_.find(id); entry != passes_.end()) pass = entry->second;
  }
  if (pass) pass->deliver(std::move(arrival));
}

void PassTable::on_done(PeerId from, Reader& in) {
  const std::shared_ptr<Pass> pass = find(in.get<GlobalId>());
  if (!pass) return;
  if (in.get<bool>()) fail(*pass, Failure::read(in));
  pass->note_finished(from);
}

void PassTable::on_lost(PeerId lost) {
  for (const auto& pass : all()) {
    if (creator_of(pass->id) == lost || pass->needs_peer(lost)) {
      fail(*pass, peers_.loss(lost, kActivity));
    }
    pass->note_finished(lost);
  }
  // Its passes that had only early gradients here will never start.
  const MutexLock lock(mutex_);
  passes_.erase(passes_.upper_bound(last_started_by(lost, last_started_)),
                passes_.lower_bound(make_id(lost + 1, 0)));
  last_started_.erase(lost);
}

std::shared_ptr<Pass> PassTable::find(GlobalId id) {
  const MutexLock lock(mutex_);
  const auto entry = passes_.find(id);
  return entry == passes_.end() ? nullptr : entry->second;
}

std::vector<std::shared_ptr<Pass>> PassTable::all() {
  std::vector<std::shared_ptr<Pass>> passes;
  const MutexLock lock(mutex_);
  passes.reserve(passes_.size());
  for (const auto& [id, pass] : passes_) passes.push_back(pass);
  return passes;
}

void PassTable::forget(const Pass& pass) {
  const MutexLock lock(mutex_);
  passes_.erase(pass.id);
}

size_t PassTable::size() {
  const MutexLock lock(mutex_);
  return passes_.size();
}

}  // namespace gradwire
