#include "autograd/weight_stash.h"
#include "base/mutex.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <unordered_map>

#include "autograd/context_state.h"
#include "autograd/contexts.h"
#include "autograd/discovery.h"
#include "base/text.h"
#include "device/streams.h"
#include "rpc/call_scope.h"
#include "torch_internals/engine.h"
#include "torch_internals/identity.h"
#include "torch_internals/leaves.h"
#include "torch_internals/saved_variables.h"

namespace gradwire {
namespace {

/// The most versions of one parameter that a context holds for graphs that cannot be found.
constexpr ptrdiff_t kMostHeldVersions = 8;
/// The most views and casts between a parameter and the operation that saves it.
constexpr int kMostViews = 3;

constexpr std::string_view kStaleCheckpoint =
    "another trainer updated a shared parameter between this trainer's forward and backward "
    "passes, and an activation checkpoint or a saved-tensor hook would use the new value. Turn "
    "those off for the shared module, or let the trainers take turns";

std::atomic<size_t> live_copies = 0;

bool overlaps(const at::Tensor& tensor, const c10::Storage& storage, size_t first, size_t end) {
  if (!tensor.storage().is_alias_of(storage)) return false;
  const auto [own_first, own_end] = byte_range_of(tensor);
  return own_first < end && first < own_end;
}

std::shared_ptr<const c10::Storage> copy_of(const c10::Storage& storage) {
  const c10::NoGradGuard no_grad;
  const at::Tensor bytes =
      at::empty({0}, at::TensorOptions(at::kByte).device(storage.device())).set_(storage);
  const auto* copy = new c10::Storage(bytes.clone().storage());
  ++live_copies;
  return {copy, [](const c10::Storage* each) {
            delete each;
            --live_copies;
          }};
}

/// Gives a node the stashed weight in place of the parameter, or the view of it, that it saved.
void use_stashed_weight(SavedVariable& saved, std::shared_ptr<StashedWeight> weight) {
  at::Tensor tensor = with_storage(data_of(saved), *weight->copy);
  replace_saved(saved, [weight = std::move(weight), tensor = std::move(tensor)] {
    TORCH_CHECK(!weight->overwritten,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: this trainer updated a parameter of shape ",
                tensor.sizes(), " between its forward and backward passes");
    if (!tensor.is_cpu()) wait_default_streams();
    record_current_stream(tensor);
    return tensor;
  });
}

/// Whether the tensor has not been changed in place since it was saved.
bool is_current(const SavedVariable& saved) {
  return saved_version_of(saved) == VersionCounter(data_of(saved)).current();
}

/// The hook that fails a node whose checkpoint would recompute with updated weights.
class StaleCheckpoint final : public torch::autograd::FunctionPreHook {
 public:
  variable_list operator()(const variable_list& /*gradients*/) override {
    throw Error(std::string(kStaleCheckpoint));
  }
};

/// The hook that keeps an observer for as long as its node lives, which a lease may not.
class ObserverHolder final : public torch::autograd::FunctionPreHook {
 public:
  explicit ObserverHolder(std::shared_ptr<NodeObserver> observer)
      : observer_(std::move(observer)) {}
  variable_list operator()(const variable_list& gradients) override { return gradients; }

 private:
  const std::shared_ptr<NodeObserver> observer_;
};

/// Whether an input of `node`, or of a chain of views that is one, is a leaf that `matches`.
bool takes_any(const Node& node, c10::function_ref<bool(const void* identity)> matches) {
  return std::ranges::any_of(node.next_edges(), [&](const Edge& edge) {
    Node* input = edge.function.get();
    for (int views = 0; input != nullptr && views <= kMostViews; ++views) {
      if (const at::Tensor* leaf = leaf_of(*input)) return matches(identity_of(*leaf));
      bool saves = false;
      visit_saved(*input, [&](SavedVariable&) { saves = true; });
      input = !saves && input->num_outputs() == 1 ? input->next_edge(0).function.get() : nullptr;
    }
    return false;
  });
}

}  // namespace

struct WeightStash::State {
  struct Held {
    std::shared_ptr<StashedWeight> weight;
    uint64_t messages;
  };

  /// Points the saved tensors of `node` that are out of date at the weights in `held`.
  void restore(Node& node) {
    visit_saved(node, [this](SavedVariable& saved) {
      const at::Tensor& data = data_of(saved);
      if (!has_plain_storage(data) || is_current(saved)) return;
      if (auto weight = find_held(data, saved_version_of(saved))) {
        use_stashed_weight(saved, std::move(weight));
      }
    });
  }

  std::shared_ptr<StashedWeight> find_held(const at::Tensor& saved, uint32_t version) {
    const MutexLock lock(mutex);
    const auto [first, last] = held.equal_range(storage_key_of(saved.storage()));
    for (const auto& [storage, each] : std::ranges::subrange(first, last)) {
      const StashedWeight& weight = *each.weight;
      if (weight.version == version &&
          overlaps(saved, weight.original, weight.first_byte, weight.end_byte)) {
        return each.weight;
      }
    }
    return nullptr;
  }

  /// For a node that no update has found.
  void refuse_stale_hooks(Node& node) {
    bool has_hooks = false;
    visit_saved(node, [&](SavedVariable& saved) { has_hooks |= is_held_by_hooks(saved); });
    if (!has_hooks) return;
    const auto is_updated = [this](const void* leaf) {
      const MutexLock lock(mutex);
      return updated.contains(leaf);
    };
    if (takes_any(node, is_updated)) throw Error(std::string(kStaleCheckpoint));
  }

  /// In an implicit context, which has graphs of all ages, only this state's `functions` count.
  void before_node(Node& node, bool inner, bool is_implicit) {
    thread_local const Node* outermost = nullptr;
    if (!inner) outermost = &node;
    restore(node);
    if (!is_implicit) refuse_stale_hooks(node);
    const at::Tensor* leaf = inner ? leaf_of(node) : nullptr;
    if (leaf == nullptr) return;
    const MutexLock lock(mutex);
    if (is_implicit && !functions.contains(outermost)) return;
    if (updated.contains(identity_of(*leaf))) throw Error(std::string(kStaleCheckpoint));
  }

  /// All that the context has had. Guarded by the lock that orders updates.
  std::unordered_multimap<const void*, std::weak_ptr<StashedWeight>> all;

  Mutex mutex;
  std::unordered_multimap<const void*, Held> held GUARDED_BY(mutex);
  /// The parameters that were updated while the context lived, which a checkpoint must not use
  /// again. An implicit context notes them only if it has a custom Function, whose backward may
  /// repeat a forward pass, as a reentrant checkpoint does.
  std::unordered_set<const void*> updated GUARDED_BY(mutex);
  /// The nodes of those custom Functions.
  std::unordered_set<const Node*> functions GUARDED_BY(mutex);
};

WeightStash::WeightStash() = default;
WeightStash::~WeightStash() = default;

struct WeightUpdate::Weight {
  const at::Tensor* parameter;  // dangles once the constructor is done
  c10::Storage storage;
  std::pair<size_t, size_t> bytes;
  VersionCounter counter;
  uint32_t version;
  std::shared_ptr<const c10::Storage> copy = nullptr;
  /// Whether a graph that was not found may have saved it.
  bool saved_elsewhere = false;
  /// The known references to its accumulator: the caller's, and the edges of the graphs found.
  size_t edges = 0;
};

struct WeightUpdate::Graph {
  GlobalId context;
  std::shared_ptr<ContextState> state;
  /// By the index of the weight.
  std::unordered_map<size_t, std::shared_ptr<StashedWeight>> stashed = {};
  std::vector<std::shared_ptr<StashedWeight>> to_hold = {};
  std::vector<const void*> updated = {};
  std::vector<Node*> functions = {};

  WeightStash::State& stash() const {
    auto& stash = state->weights.state_;
    if (!stash) stash = std::make_shared<WeightStash::State>();
    return *stash;
  }
};

WeightUpdate::WeightUpdate(Contexts& contexts, PeerId self, PeerId trainer,
                           const std::vector<const at::Tensor*>& parameters,
                           bool holds_accumulators)
    : self_(self), trainer_(trainer) {
  bool any_other = false;
  bool any_stashed = false;
  for (auto& [context, state] : contexts.all()) {
    any_other = any_other || creator_of(context) != trainer;
    any_stashed = any_stashed || state->weights.state_;
    graphs_.push_back({context, std::move(state)});
  }
  if (!any_other && !any_stashed) return;
  for (const at::Tensor* each : parameters) {
    if (has_plain_storage(*each) && !each->is_inference()) {
      const VersionCounter counter(*each);
      weights_.push_back({each, each->storage(), byte_range_of(*each), counter, counter.current()});
    }
  }
  if (!any_other) return;

  // The trainer's own graphs come first, so that a node which it shares stays its own.
  std::ranges::stable_partition(
      graphs_, [&](const Graph& graph) { return creator_of(graph.context) == trainer; });
  std::unordered_set<Node*> seen;
  std::vector<std::vector<NodePtr>> sends;  // keeps the nodes in `seen` alive
  for (Graph& graph : graphs_) {
    std::vector<Node*> nodes;
    for (const NodePtr& send : sends.emplace_back(graph.state->sends())) {
      append_reachable(*send, seen, nodes);
    }
    if (creator_of(graph.context) == trainer) continue;
    if (!nodes.empty()) stash_reachable(graph, nodes);
    if (is_implicit(graph.context) && graph.functions.empty()) continue;
    for (const Weight& weight : weights_) graph.updated.push_back(identity_of(*weight.parameter));
  }

  std::unordered_map<const Node*, size_t*> edges;
  for (Weight& weight : weights_) {
    if (const NodePtr node = existing_accumulator(*weight.parameter)) {
      weight.edges = holds_accumulators ? 1 : 0;
      edges.emplace(node.get(), &weight.edges);
    }
  }
  for (const Node* node : seen) {  // NOLINT(*-pointer-iteration-order): it only counts
    for (const Edge& edge : node->next_edges()) {
      if (const auto found = edges.find(edge.function.get()); found != edges.end()) {
        ++*found->second;
      }
    }
  }

  for (size_t i = 0; i < weights_.size(); ++i) {
    weights_[i].saved_elsewhere = may_be_saved_elsewhere(weights_[i]);
    if (!weights_[i].saved_elsewhere) continue;
    for (Graph& graph : graphs_) {
      // An implicit context has no end at which to drop what it holds.
      if (creator_of(graph.context) == trainer || is_implicit(graph.context)) continue;
      WeightStash::State& stash = graph.stash();
      MutexLock lock(stash.mutex);
      ptrdiff_t versions = 0;
      bool has_grown = true;
      const auto [first, last] = stash.held.equal_range(storage_key_of(weights_[i].storage));
      for (const auto& [storage, held] : std::ranges::subrange(first, last)) {
        if (held.weight->first_byte != weights_[i].bytes.first) continue;
        ++versions;
        has_grown = has_grown && held.messages != graph.state->weights.messages_;
      }
      lock.unlock();
      // The graphs of this worker's own contexts grow without a message.
      if ((has_grown || creator_of(graph.context) == self) && versions < kMostHeldVersions) {
        graph.to_hold.push_back(this->stash(graph, i));
      }
    }
  }
}

WeightUpdate::~WeightUpdate() = default;

void WeightUpdate::stash_reachable(Graph& graph, const std::vector<Node*>& nodes) {
  std::unordered_multimap<const void*, size_t> by_storage;
  for (size_t i = 0; i < weights_.size(); ++i) {
    by_storage.emplace(storage_key_of(weights_[i].storage), i);
  }
  std::vector<Node*> with_user_hooks;
  for (Node* node : nodes) {
    if (graph.state->weights.state_) graph.stash().restore(*node);
    bool has_user_hooks = false;
    visit_saved(*node, [&](SavedVariable& saved) {
      has_user_hooks = has_user_hooks || is_held_by_hooks(saved);
      const at::Tensor& data = data_of(saved);
      if (!has_plain_storage(data) || !is_current(saved)) return;
      const auto [first, last] = by_storage.equal_range(storage_key_of(data.storage()));
      const auto found = std::find_if(first, last, [&](const auto& entry) {
        const Weight& weight = weights_[entry.second];
        return overlaps(data, weight.storage, weight.bytes.first, weight.bytes.second);
      });
      if (found != last) use_stashed_weight(saved, stash(graph, found->second));
    });
    if (has_user_hooks) with_user_hooks.push_back(node);
    if (is_custom_function(*node)) graph.functions.push_back(node);
  }

  if (with_user_hooks.empty()) return;
  std::unordered_set<const void*> leaves;
  for (const Weight& weight : weights_) leaves.insert(identity_of(*weight.parameter));
  for (Node* node : with_user_hooks) {
    if (takes_any(*node, [&](const void* leaf) { return leaves.contains(leaf); }))
      node->add_pre_hook(std::make_unique<StaleCheckpoint>());
  }
}

/// A graph that was not found shows in the counts of references. If it uses the parameter, the
/// accumulator has more edges than were found. If it saved the parameter, or a view of it, then the
/// parameter or its memory has more holders than are known.
bool WeightUpdate::may_be_saved_elsewhere(const Weight& weight) const {
  const at::Tensor& parameter = *weight.parameter;
  const NodePtr accumulator = existing_accumulator(parameter);
  if (!accumulator || static_cast<size_t>(accumulator.use_count()) <= weight.edges + 1) {
    return false;
  }
  size_t known = 3;  // the program, the caller and the accumulator
  for (const Graph& graph : graphs_) known += graph.state->gradients.holds(parameter) ? 1 : 0;
  // `weight` and the parameter hold the memory, as does each stash.
  size_t known_of_memory = 2;
  for (const Graph& graph : graphs_) {
    if (!graph.state->weights.state_) continue;
    const auto [first, last] = graph.stash().all.equal_range(storage_key_of(weight.storage));
    known_of_memory +=
        std::count_if(first, last, [](const auto& entry) { return !entry.second.expired(); });
  }
  return parameter.use_count() > known || weight.storage.use_count() > known_of_memory;
}

std::shared_ptr<StashedWeight> WeightUpdate::stash(Graph& graph, size_t index) {
  std::shared_ptr<StashedWeight>& stashed = graph.stashed[index];
  if (stashed) return stashed;
  Weight& weight = weights_[index];
  if (!weight.copy) {
    weight.copy = copy_of(weight.storage);
    // Parameters may be views of one buffer.
    if (weight.storage.nbytes() > weight.bytes.second - weight.bytes.first) {
      for (Weight& other : weights_) {
        if (other.storage.is_alias_of(weight.storage)) other.copy = weight.copy;
      }
    }
  }
  // NOLINTNEXTLINE(modernize-make-shared): clang before 16 cannot do that for an aggregate
  stashed.reset(new StashedWeight{weight.storage, weight.bytes.first, weight.bytes.second,
                                  weight.version, weight.copy});
  graph.stash().all.emplace(storage_key_of(weight.storage), stashed);
  return stashed;
}

void WeightUpdate::finish(const std::function<bool(GlobalId)>& overlapped) {
  std::unordered_set<const void*> storages;
  for (Weight& weight : weights_) {
    storages.insert(storage_key_of(weight.storage));
    // An update through `.data` keeps the version, by which a held weight is found.
    if (weight.saved_elsewhere && weight.counter.current() == weight.version) {
      weight.counter.increment();
    }
  }
  for (Graph& graph : graphs_) {
    WeightStash& weights = graph.state->weights;
    const PeerId creator = creator_of(graph.context);
    if (weights.state_) {
      std::erase_if(weights.state_->all, [&](const auto& entry) {
        const auto weight = entry.second.lock();
        if (weight && creator == trainer_ && storages.contains(entry.first)) {
          weight->overwritten = true;
        }
        return !weight;
      });
    }
    if (!graph.to_hold.empty() && overlapped(graph.context)) graph.to_hold.clear();
    if (graph.to_hold.empty() && graph.updated.empty()) continue;

    WeightStash::State& stash = graph.stash();
    {
      const MutexLock lock(stash.mutex);
      for (const auto& weight : graph.to_hold) {
        stash.held.emplace(storage_key_of(weight->original),
                           WeightStash::State::Held{weight, weights.messages_});
      }
      stash.updated.insert(graph.updated.begin(), graph.updated.end());
      std::erase_if(graph.functions, [&](const Node* node) {
        stash.mutex.assume_held();
        return !stash.functions.insert(node).second;
      });
    }
    if (!weights.observer_) {
      weights.observer_ = std::make_shared<NodeObserver>(
          NodeObserver::Reach::kProcess, [state = weights.state_, context = graph.context,
                                          is_own = creator == self_](Node& node, bool inner) {
            const GlobalId current = CallScope::current_context();
            if (current == context || (current == 0 && is_own) || is_implicit(context)) {
              state->before_node(node, inner, is_implicit(context));
            }
          });
    }
    if (!is_implicit(graph.context)) continue;
    for (Node* node : graph.functions) {
      node->add_pre_hook(std::make_unique<ObserverHolder>(weights.observer_));
    }
  }
}

size_t WeightUpdate::copies() {
  return live_copies;
}

}  // namespace gradwire
