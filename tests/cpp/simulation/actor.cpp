#include "simulation/actor.h"

#include <stdexcept>

namespace gradwire::simulation {
namespace {

using namespace std::chrono_literals;

constexpr int kDeepestNesting = 3;
constexpr size_t kMostHeld = 6;
/// Enough to make a message travel as a blob.
constexpr size_t kBlobPadding = 17'000;

/// Actors drop many failed calls on purpose.
struct QuietEmbedder final : Embedder {
  void warn(const std::string& message) override {
    if (!message.starts_with("Nobody waited")) Embedder::warn(message);
  }
};

uint64_t new_ticket(Oracle& oracle) {
  oracle.calls.emplace_back();
  return oracle.calls.size() - 1;
}

}  // namespace

/// The value of the reference `id`. It may hold older references.
class Actor::Value final : public OwnedObject {
 public:
  Value(Actor& owner, GlobalId id, std::vector<Handle> inner)
      : id(id), owner_(owner), inner_(std::move(inner)) {
    ++owner_.oracle_.live_values;
  }
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;
  ~Value() override {
    --owner_.oracle_.live_values;
    owner_.check_freeing(id);
  }

  Payload encode() const override {
    return {.bytes = Writer().put(id).take(), .references = inner_};
  }

  GlobalId id;

 private:
  Actor& owner_;
  const std::vector<Handle> inner_;
};

Actor::Actor(World& world, Oracle& oracle, Node& node, MemberList member_list)
    : world_(world),
      oracle_(oracle),
      node_(node),
      id_(member_list.self),
      runtime_(Runtime::create(node.platform(), std::make_shared<QuietEmbedder>(),
                               std::move(member_list),
                               {.rpc_timeout = 0s, .failure_timeout = kFailureTimeout})) {}

void Actor::start() {
  runtime_->server.set_runner(Request::Language::kCrossLanguage, weak_from_this());
  runtime_->start();
  joined_ = true;
}

void Actor::act() {
  if (!joined_ || !keeping_ || finished_ != nullptr || gone_) return;
  const size_t choice = world_.below(10);
  if (choice == 0) return toggle_context();
  const bool in_context = !contexts_.empty() && !world_.one_in(3);
  const CallScopeGuard scope({in_context ? contexts_[world_.below(contexts_.size())] : 0});
  if (choice <= 3) return call(any_member(), 0, any_padding(), [] {});
  if (choice == 4) return make();
  if (choice <= 6 || held_.empty()) return create(any_member());
  const auto held = held_.begin() + static_cast<int>(world_.below(held_.size()));
  choice == 7 ? fetch(held->handle) : void(held_.erase(held));
}

void Actor::flood() {
  if (!joined_ || finished_ != nullptr || gone_) return;
  const PeerId to = any_member();
  for (int count = 0; count < 320; ++count) call(to, kDeepestNesting, 60'000, [] {});
  create(to);
  if (runtime_->client.held_back() > 0) ++oracle_.seen["held back"];
}

void Actor::release_all() {
  keeping_ = false;
  std::exchange(held_, {});
  for (const GlobalId id : std::exchange(contexts_, {})) {
    oracle_.live_contexts.erase(id);
    runtime_->contexts.leave(id);
  }
}

void Actor::leave() {
  if (gone_) return;
  if (joined_ && finished_ == nullptr) finished_ = &runtime_->begin_shutdown();
  if (finished_ == nullptr || !finished_->is_set()) {
    return node_.at(world_.now() + 2 * world_.delay(), [this] { leave(); });
  }
  ++oracle_.seen[oracle_.dynamic ? "departure" : "shutdown"];
  oracle_.require(!is_fault_free() || runtime_->client.in_flight() == 0,
                  "a graceful shutdown waits for the worker's calls");
  oracle_.require(!is_fault_free() || runtime_->counts().at("transfers") == 0,
                  "a graceful shutdown waits until the references that it sent are taken over");
  stop();
}

void Actor::kill(bool silent) {
  if (gone_) return;
  oracle_.killed = killed_ = true;
  if (id_ == 0 && finished_ != nullptr && !oracle_.dynamic) ++oracle_.seen["coordinator killed"];
  node_.crash(silent);
  stop();
}

void Actor::stop() {
  gone_ = true;
  runtime_->stop();
  release_all();
}

bool Actor::holds_nothing() {
  return std::ranges::all_of(runtime_->counts(), [](const auto& each) { return each.second == 0; });
}

PeerId Actor::any_member() {
  const std::vector<const Member*> members = runtime_->peers.members();
  return members.empty() ? id_ : members[world_.below(members.size())]->id;
}

std::optional<Duration> Actor::any_timeout() {
  return world_.one_in(4) ? std::optional(4 * world_.delay()) : std::nullopt;
}

size_t Actor::any_padding() {
  return world_.one_in(3) ? kBlobPadding : 0;
}

/// With some of this worker's references, which it may drop at once.
Payload Actor::payload(uint64_t ticket, int depth, size_t padding) {
  Payload made{.bytes = Writer().put(ticket).put(depth).take()};
  made.bytes.append(padding, ' ');
  while (!held_.empty() && world_.one_in(2)) {
    const auto held = held_.begin() + static_cast<int>(world_.below(held_.size()));
    made.references.push_back(held->handle);
    if (world_.one_in(2)) held_.erase(held);
  }
  return made;
}

void Actor::call(PeerId to, int depth, size_t padding, Job next) {
  const uint64_t ticket = new_ticket(oracle_);
  const auto started =
      runtime_->client.start(to, {.function = "f"}, payload(ticket, depth, padding), any_timeout());
  await(started, ticket, [this, ticket, depth, next = std::move(next)](Call& ended) {
    if (!ended.failure()) {
      oracle_.require(open_reply(ended) == ticket, "a call gets its own reply");
    } else if (ended.failure()->kind == Failure::Kind::kLost && depth == 0 && !oracle_.dynamic) {
      oracle_.require(killed_ || oracle_.actors[ended.callee]->killed_ || oracle_.partitioned,
                      "survivors do not lose each other");
    }
    next();
  });
}

void Actor::create(PeerId owner) {
  const uint64_t ticket = new_ticket(oracle_);
  const Handle handle = runtime_->references.create(
      owner, {.function = "f"}, payload(ticket, 0, any_padding()), any_timeout());
  await(handle->creation(), ticket, [](Call&) {});
  keep({handle}, true);
}

void Actor::make() {
  const auto value = std::make_shared<Value>(*this, 0, std::vector<Handle>());
  const Handle handle = runtime_->references.make(value);
  value->id = handle->id();
  keep({handle}, true);
}

void Actor::fetch(const Handle& handle) {
  const auto started = runtime_->references.fetch(handle, any_timeout());
  await(started, new_ticket(oracle_),
        [this, id = handle->id(), weak = std::weak_ptr(handle)](Call& ended) {
          if (ended.failure()) {
            oracle_.require(ended.failure()->kind != Failure::Kind::kLost || oracle_.dynamic ||
                                !is_fault_free(),
                            "no value is lost without a fault");
            return;
          }
          ++oracle_.seen["value fetched"];
          oracle_.require(open_reply(ended) == id, "a fetch gets its own value");
          for (HeldReference& held : held_) held.registered |= held.handle == weak.lock();
        });
}

void Actor::await(const std::shared_ptr<Call>& call, uint64_t ticket,
                  std::function<void(Call&)> next) {
  call->when_done([this, call, ticket, next = std::move(next)] {
    ++oracle_.calls[ticket].ends;
    if (call->failure() && call->failure()->kind == Failure::Kind::kTimeout)
      ++oracle_.seen["timeout"];
    if (call->failure() && call->failure()->kind == Failure::Kind::kLost) ++oracle_.seen["loss"];
    runtime_->server.post(call->scope, [call, next] { next(*call); });
  });
}

uint64_t Actor::open_reply(Call& call) {
  const Payload reply = runtime_->codec.open(std::move(call.value()));
  keep(reply.references, false);
  return Reader(reply.bytes).get<uint64_t>();
}

void Actor::keep(const std::vector<Handle>& handles, bool registered) {
  if (!keeping_) return;
  for (const Handle& handle : handles) held_.push_back({handle, registered});
  while (held_.size() > kMostHeld) held_.erase(held_.begin());
}

void Actor::toggle_context() {
  if (contexts_.empty() || world_.one_in(2)) {
    contexts_.push_back(runtime_->contexts.enter());
    CallScope::exchange_context(0);
    oracle_.live_contexts.insert(contexts_.back());
    return;
  }
  std::swap(contexts_[world_.below(contexts_.size())], contexts_.back());
  oracle_.live_contexts.erase(contexts_.back());
  runtime_->contexts.leave(contexts_.back());
  contexts_.pop_back();
}

void Actor::run(const InvocationPtr& invocation) {
  const Payload arguments = invocation->take_arguments();
  Reader in(arguments.bytes);
  const auto ticket = in.get<uint64_t>();
  const auto depth = in.get<int>();
  oracle_.require(++oracle_.calls[ticket].runs == 1, "a function runs at most once");
  if (const GlobalId context = CallScope::current().context;
      is_fault_free() && oracle_.live_contexts.contains(context)) {
    oracle_.require(runtime_->contexts.contains(context), "a live context is there for its calls");
  }
  if (!world_.one_in(3)) keep(arguments.references, false);

  const Job finish = [this, invocation, ticket, handles = arguments.references] {
    answer(invocation, ticket, handles);
  };
  const size_t choice = world_.below(12);
  if (choice == 0) throw std::runtime_error("as planned");
  if (choice == 1) return;  // without an answer
  if (choice <= 3) {
    world_.after(4 * world_.delay(), [this, finish] { node_.post(Lane::kPrompt, finish); });
  } else if (choice <= 6 && depth < kDeepestNesting) {
    call(any_member(), depth + 1, any_padding(), finish);
  } else {
    finish();
  }
}

void Actor::answer(const InvocationPtr& invocation, uint64_t ticket,
                   const std::vector<Handle>& arguments) {
  if (invocation->keeps_result()) {
    invocation->finish(std::make_shared<Value>(*this, invocation->request().subject, arguments));
  } else {
    invocation->reply(payload(ticket, 0, any_padding()));
  }
}

/// Without a fault every holder counts, registered or not.
void Actor::check_freeing(GlobalId id) {
  if (gone_) return;
  ++oracle_.seen["value freed"];
  oracle_.require(node_.is_pool_thread(), "a value is freed on a pool thread");
  for (const auto& holder : oracle_.actors) {
    if (holder->gone_ || runtime_->peers.is_lost(holder->id_)) continue;
    for (const HeldReference& held : holder->held_) {
      const bool counts = held.registered || is_fault_free();
      oracle_.require(!counts || held.handle->id() != id, "a value outlives its holders");
    }
  }
}

}  // namespace gradwire::simulation
