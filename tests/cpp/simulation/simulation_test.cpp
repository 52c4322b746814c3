// Runs the real protocol code of several workers on one thread, under a virtual clock.
// GRADWIRE_SEEDS=START:STOP chooses the seeds; a seed always gives the same run.

#include <gtest/gtest.h>

#include "base/text.h"
#include "simulation/actor.h"

namespace gradwire::simulation {
namespace {

using namespace std::chrono_literals;

/// Longer than any run needs.
constexpr Duration kLongestRun = 60 * kFailureTimeout;

/// One seed's job: a busy period with faults, then a shutdown.
class Scenario {
 public:
  explicit Scenario(uint64_t seed)
      : world_(seed), floods_(seed % 50 == 0), resets_(seed % 4 == 1) {}
  Scenario(const Scenario&) = delete;
  Scenario& operator=(const Scenario&) = delete;
  ~Scenario() { stop_everything(); }

  const Oracle& run() {
    oracle_.dynamic = world_.one_in(3);
    oracle_.dynamic ? plan_dynamic_group() : start_fixed_group();
    plan_work();
    if (!world_.one_in(3)) plan_faults();
    if (resets_) plan_resets();
    const bool shuts_down_while_busy = !oracle_.dynamic && world_.one_in(2);
    if (shuts_down_while_busy) {
      for (const auto& actor : oracle_.actors) at_random_time([this, actor] { leave(*actor); });
    }
    world_.run_for(span_);
    if (!shuts_down_while_busy && world_.one_in(2)) check_at_rest();
    shut_down();
    check_nothing_is_left();
    return oracle_;
  }

 private:
  void at_random_time(Job job) { world_.after(world_.up_to(span_), std::move(job)); }
  Node& node_of(Actor& actor) { return nodes_[actor.runtime().peers.self().id]; }
  Actor& any_actor() { return *oracle_.actors[world_.below(oracle_.actors.size())]; }

  /// Through its node, which may be stalled.
  void post_action(Actor& actor, void (Actor::*action)()) {
    node_of(actor).at(world_.now(), [&actor, action] { (actor.*action)(); });
  }
  void leave(Actor& actor) { post_action(actor, &Actor::leave); }

  void add_member(int rank) {
    const auto id = static_cast<PeerId>(members_.size());
    members_.push_back(
        {id, rank, concat("w", rank), nodes_.emplace_back(world_, nodes_, id).address()});
    nodes_.back().has_resets = resets_;
  }

  void start_actor(MemberList member_list) {
    Node& node = nodes_[member_list.self];
    const auto actor = std::make_shared<Actor>(world_, oracle_, node, std::move(member_list));
    oracle_.actors.push_back(actor);
    actor->start();
  }

  void start_fixed_group() {
    const int size = 2 + static_cast<int>(world_.below(4));
    for (int rank = 0; rank < size; ++rank) add_member(rank);
    for (const Member& member : members_) start_actor({member.id, members_});
  }

  /// Under the lowest rank, and its name, that no live worker has.
  void join() {
    std::set<int> taken;
    for (const Member& member : members_) {
      if (!oracle_.actors[member.id]->gone()) taken.insert(member.rank);
    }
    int rank = 0;
    while (taken.contains(rank)) ++rank;
    if (std::ranges::count(members_, rank, &Member::rank) > 0) ++oracle_.seen["replacement"];
    add_member(rank);
    start_actor({members_.back().id, members_, true});
  }

  void plan_dynamic_group() {
    for (size_t count = 1 + world_.below(3); count > 0; --count) join();
    for (size_t count = 1 + world_.below(3); count > 0; --count) at_random_time([this] { join(); });
    for (size_t count = world_.below(4); count > 0; --count)
      at_random_time([this] { leave(any_actor()); });
  }

  void plan_work() {
    for (size_t count = 10 + world_.below(70); count > 0; --count) {
      at_random_time([this] { post_action(any_actor(), &Actor::act); });
    }
    if (floods_) at_random_time([this] { post_action(any_actor(), &Actor::flood); });
    if (world_.one_in(3))
      at_random_time([this] { node_of(any_actor()).stall(world_.up_to(kFailureTimeout / 3)); });
  }

  void plan_faults() {
    for (size_t count = 1 + world_.below(2); count > 0; --count) {
      // Some come late, during the shutdown.
      world_.after(world_.up_to(span_ + (world_.one_in(3) ? 50ms : 0ms)), [this] {
        if (!world_.one_in(5)) return any_actor().kill(world_.one_in(4));
        oracle_.partitioned = true;
        node_of(any_actor()).stall(kFailureTimeout / 2 + world_.up_to(kFailureTimeout));
      });
    }
  }

  /// They are no fault: nothing may fail for them. Some come during the shutdown.
  void plan_resets() {
    for (size_t count = 1 + world_.below(20); count > 0; --count) {
      world_.after(world_.up_to(span_ + 50ms), [this] {
        ++oracle_.seen["reset"];
        node_of(any_actor()).reset_connections();
      });
    }
  }

  template <class Condition>
  bool eventually_for_all(const Condition& condition) {
    for (const TimePoint end = world_.now() + kLongestRun; world_.now() < end;
         world_.run_for(20ms)) {
      if (std::ranges::all_of(oracle_.actors, [&](const auto& each) { return condition(*each); })) {
        return true;
      }
    }
    return false;
  }

  /// Before any shutdown, which would hide a leak.
  void check_at_rest() {
    for (const auto& actor : oracle_.actors) actor->release_all();
    oracle_.require(eventually_for_all([](Actor& actor) { return actor.holds_nothing(); }),
                    "running workers come to hold nothing");
    oracle_.require(eventually_for_all([&](Actor& actor) { return finds_all_members(actor); }),
                    "live workers find each other");
  }

  bool finds_all_members(Actor& actor) {
    if (actor.gone() || oracle_.partitioned) return true;
    const std::vector<const Member*> found = actor.runtime().peers.members();
    return std::ranges::all_of(members_, [&](const Member& member) {
      return oracle_.actors[member.id]->gone() ||
             std::ranges::count(found, member.id, &Member::id) == 1;
    });
  }

  void shut_down() {
    for (const auto& actor : oracle_.actors) leave(*actor);
    oracle_.require(eventually_for_all([](Actor& actor) { return actor.gone(); }),
                    "the survivors' shutdown ends");
  }

  void stop_everything() {
    for (const auto& actor : oracle_.actors) actor->kill(false);
    world_.run_for(kLongestRun);
  }

  void check_nothing_is_left() {
    stop_everything();
    for (const Oracle::CallRecord& call : oracle_.calls) {
      oracle_.require(call.ends == 1, "every call ends exactly once");
    }
    oracle_.require(oracle_.live_values == 0, "every value is freed");
    for (const auto& actor : oracle_.actors) {
      oracle_.require(actor->holds_nothing(), "stopped workers hold nothing");
      oracle_.require(actor->runtime().weak_from_this().use_count() == 1,
                      "nothing keeps a stopped worker in memory");
    }
    oracle_.seen["call"] = oracle_.calls.size();
  }

  World world_;
  const bool floods_;  // rarely, since it takes long
  const bool resets_;
  const Duration span_ = world_.up_to(world_.one_in(2) ? 30ms : 300ms);
  Nodes nodes_;
  std::vector<Member> members_;
  Oracle oracle_;
};

std::pair<uint64_t, uint64_t> chosen_seeds() {
  std::istringstream in(environment("GRADWIRE_SEEDS").value_or("1:2001"));
  uint64_t start = 0;
  uint64_t stop = 0;
  char colon = 0;
  if (in >> start >> colon >> stop && in.eof() && colon == ':' && start < stop)
    return {start, stop};
  throw Error("GRADWIRE_SEEDS must be a range such as 0:500, not " + in.str());
}

TEST(Simulation, EveryInvariantHoldsUnderDelaysResetsStallsAndKills) {
  const auto [start, stop] = chosen_seeds();
  int failures = 0;
  for (uint64_t seed = start; seed < stop && failures < 20; ++seed) {
    std::string violation;
    try {
      violation = Scenario(seed).run().violation;
    } catch (const std::exception& error) {
      violation = concat("nothing throws, but: ", error.what());
    }
    if (violation.empty()) continue;
    ++failures;
    ADD_FAILURE() << "seed " << seed << " violates the invariant that " << violation;
  }
}

TEST(Simulation, ASeedRepeatsAndTheSeedsReachEveryKindOfEvent) {
  std::set<std::string> kinds;
  for (uint64_t seed = 1; seed <= 200; ++seed) {
    const std::map<std::string, size_t> seen = Scenario(seed).run().seen;
    ASSERT_EQ(Scenario(seed).run().seen, seen) << "seed " << seed;
    for (const auto& [kind, count] : seen) kinds.insert(kind);
  }
  EXPECT_EQ(kinds, (std::set<std::string>{"call", "coordinator killed", "departure", "held back",
                                          "loss", "replacement", "reset", "shutdown", "timeout",
                                          "value fetched", "value freed"}));
}

}  // namespace
}  // namespace gradwire::simulation
