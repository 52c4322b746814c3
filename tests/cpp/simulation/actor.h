#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/runtime.h"
#include "simulation/node.h"
#include "simulation/oracle.h"

namespace gradwire::simulation {

inline constexpr Duration kFailureTimeout = std::chrono::seconds(1);

/// A program that uses a real Runtime at random, and checks what it gets.
class Actor final : public Runner, public std::enable_shared_from_this<Actor> {
 public:
  Actor(World& world, Oracle& oracle, Node& node, MemberList member_list);

  void start();
  /// Does one thing, unless it has not joined yet or has begun to shut down.
  void act();
  /// Sends more than the callee will take at once.
  void flood();
  /// Drops its references and contexts, and keeps no more.
  void release_all();
  /// Shuts down gracefully, as soon as it has joined.
  void leave();
  void kill(bool silent);

  bool gone() const { return gone_; }
  bool holds_nothing();
  Runtime& runtime() { return *runtime_; }

 private:
  class Value;
  using Handle = std::shared_ptr<Reference>;
  using InvocationPtr = std::shared_ptr<Invocation>;
  struct HeldReference {
    Handle handle;
    /// Whether the owner is known to count this holder.
    bool registered = false;
  };

  // As a caller.
  PeerId any_member();
  std::optional<Duration> any_timeout();
  Payload payload(uint64_t ticket, int depth, size_t padding);
  size_t any_padding();
  void call(PeerId to, int depth, size_t padding, Job next);
  void create(PeerId owner);
  void make();
  void fetch(const Handle& handle);
  void await(const std::shared_ptr<Call>& call, uint64_t ticket, std::function<void(Call&)> next);
  uint64_t open_reply(Call& call);
  void keep(const std::vector<Handle>& handles, bool registered);
  void toggle_context();

  // As a callee.
  void run(const InvocationPtr& invocation) override;
  void answer(const InvocationPtr& invocation, uint64_t ticket,
              const std::vector<Handle>& arguments);
  void check_freeing(GlobalId id);

  void stop();
  bool is_fault_free() const { return !oracle_.killed && !oracle_.partitioned; }

  World& world_;
  Oracle& oracle_;
  Node& node_;
  const PeerId id_;
  const std::shared_ptr<Runtime> runtime_;
  std::vector<HeldReference> held_;
  std::vector<GlobalId> contexts_;
  Event* finished_ = nullptr;
  bool joined_ = false;
  bool keeping_ = true;
  bool killed_ = false;
  bool gone_ = false;
};

}  // namespace gradwire::simulation
