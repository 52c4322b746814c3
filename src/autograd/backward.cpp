#include "autograd/backward.h"

#include <ATen/Context.h>
#include <ATen/ops/ones_like.h>

#include "autograd/context_state.h"
#include "autograd/gates.h"
#include "base/text.h"
#include "device/streams.h"
#include "torch_internals/anomaly.h"
#include "torch_internals/engine.h"
#include "torch_internals/identity.h"
#include "torch_internals/leaves.h"

namespace gradwire {
namespace {

PassOptions options_for(GlobalId context, bool keep_graph, bool create_graph) {
  return {.context = context,
          .keep_graph = keep_graph,
          .create_graph = create_graph,
          .deterministic = at::globalContext().deterministicAlgorithms(),
          .check_nan = AnomalyCheck::is_on()};
}

/// Checks the roots, in PyTorch's words, and gives scalars their gradient of one.
edge_list edges_of(const std::vector<at::Tensor>& roots, std::vector<at::Tensor>& gradients) {
  if (roots.empty()) throw Error("No tensors provided for gradient computation");
  if (!gradients.empty() && gradients.size() != roots.size()) {
    throw Error(concat("got ", roots.size(), " roots but ", gradients.size(), " gradients"));
  }
  gradients.resize(roots.size());
  edge_list edges;
  for (size_t i = 0; i < roots.size(); ++i) {
    const at::Tensor& root = roots[i];
    at::Tensor& gradient = gradients[i];
    if (!root.defined() || !root.requires_grad())
      throw Error(concat("requires_grad not set on root ", i));
    if (!gradient.defined() && (root.numel() != 1 || root.is_complex())) {
      throw Error(concat("root ", i,
                         " is not a scalar, all roots need to be scalar and real unless "
                         "their gradients are given"));
    }
    if (!root.grad_fn())
      throw Error(concat("root ", i, " does not have a valid gradient function"));
    if (!gradient.defined()) gradient = at::ones_like(root);
    if (!root.is_nested() && gradient.sizes() != root.sizes()) {
      throw Error(concat("root ", i, " has the shape ", root.sizes(), ", but its gradient has ",
                         gradient.sizes()));
    }
    edges.push_back(gradient_edge_of(root));
  }
  return edges;
}

bool uses_device_threads(const LocalSubgraph& subgraph) {
  const auto on_device = [](Node* node) { return node->stream().has_value(); };
  return device_threads_enabled() && (std::ranges::any_of(subgraph.others, on_device) ||
                                      std::ranges::any_of(subgraph.recvs, on_device));
}

TracePoint trace_point_of_task(int task) {
  return {TracePoint::Kind::kEngineDrivenBackward, 0, static_cast<uint64_t>(task)};
}

/// Gives a stopped pass's failure the form that the user's own engine call should throw.
template <class Action>
auto with_failure_raised(Embedder& embedder, Pass& pass, const Action& action) {
  try {
    return action();
  } catch (const Pass::Stopped&) {
    if (const auto failure = pass.failure(); failure && pass.engine_driven)
      embedder.raise(*failure);
    throw;
  }
}

}  // namespace

/// The root's handle on a pass that the user's own engine call runs. The graph task owns it through
/// a final callback, which does not run if the task fails; then the destructor stops the peers.
class Backward::EngineDrivenPass {
 public:
  EngineDrivenPass(Backward& backward, std::shared_ptr<Pass> pass, WorkTracker::Token token)
      : backward_(backward.env_.share(&backward)),
        pass_(std::move(pass)),
        token_(std::move(token)) {
    backward.set_pass_of_task(task_, pass_);
  }
  EngineDrivenPass(const EngineDrivenPass&) = delete;
  EngineDrivenPass& operator=(const EngineDrivenPass&) = delete;

  ~EngineDrivenPass() {
    reader_.reset();
    backward_->set_pass_of_task(task_, nullptr);
    backward_->env_.timeline.end(trace_point_of_task(task_));
    if (ended_) return;
    backward_->table_.fail(*pass_, {.message = "the backward pass failed on its root"});
    try {
      backward_->table_.end_as_root(*pass_);
    } catch (const std::exception&) {  // ignored: an interrupt, while an error is on its way up
    }
  }

  /// Keeps other trainers' steps out until the pass ends. The task must have no other thread.
  void lock_parameters() {
    reader_.emplace(backward_->env_.parameter_lock, pass_->options.context,
                    backward_->peers_.self().id);
  }

  void end() {
    reader_.reset();
    join_default_streams();  // for functions that read `.grad`
    ended_ = true;
    backward_->table_.end_as_root(*pass_);
    if (const auto failure = pass_->failure()) backward_->env_.embedder.raise(*failure);
  }

 private:
  const std::shared_ptr<Backward> backward_;
  const std::shared_ptr<Pass> pass_;
  const WorkTracker::Token token_;
  const int task_ = running_task_id();
  std::optional<ParameterLock::Reader> reader_;
  bool ended_ = false;
};

Backward::Backward(const Environment& env, Peers& peers, MessageCodec& codec, RpcClient& client,
                   RpcServer& server, DeviceSendQueue& send_queue, Contexts& contexts,
                   WorkTracker& work_tracker)
    : env_(env),
      peers_(peers),
      client_(client),
      server_(server),
      contexts_(contexts),
      work_tracker_(work_tracker),
      table_(env, peers, codec, send_queue, contexts,
             [this](std::shared_ptr<Pass> pass, Frontier seeds) {
               const CallScope scope{pass->options.context, true};
               server_.post(scope, [this, pass = std::move(pass), seeds = std::move(seeds)] {
                 serve(pass, seeds);
                 table_.end_as_peer(*pass);
               });
             }),
      recorder_(env, peers, codec, contexts, *this) {
  initialize_engine();
}

void Backward::run(GlobalId context, const std::vector<at::Tensor>& roots,
                   std::vector<at::Tensor> gradients, bool retain_graph, bool create_graph) {
  contexts_.get(context);
  const Span span(env_.timeline, {TracePoint::Kind::kBackward, peers_.self().id});
  const edge_list edges = edges_of(roots, gradients);
  PassOptions options = options_for(context, retain_graph || create_graph, create_graph);
  options.into_context = true;
  const LocalSubgraph subgraph = discover(edges, options);

  const WorkTracker::Token token = work_tracker_.begin();
  const CallScopeGuard scope({context, true});  // for calls that hooks and checkpoints make
  const ParameterLock::Reader reader(env_.parameter_lock, context, peers_.self().id);
  const std::shared_ptr<Pass> pass = start(std::move(options), subgraph);
  run_subgraph(pass, subgraph, edges, std::move(gradients));
  table_.end_as_root(*pass);
  if (const auto failure = pass->failure()) env_.embedder.raise(*failure);
}

std::shared_ptr<Pass> Backward::start(PassOptions options, const LocalSubgraph& subgraph) {
  std::shared_ptr<Pass> pass = table_.start_as_root(std::move(options), subgraph);
  const Duration timeout = client_.default_timeout();
  pass->timeout = timeout;
  pass->timed_out = [this, timeout](const std::set<PeerId>& unfinished) {
    std::string names;
    for (const PeerId peer : unfinished) names += " " + peers_.member(peer).name;
    return client_.timed_out(unfinished.empty() ? peers_.self().id : *unfinished.begin(), timeout,
                             concat("its part of a backward pass (still in it:", names, ")"));
  };
  return pass;
}

std::shared_ptr<Pass> Backward::start_engine_driven(Recv& first) {
  env_.refuse_if_inherited();
  MutexLock lock(start_mutex_);
  if (auto started = pass_of_current_task()) return started;
  GlobalId context = first.remote_edge.send.context;
  if (is_implicit(context) && CallScope::current_context() != 0)
    context = CallScope::current_context();
  PassOptions options =
      options_for(context, running_task_keeps_graph(), c10::GradMode::is_enabled());
  const LocalSubgraph subgraph = discover_running(first, options);
  const bool has_one_thread = !uses_device_threads(subgraph);
  if (options.deterministic && !has_one_thread) {
    // The peers' fixed order needs this worker's Sends to wait in theirs, which takes one thread.
    options.deterministic = false;
    TORCH_WARN(
        "gradwire: this backward pass is not repeatable, because torch's device threads run "
        "it. Start it inside its autograd context, and leave multithreading off there.");
  }
  note_plain_pass(options);
  WorkTracker::Token token = work_tracker_.begin();
  env_.timeline.begin(trace_point_of_task(running_task_id()));
  std::shared_ptr<Pass> pass = start(std::move(options), subgraph);
  pass->engine_driven = true;
  const auto run = std::make_shared<EngineDrivenPass>(*this, pass, std::move(token));
  queue_final_callback([run] { run->end(); });
  lock.unlock();
  if (has_one_thread) run->lock_parameters();
  return pass;
}

void Backward::serve(const std::shared_ptr<Pass>& pass, const Frontier& seeds) {
  const Span span(env_.timeline, {TracePoint::Kind::kBackward, creator_of(pass->id), pass->id});
  try {
    edge_list starts;
    for (const SendId& seed : seeds) {
      const std::shared_ptr<ContextState> state = contexts_.state_of(seed);
      NodePtr send = state ? state->find_send(seed.id) : NodePtr();
      if (!send) contexts_.not_found(seed.context).raise();
      starts.emplace_back(std::move(send), 0);
    }
    const LocalSubgraph subgraph = discover(starts, pass->options);
    table_.require(*pass, subgraph);
    std::optional<AnomalyCheck> anomaly_check;
    if (pass->options.check_nan) anomaly_check.emplace();
    run_subgraph(pass, subgraph, {}, {});
  } catch (const std::exception&) {
    fail_locally(*pass, std::current_exception());
  }
}

/// Leaves any error in `pass`.
void Backward::run_subgraph(const std::shared_ptr<Pass>& pass, const LocalSubgraph& subgraph,
                            const edge_list& roots, variable_list gradients) {
  std::optional<int> task;
  const GateHooks hooks{
      .on_start = [&](int id) { set_pass_of_task(*(task = id), pass); },
      .open_gradient =
          [this](IncomingMessage incoming) { return table_.open_gradient(std::move(incoming)); }};
  bool failed = false;
  try {
    pass->check();
    std::shared_ptr<ContextState> state;
    std::optional<Capture> capture;
    if (pass->options.into_context) {
      state = contexts_.get(pass->options.context);
      capture.emplace(env_, subgraph, state->gradients, find_replicated_);
      note_context_pass(pass->options.context, *state, *capture);
    } else {
      note_plain_pass(pass->options);
    }
    run_gated(*pass, subgraph, roots, std::move(gradients), capture ? &*capture : nullptr, hooks);
  } catch (const std::exception&) {
    failed = true;
    fail_locally(*pass, std::current_exception());
  }
  if (!task) return;
  set_pass_of_task(*task, nullptr);
  if (failed) flush_engine_queue();
}

void Backward::note_plain_pass(const PassOptions& options) {
  const std::shared_ptr<ContextState> state =
      options.wanted ? nullptr : contexts_.find(options.context);
  if (state) state->had_plain_pass = true;
}

void Backward::note_context_pass(GlobalId context, ContextState& state, const Capture& capture) {
  state.had_context_pass = true;
  if (capture.has_user_code()) state.had_user_backward = true;
  std::vector<const void*> leaves;
  leaves.reserve(capture.captured().size());
  for (const Edge& end : capture.captured()) {
    leaves.push_back(identity_of(*leaf_of(*end.function)));
  }
  contexts_.unused_gradients.add(context, leaves);
}

void Backward::fail_locally(Pass& pass, const std::exception_ptr& error) {
  Failure failure = env_.embedder.describe(error);
  failure.kind = Failure::Kind::kBackward;
  failure.worker = peers_.self().name;
  failure.message = concat("The backward pass failed on worker '", failure.worker,
                           "'. Error on Node ", peers_.self().rank, ": ", failure.message);
  table_.fail(pass, std::move(failure));
}

at::Tensor Backward::run(const Send& send) {
  const std::shared_ptr<Pass> pass = pass_of_current_task();
  if (!pass) throw Error("a gradwire::Send can run only behind its Recv");
  if (!pass->engine_driven) return {};  // its gate brings the gradient
  return with_failure_raised(env_.embedder, *pass, [&] {
    return table_.open_gradient(pass->take(send.remote_edge.send.id).incoming);
  });
}

void Backward::run(Recv& recv, const at::Tensor& gradient) {
  if (running_task_id() < 0) {
    throw Error("a gradwire::Recv can run only in a backward pass");
  }
  std::shared_ptr<Pass> pass = pass_of_current_task();
  if (!pass) pass = start_engine_driven(recv);
  with_failure_raised(env_.embedder, *pass, [&] { pass->check(); });
  if (pass->options.includes(recv.remote_edge)) table_.post_gradient(*pass, recv, gradient);
}

std::shared_ptr<Pass> Backward::pass_of_current_task() {
  const MutexLock lock(mutex_);
  const auto entry = tasks_.find(running_task_id());
  return entry == tasks_.end() ? nullptr : entry->second;
}

void Backward::set_pass_of_task(int task, std::shared_ptr<Pass> pass) {
  const MutexLock lock(mutex_);
  if (pass) {
    tasks_[task] = std::move(pass);
  } else {
    tasks_.erase(task);
  }
}

}  // namespace gradwire
