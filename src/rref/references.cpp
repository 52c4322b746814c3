#include "rref/references.h"

#include <set>

#include "base/text.h"

namespace gradwire {
namespace {

/// Runs `job` when the last copy of the result goes.
std::shared_ptr<void> on_last_drop(Job job) {
  return {nullptr, [job = std::move(job)](void*) { job(); }};
}

}  // namespace

Reference::~Reference() {
  table_->release(*this);
}

bool Reference::is_owner() const {
  return owner_ == table_->peers().self().id;
}

References::References(const Environment& env, Peers& peers, MessageCodec& codec, RpcClient& client,
                       RpcServer& server, WorkTracker& work_tracker)
    : env_(env),
      peers_(peers),
      client_(client),
      server_(server),
      work_tracker_(work_tracker),
      values_(env, peers),
      batcher_(env, peers, values_,
               [this](PeerId receiver, uint64_t transfer) { end_transfer(receiver, transfer); }) {
  codec.add(*this);
  server.serve(Request::Service::kCreate, [this](const std::shared_ptr<Invocation>& invocation) {
    invocation->keep_in(
        values_.begin_creation(invocation->request().subject, invocation->caller()));
    server_.run_function(invocation);
  });
  server.serve(Request::Service::kFetch,
               [this](const auto& invocation) { serve_fetch(invocation); });
  peers.handle(MessageType::kQueryCreator, [this](PeerId from, Reader& in, Frame&) {
    on_query_creator(from, in.get<GlobalId>());
  });
  peers.on_lost([this](PeerId lost) {
    MutexLock lock(mutex_);
    const auto transfers = transfers_.extract(lost);
    lock.unlock();
  });
}

std::shared_ptr<Reference> References::new_handle(PeerId owner) {
  env_.refuse_if_inherited();
  const GlobalId id = make_id(peers_.self().id, next_number_++);
  auto handle = std::make_shared<Reference>(env_.share(this), id, owner);
  if (handle->is_owner()) values_.add_first_ref(id);
  const MutexLock lock(mutex_);
  handles_[id] = handle;
  return handle;
}

std::shared_ptr<Reference> References::make(std::shared_ptr<OwnedObject> value) {
  const PeerId self = peers_.self().id;
  std::shared_ptr<Reference> handle = new_handle(self);
  value->record_streams();
  values_.begin_creation(handle->id(), self)->succeed(std::move(value));
  return handle;
}

std::shared_ptr<Reference> References::create(PeerId owner, Request request,
                                              const Payload& arguments,
                                              std::optional<Duration> timeout,
                                              const Reference* needs) {
  std::shared_ptr<Reference> handle = new_handle(owner);
  const GlobalId id = handle->id();
  request.service = Request::Service::kCreate;
  request.subject = id;
  {
    const MutexLock lock(mutex_);
    creating_[id] = {handle, handle->is_owner()};
    handle->has_creators_ref_ = true;
  }
  try {
    handle->creation_ = client_.start(owner, std::move(request), arguments, timeout,
                                      [this, id] { end_creation(id); });
  } catch (...) {
    end_creation(id);
    throw;
  }
  if (needs != nullptr) fail_with_creation(*needs, handle->creation_);
  return handle;
}

void References::end_creation(GlobalId id) {
  MutexLock lock(mutex_);
  const auto entry = creating_.extract(id);
  lock.unlock();
  // The owner ignores this if the request did arrive.
  if (entry && entry.mapped().awaited) {
    peers_.send(entry.mapped().handle->owner(), message(MessageType::kValueGone).put(id).put(true));
  }
}

void References::on_query_creator(PeerId owner, GlobalId id) {
  MutexLock lock(mutex_);
  if (const auto entry = creating_.find(id); entry != creating_.end()) {
    entry->second.awaited = true;
    return;
  }
  const auto known = handles_.find(id);
  const std::shared_ptr<Reference> handle =
      known == handles_.end() ? nullptr : known->second.lock();
  // Had the request arrived, that reference would have kept the value.
  const bool unsent = handle && handle->has_creators_ref_;
  lock.unlock();
  peers_.send(owner, message(MessageType::kValueGone).put(id).put(unsent));
}

std::shared_ptr<Call> References::use(const std::shared_ptr<Reference>& reference, Request request,
                                      const Payload& arguments, std::optional<Duration> timeout) {
  env_.refuse_if_inherited();
  const std::shared_ptr<Call>& creation = reference->creation();
  // After a timeout the value may exist by now, so asking could still succeed.
  const bool creation_failed = creation && creation->done().is_set() && creation->failure();
  // The last argument of `start` keeps the reference until the owner has answered.
  std::shared_ptr<Call> call =
      creation_failed ? std::make_shared<Call>(0, reference->owner(), std::move(request),
                                               CallScope::current(), Duration::zero())
                      : client_.start(reference->owner(), std::move(request), arguments, timeout,
                                      [reference] {});
  fail_with_creation(*reference, call);
  return call;
}

std::shared_ptr<Call> References::fetch(const std::shared_ptr<Reference>& reference,
                                        std::optional<Duration> timeout) {
  return use(reference, {.service = Request::Service::kFetch, .subject = reference->id()}, {},
             timeout);
}

void References::fail_with_creation(const Reference& needed, const std::shared_ptr<Call>& call) {
  Call* creation = needed.creation().get();
  if (creation == nullptr) return;
  creation->unobserved.mark_observed();  // `call` reports it
  creation->when_done([this, creation, weak = std::weak_ptr(call)] {
    const std::shared_ptr<Call> waiting = weak.lock();
    if (waiting && creation->failure()) client_.abandon(waiting, *creation->failure());
  });
}

void References::serve_fetch(const std::shared_ptr<Invocation>& invocation) {
  const std::shared_ptr<Reference> handle = adopt(invocation->request().subject, peers_.self().id);
  const auto answer = [this, invocation, handle] {
    ParameterLock::Reader::hold_current();  // the value may be a parameter that others step
    const std::shared_ptr<Slot> ready = slot(*handle);
    if (ready->failure()) return invocation->fail(*ready->failure());
    try {
      ready->value()->sync_streams();
    } catch (const std::exception&) {
      return invocation->fail_here(std::current_exception());
    }
    invocation->finish(ready->value());
  };
  const std::shared_ptr<Slot> value = slot(*handle);
  if (value->done().is_set()) {
    answer();
  } else {
    value->when_done([this, answer, scope = invocation->scope()] { server_.post(scope, answer); });
  }
}

std::shared_ptr<Slot> References::slot(const Reference& reference) {
  env_.refuse_if_inherited();
  if (!reference.is_owner()) {
    const Member& owner = peers_.member(reference.owner());
    // Then this worker has replaced the owner.
    if (owner.name == peers_.self().name) peers_.loss(owner.id, "local_value()").raise();
    throw Error(concat("the value of this reference is on worker '", owner.name, "', not here on '",
                       peers_.self().name, "'. Fetch it with to_here()"));
  }
  return values_.slot(reference.id());
}

std::shared_ptr<OwnedObject> References::await_value(const Reference& reference, Duration timeout) {
  const std::shared_ptr<Slot> value = slot(reference);
  // The creation ends when the value is there, or else at the timeout that remote() was given.
  const std::shared_ptr<Call>& creation = reference.creation();
  Event& awaited = creation && !value->done().is_set() ? creation->done() : value->done();
  if (!awaited.is_set() &&
      !env_.scheduler.wait(awaited, deadline_after(env_.scheduler.now(), timeout))) {
    env_.embedder.raise(client_.timed_out(reference.owner(), timeout, "the value of a reference"));
  }
  if (creation) creation->unobserved.mark_observed();
  if (creation && creation->done().is_set() && creation->failure()) {
    env_.embedder.raise(*creation->failure());
  }
  if (value->failure()) env_.embedder.raise(*value->failure());
  value->value()->sync_streams();
  return value->value();
}

bool References::await_confirmation(const Reference& reference) {
  env_.refuse_if_inherited();
  if (reference.is_owner()) return true;
  if (const std::shared_ptr<Call>& creation = reference.creation()) {
    return creation->done().is_set() &&
           (!creation->failure() || creation->failure()->kind == Failure::Kind::kRemote);
  }
  const auto confirmed = std::make_shared<Event>();
  batcher_.keep_until_confirmed(reference.owner(), reference.batch_,
                                on_last_drop([confirmed] { confirmed->set(); }));
  env_.scheduler.wait(*confirmed, deadline_after(env_.scheduler.now(), client_.default_timeout()));
  return batcher_.is_confirmed(reference.owner(), reference.batch_);
}

void References::attach(PeerId to, CallScope /*scope*/, const Payload& payload, Writer& section) {
  if (payload.references.empty()) return;
  const uint64_t transfer = next_number_++;
  section.put(transfer).put_count(payload.references.size());
  for (const auto& reference : payload.references) {
    if (&reference->table() != this) {
      throw Error("cannot send a reference that belongs to another worker or to an earlier job");
    }
    section.put(reference->id()).put(reference->owner());
    if (reference->creation())
      reference->creation()->unobserved.mark_observed();  // the receiver will see it
  }
  Transfer pending{payload.references, work_tracker_.begin()};
  const MutexLock lock(mutex_);
  if (!peers_.is_lost(to)) transfers_[to].emplace(transfer, std::move(pending));
}

void References::withdraw(PeerId to, Reader section) {
  if (!section.at_end()) end_transfer(to, section.get<uint64_t>());
}

void References::end_transfer(PeerId to, uint64_t transfer) {
  MutexLock lock(mutex_);
  const auto transfers = transfers_.find(to);
  if (transfers == transfers_.end()) return;
  const auto ended = transfers->second.extract(transfer);
  lock.unlock();
}

void References::arrive(PeerId from, CallScope /*scope*/, Reader section, Payload& payload) {
  if (section.at_end()) return;
  const PeerId self = peers_.self().id;
  const auto transfer = section.get<uint64_t>();
  const std::shared_ptr<void> unacknowledged = on_last_drop([this, from, self, transfer] {
    from == self ? end_transfer(from, transfer) : batcher_.acknowledge(from, transfer);
  });
  std::set<PeerId> owners;
  for (size_t left = section.get_count(sizeof(GlobalId) + sizeof(PeerId)); left > 0; --left) {
    const auto id = section.get<GlobalId>();
    const PeerId owner = peers_.member(section.get<PeerId>()).id;
    const Reference& handle = *payload.references.emplace_back(adopt(id, owner));
    if (handle.batch_ == 0) continue;
    batcher_.keep_until_confirmed(owner, handle.batch_, unacknowledged);
    owners.insert(owner);
  }
  for (const PeerId owner : owners) batcher_.flush(owner);
}

/// This worker's handle for `id`; a new one is counted by the owner.
std::shared_ptr<Reference> References::adopt(GlobalId id, PeerId owner) {
  const bool owned = owner == peers_.self().id;
  // Taken first, so that no thread can find a handle whose entry is not there yet.
  if (owned) values_.add_ref(id, owner);
  MutexLock lock(mutex_);
  std::shared_ptr<Reference> handle = handles_[id].lock();
  if (!handle) {
    handles_[id] = handle = std::make_shared<Reference>(env_.share(this), id, owner);
    if (!owned) handle->batch_ = batcher_.add(owner, id);
    return handle;
  }
  lock.unlock();
  if (owned) values_.drop_ref(id, owner);
  if (handle->owner() != owner) throw ProtocolError("a reference has two owners");
  return handle;
}

void References::release(const Reference& reference) {
  if (env_.process.inherited()) return;
  {
    const MutexLock lock(mutex_);
    const auto entry = handles_.find(reference.id());
    // A new handle may have taken this one's place already, with a count of its own.
    if (entry != handles_.end() && entry->second.expired()) handles_.erase(entry);
  }
  if (reference.is_owner()) {
    values_.drop_ref(reference.id(), reference.owner());
  } else {
    batcher_.drop(reference.owner(), reference.id());
  }
}

References::Counts References::counts() {
  const size_t values = values_.size();
  const MutexLock lock(mutex_);
  size_t transfers = 0;
  for (const auto& [receiver, pending] : transfers_) transfers += pending.size();
  return {values, handles_.size(), transfers};
}

}  // namespace gradwire
