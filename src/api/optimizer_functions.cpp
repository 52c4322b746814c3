#include "api/optimizer_functions.h"

#include <c10/core/GradMode.h>

#include "api/builtins.h"
#include "api/optimizer_values.h"
#include "api/runtime.h"
#include "api/values.h"
#include "gradwire/ref.h"
#include "optim/clipping.h"
#include "optim/local_optimizer.h"

namespace gradwire {
namespace {

using Tensors = std::vector<at::Tensor>;
using Share = Ref<std::shared_ptr<LocalOptimizer>>;
using Records = std::map<size_t, Record>;

const Reference& reference_in(const Value& value) {
  return *value.as<std::shared_ptr<Reference>>();
}

Tensors parameters_in(const Value& references) {
  Tensors parameters;
  for (const Value& each : references.as<Value::List>()) {
    const at::Tensor& parameter =
        parameters.emplace_back(local_tensor(reference_in(each), "a parameter must be a tensor"));
    if (!parameter.defined()) throw Error("can't optimize an undefined Tensor");
    if (!parameter.is_leaf()) throw Error("can't optimize a non-leaf Tensor");
  }
  return parameters;
}

const Value& references_in(const Record& group) {
  const auto found = group.find("params");
  if (found == group.end()) throw Error("a parameter group lacks 'params'");
  return found->second;
}

std::unique_ptr<Algorithm::Options> options_in(const Algorithm& algorithm, const Record& group) {
  std::unique_ptr<Algorithm::Options> options = algorithm.make_options();
  for (const auto& [name, value] : group) set_option(algorithm, *options, name, value);
  return options;
}

void change(LocalOptimizer& optimizer, const Changes& changes) {
  for (const auto& [group, name, value] : changes) {
    set_option(optimizer.algorithm, optimizer.options(group), name, value);
  }
}

/// Runs `work(optimizer, parameters)` while nothing else steps here, on the gradients of `context`.
template <class Work>
void exclusively(const Share& share, GlobalId context, const Work& work, Access access = Access::kState) {
  LocalOptimizer& optimizer = *share.local_value();
  Tensors parameters = optimizer.parameters();
  Runtime::of(reference_in(to_value(share)))->stepper.step(context, parameters, access, [&] {
    work(optimizer, parameters);
  });
}

/// Equal numbers for references to one tensor.
std::vector<uint64_t> identify(const Value& references) {
  std::vector<uint64_t> identities;
  for (const at::Tensor& parameter : parameters_in(references)) {
    // Shifted, since a pointer may have its top bit set, which does not travel.
    identities.push_back(reinterpret_cast<uintptr_t>(parameter.unsafeGetTensorImpl()) >> 1);
  }
  return identities;
}

Share create(const std::string& name, const std::vector<Record>& groups) {
  const Algorithm& algorithm = Algorithm::named(name);
  if (groups.empty() || references_in(groups.front()).as<Value::List>().empty()) {
    throw Error("the optimizer got an empty list of parameters");
  }
  auto optimizer = std::make_shared<LocalOptimizer>(algorithm);
  for (const Record& group : groups) {
    optimizer->add_group(parameters_in(references_in(group)), *options_in(algorithm, group));
  }
  References& table = reference_in(references_in(groups.front()).as<Value::List>().front()).table();
  return Share(table.make(std::make_shared<BoxedObject>(detail::Box::of(std::move(optimizer)))));
}

void add_group(const Share& share, const Record& group) {
  const Tensors added = parameters_in(references_in(group));  // may wait, so not under the lock
  exclusively(share, 0, [&](LocalOptimizer& optimizer, const Tensors&) {
    optimizer.add_group(added, *options_in(optimizer.algorithm, group));
  });
}

void step(const Share& share, const Changes& changes) {
  exclusively(share, Scope::current().context, [&](LocalOptimizer& optimizer, const Tensors&) {
    change(optimizer, changes);
    const Span span(reference_in(to_value(share)).table().env().timeline,
                    {.kind = Mark::Kind::kStep, .text = "step"});
    optimizer.step();
  }, Access::kStep);
}

void zero_grad(const Share& share, bool set_to_none) {
  const auto clear = [&](LocalOptimizer&, const Tensors& parameters) {
    const c10::NoGradGuard no_grad;
    for (const at::Tensor& parameter : parameters) {
      at::Tensor& gradient = parameter.mutable_grad();
      if (gradient.defined()) gradient = set_to_none ? at::Tensor() : gradient.detach().zero_();
    }
  };
  exclusively(share, 0, clear);
  if (const GlobalId context = Scope::current().context) exclusively(share, context, clear);
}

at::Tensor norms(const Share& share, double norm_type) {
  at::Tensor found;
  exclusively(share, Scope::current().context, [&](LocalOptimizer&, const Tensors& parameters) {
    found = gradient_norms(parameters, norm_type);
  });
  return found;
}

void scale(const Share& share, double factor) {
  exclusively(share, Scope::current().context, [&](LocalOptimizer&, const Tensors& parameters) {
    scale_gradients(parameters, factor);
  });
}

Records state(const Share& share) {
  Records records;
  exclusively(share, 0, [&](LocalOptimizer& optimizer, const Tensors&) {
    for (const auto& [position, each] : optimizer.states()) {
      records[position] = record_of(optimizer.algorithm, *each);
    }
  });
  return records;
}

void load(const Share& share, const Records& records, const Changes& changes) {
  exclusively(share, 0, [&](LocalOptimizer& optimizer, const Tensors&) {
    LocalOptimizer::States states;
    for (const auto& [position, record] : records) {
      if (auto each = state_from(optimizer.algorithm, record)) states[position] = std::move(each);
    }
    optimizer.load(std::move(states));
    change(optimizer, changes);
  });
}

}  // namespace

void define_optimizer_functions(Functions& functions) {
  functions.define_typed("gradwire.optimizer.identify", identify);
  functions.define_typed("gradwire.optimizer.create", create);
  functions.define_typed("gradwire.optimizer.add_group", add_group);
  functions.define_typed("gradwire.optimizer.step", step);
  functions.define_typed("gradwire.optimizer.zero_grad", zero_grad);
  functions.define_typed("gradwire.optimizer.norms", norms);
  functions.define_typed("gradwire.optimizer.scale", scale);
  functions.define_typed("gradwire.optimizer.state", state);
  functions.define_typed("gradwire.optimizer.load", load);
}

}  // namespace gradwire
