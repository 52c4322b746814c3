#include "rpc/server.h"

#include "rpc/profiler_range.h"

namespace gradwire {

RpcServer::RpcServer(const Environment& env, Peers& peers, const MessageCodec& codec,
                     FlowControl& flow, DeviceSendQueue& send_queue, WorkTracker& work_tracker)
    : env_(env),
      peers_(peers),
      codec_(codec),
      flow_(flow),
      send_queue_(send_queue),
      work_tracker_(work_tracker) {
  serve(Request::Service::kCall, [this](const auto& invocation) { run_function(invocation); });
  peers.handle(MessageType::kRequest,
               [this](PeerId from, Reader& in, Frame& frame) { on_request(from, in, frame); });
}

void RpcServer::serve(Request::Service service, Service routine) {
  services_[static_cast<size_t>(service)] = std::move(routine);
}

void RpcServer::set_runner(Request::Language language, std::weak_ptr<Runner> runner) {
  runners_[static_cast<size_t>(language)] = std::move(runner);
}

void RpcServer::run_function(const std::shared_ptr<Invocation>& invocation) {
  const auto runner = runners_[static_cast<size_t>(invocation->request().language)].lock();
  if (!runner) {
    throw Error(invocation->request().is_cross_language()
                    ? "this worker serves no functions"
                    : "this is a C++ worker, which runs no Python functions or methods; call a "
                      "function that it has defined, by its name as a string");
  }
  runner->run(invocation);
}

void RpcServer::on_request(PeerId from, Reader& in, Frame& frame) {
  const size_t size = size_of(frame);
  const auto number = in.get<uint64_t>();
  Request request = Request::read(in);
  auto invocation = std::make_shared<Invocation>(
      env_, peers_, codec_, send_queue_, from, number, std::move(request),
      codec_.receive(from, in, frame), work_tracker_.begin());
  inbound_.add(*invocation, env_.scheduler.now());
  const uint32_t depth = invocation->scope().depth;
  invocation->request_bytes = size;
  // Two words, which std::function stores without allocating.
  Refusal refuse = [this, &refused = *invocation](const std::string& reason) {
    flow_.started(refused.caller(), refused.request_bytes, refused.scope().depth);
    refused.fail_here(Failure{.message = reason});
  };
  Job handler = [this, invocation = std::move(invocation)] {
    flow_.started(invocation->caller(), invocation->request_bytes, invocation->scope().depth);
    if (peers_.is_lost(peers_.self().id)) return;  // a worker that has stopped starts nothing
    const ThreadReset reset(env_, peers_);
    const CallScopeGuard scope(invocation->scope());
    const ParameterLock::Reader reader(env_.parameter_lock, invocation->scope().context,
                                       invocation->caller());
    invocation->list_node.note_started();
    const Span span(env_.timeline, {TracePoint::Kind::kRun, invocation->caller(),
                                    invocation->number(), invocation->request().name()});
    const ProfilerRange range(ProfilerRange::Verb::kServe, invocation->request(), peers_,
                              invocation->caller());
    try {
      services_[static_cast<size_t>(invocation->request().service)](invocation);
    } catch (const std::exception&) {
      invocation->fail_here(std::current_exception());
    }
  };
  if (joined_ == nullptr || (joined_->done().is_set() && !joined_->failure())) {
    return env_.scheduler.post_call(depth, std::move(handler), std::move(refuse));
  }
  joined_->when_done(
      [this, depth, handler = std::move(handler), refuse = std::move(refuse)]() mutable {
        if (joined_->failure()) return refuse(joined_->failure()->message);
        env_.scheduler.post_call(depth, std::move(handler), std::move(refuse));
      });
}

void RpcServer::post(CallScope scope, Job job) {
  env_.scheduler.post(
      Lane::kPrompt, [this, scope, job = std::move(job),
                      token = std::make_shared<WorkTracker::Token>(work_tracker_.begin())] {
        const ThreadReset reset(env_, peers_);
        const CallScopeGuard guard(scope);
        const ParameterLock::Reader reader(env_.parameter_lock, scope.context, peers_.self().id);
        job();
      });
}

}  // namespace gradwire
