#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "autograd/upstream_cache.h"
#include "base/mutex.h"

namespace gradwire {

/// A cache that computes the frontiers of one context's Sends, in total time linear in the graph.
///
/// Each node is visited once and reduced to a summary of the Recvs upstream of it. A stretch of
/// graph that adds no Recv has one summary, so later walks skip it. Thread-safe.
class Frontiers {
  struct Summary;

 public:
  /// The intermediate results for the tensors of one message. With many tensors, a wide summary is
  /// searched and merged once for all of them, and they refer to its Sends as groups. For one
  /// thread.
  class Message {
   public:
    /// `tensors` bounds the number of its Sends. New groups take their ids from `numbers`.
    Message(PeerId self, std::atomic<uint64_t>& numbers, size_t tensors);

   private:
    friend class Frontiers;

    const bool uses_groups_;
    FrontierMerger merger_;
    /// These two stay empty unless `uses_groups_`.
    std::unordered_set<const Summary*> searched_;
    std::unordered_map<const Summary*, Upstream> merged_;
  };

  /// With a `cache`, walks end soon after they reach nodes that other Frontiers have visited.
  explicit Frontiers(std::shared_ptr<UpstreamCache> cache = nullptr) : cache_(std::move(cache)) {}
  Frontiers(const Frontiers&) = delete;
  Frontiers& operator=(const Frontiers&) = delete;
  ~Frontiers();

  /// For a new Send, named `send_id`, of a tensor whose history starts at `history`.
  RemoteEdge remote_edge(SendId send_id, const NodePtr& history, Message& message);

 private:
  /// One Recv, with `parts` for what its dependency edges lead to; or an entry of the cache; or
  /// the union of `parts`.
  struct Summary {
    size_t serial;  // above those of its parts
    const Recv* recv;
    std::vector<Summary*> parts;  // by serial
    /// What `nearest` has pruned from a union. Other unions still have these as parts, and to see
    /// that they are covered would otherwise take a walk through the whole history.
    std::vector<Summary*> pruned = {};
    std::shared_ptr<const Upstream> cached = nullptr;

    bool is_union() const { return recv == nullptr && !cached; }
  };

  /// With a cache, appends the nodes that it visits to `visited`.
  Summary* summarise(Node* start, std::vector<Node*>& visited) REQUIRES(mutex_);
  bool summarise_from_cache(Node* node) REQUIRES(mutex_);
  void add_to_cache(const std::vector<Node*>& nodes, const Summary* summary,
                    const Upstream& upstream);
  Summary* combine(Node& node) REQUIRES(mutex_);
  Upstream upstream_of(Summary* summary, Message& message);
  std::vector<Summary*> nearest(Summary* summary, Message& message);

  const std::shared_ptr<UpstreamCache> cache_;

  Mutex mutex_;
  std::deque<Summary> summaries_ GUARDED_BY(mutex_);
  /// Null for a node with no Recv upstream.
  std::unordered_map<Node*, Summary*> known_ GUARDED_BY(mutex_);
  /// Keeps the nodes in `known_` alive, so that their addresses stay theirs.
  std::vector<NodePtr> starts_ GUARDED_BY(mutex_);
  std::vector<const Node*> added_to_cache_ GUARDED_BY(mutex_);
  /// The number of cached nodes that were walked all the same, and the greatest depth among them.
  size_t revisited_ GUARDED_BY(mutex_) = 0;
  uint64_t revisited_depth_ GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire
