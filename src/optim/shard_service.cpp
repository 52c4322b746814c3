#include "optim/shard_service.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "optim/clipping.h"
#include "optim/embedder_objects.h"
#include "optim/libtorch_shard.h"

namespace gradwire {
namespace {

using Arguments = Value::List;
using Parameters = std::vector<at::Tensor>;

/// A load that waits for its commit. It is dropped with its reference if none comes.
struct PreparedLoad final : OwnedObject {
  Payload encode() const override { throw Error("a prepared load cannot leave its worker"); }

  OptimizerShard::CommitLoad commit;  // guarded by the lock of StepExecutor::step
};

template <class T>
std::shared_ptr<T> object_in(const Value& argument) {
  const Reference& reference = *argument.as<std::shared_ptr<Reference>>();
  const std::shared_ptr<OwnedObject> value =
      reference.table().await_value(reference, Duration::zero());
  if (auto found = std::dynamic_pointer_cast<T>(value)) return found;
  throw Error("this reference is not the part of an optimizer that the operation needs");
}

const ShardFactory& factory_for(const ShardService& service, bool of_embedder) {
  if (!of_embedder) return libtorch_shard_factory();
  if (service.embedder_factory != nullptr) return *service.embedder_factory;
  throw Error("this is a C++ worker, which runs no optimizer class of Python's");
}

/// Runs `work(shard, parameters)` while nothing else steps here, on the gradients of `context`.
template <class Work>
void with_shard(const ShardService& service, const Arguments& arguments, GlobalId context,
                const Work& work, Access access = Access::kState) {
  const auto shard = object_in<OptimizerShard>(arguments[0]);
  Parameters parameters = shard->parameters();
  service.step_executor.step(context, parameters, access, [&] { work(*shard, parameters); });
}

Value serve_identify(const ShardService& service, const Arguments& arguments) {
  const bool of_embedder = arguments[2].as<bool>() && service.embedder_factory != nullptr;
  return to_value(std::pair(of_embedder, factory_for(service, of_embedder).identify(arguments[1])));
}

Value serve_check_separable(const ShardService& service, const Arguments& arguments) {
  factory_for(service, is_embedder_object(arguments[1]))
      .check_separable(arguments[1], from_value<std::vector<Record>>(arguments[2]),
                       arguments[3].as<bool>(), arguments[4].as<bool>());
  return {};
}

Value serve_create(const ShardService& service, const Arguments& arguments) {
  ShardFactory::Created created =
      factory_for(service, is_embedder_object(arguments[1]))
          .create(arguments[1], from_value<std::vector<Record>>(arguments[2]));
  return {Value::List{{service.references.make(std::move(created.shard))},
                      to_value(created.defaults),
                      to_value(created.groups)}};
}

Value serve_add_groups(const ShardService& service, const Arguments& arguments) {
  with_shard(service, arguments, 0, [&](OptimizerShard& shard, const Parameters&) {
    for (const Record& group : from_value<std::vector<Record>>(arguments[1])) {
      shard.add_group(group);
    }
  });
  return {};
}

Value serve_step(const ShardService& service, const Arguments& arguments) {
  const auto shard = object_in<OptimizerShard>(arguments[0]);
  const auto changes = from_value<OptionChanges>(arguments[1]);
  Parameters parameters = shard->parameters();
  service.step_executor.step(CallScope::current_context(), parameters, Access::kStep, [&] {
    if (!shard->inconsistency.empty()) throw Error(shard->inconsistency);
    if (!changes.empty()) shard->set_options(changes);
    const Span span(service.references.env().timeline,
                    {.kind = TracePoint::Kind::kStep, .text = "step"});
    shard->step();
  });
  return {};
}

Value serve_zero_grad(const ShardService& service, const Arguments& arguments) {
  const auto clear = [&](OptimizerShard& shard, const Parameters&) {
    shard.zero_grad(arguments[1].as<bool>());
  };
  with_shard(service, arguments, 0, clear, Access::kClear);
  if (const GlobalId context = CallScope::current_context()) {
    with_shard(service, arguments, context, clear, Access::kClear);
  }
  return {};
}

Value serve_norms(const ShardService& service, const Arguments& arguments) {
  Value result;
  with_shard(
      service, arguments, CallScope::current_context(),
      [&](OptimizerShard& shard, const Parameters& parameters) {
        const at::Tensor norms =
            gradient_norms(parameters, from_value<double>(arguments[1]),
                           [&](const at::Tensor& norm) { return shard.plain_norm(norm); });
        result = to_value(std::pair(norms, shard.pieces()));
      },
      Access::kNorm);
  return result;
}

Value serve_scale(const ShardService& service, const Arguments& arguments) {
  with_shard(service, arguments, CallScope::current_context(),
             [&](OptimizerShard&, const Parameters& parameters) {
               scale_gradients(parameters, from_value<double>(arguments[1]));
             });
  return {};
}

Value serve_state(const ShardService& service, const Arguments& arguments) {
  OptimizerState state;
  with_shard(service, arguments, 0,
             [&](OptimizerShard& shard, const Parameters&) { state = shard.state(); });
  return to_value(state);
}

Value serve_prepare_load(const ShardService& service, const Arguments& arguments) {
  auto prepared = std::make_shared<PreparedLoad>();
  with_shard(service, arguments, 0, [&](OptimizerShard& shard, const Parameters&) {
    prepared->commit = [owner = object_in<OptimizerShard>(arguments[0]),
                        commit = shard.prepare_load(from_value<OptimizerState>(arguments[1]))] {
      std::vector<Record> groups = commit();
      owner->inconsistency.clear();
      return groups;
    };
  });
  return {service.references.make(std::move(prepared))};
}

Value serve_commit_load(const ShardService& service, const Arguments& arguments) {
  const auto prepared = object_in<PreparedLoad>(arguments[1]);
  std::vector<Record> groups;
  with_shard(service, arguments, 0, [&](OptimizerShard&, const Parameters&) {
    if (!prepared->commit) throw Error("this load has been committed already");
    groups = std::exchange(prepared->commit, nullptr)();
  });
  return to_value(groups);
}

Value serve_invalidate(const ShardService& service, const Arguments& arguments) {
  with_shard(service, arguments, 0, [&](OptimizerShard& shard, const Parameters&) {
    if (shard.inconsistency.empty()) shard.inconsistency = arguments[1].as<std::string>();
  });
  return {};
}

struct ShardOperation {
  std::string_view name;
  size_t arguments;
  Value (*serve)(const ShardService&, const Arguments&);
};

constexpr std::array kShardOperations{
    ShardOperation{"step", 2, serve_step},
    ShardOperation{"zero_grad", 2, serve_zero_grad},
    ShardOperation{"norms", 2, serve_norms},
    ShardOperation{"scale", 2, serve_scale},
    ShardOperation{"identify", 3, serve_identify},
    ShardOperation{"check_separable", 5, serve_check_separable},
    ShardOperation{"create", 3, serve_create},
    ShardOperation{"add_groups", 2, serve_add_groups},
    ShardOperation{"state", 1, serve_state},
    ShardOperation{"prepare_load", 2, serve_prepare_load},
    ShardOperation{"commit_load", 2, serve_commit_load},
    ShardOperation{"invalidate", 2, serve_invalidate},
};

}  // namespace

std::vector<std::string_view> ShardService::operations() {
  std::vector<std::string_view> names(kShardOperations.size());
  std::ranges::transform(kShardOperations, names.begin(), &ShardOperation::name);
  return names;
}

Value ShardService::run(std::string_view operation, const Value::List& arguments) const {
  for (const ShardOperation& each : kShardOperations) {
    if (each.name != operation) continue;
    detail::check_length(arguments, each.arguments, "arguments");
    return each.serve(*this, arguments);
  }
  throw Error(concat("an optimizer's shard has no operation '", operation, "'"));
}

}  // namespace gradwire
