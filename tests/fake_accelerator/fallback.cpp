#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include "kernels.h"
#include "queue.h"

namespace fake {
namespace {

using c10::IValue;
using Convert = std::function<at::Tensor(const at::Tensor&)>;
using Values = std::vector<IValue>;

IValue converted(const IValue& value, const Convert& convert) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(converted(item, convert));
  return list;
}

Values converted(const Values& values, const Convert& convert) {
  Values results;
  for (const IValue& value : values) results.push_back(converted(value, convert));
  return results;
}

std::vector<at::Tensor> tensors_in(const Values& values) {
  std::vector<at::Tensor> tensors;
  converted(values, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

c10::Device device_among(const Values& arguments) {
  std::optional<c10::Device> device;
  for (const IValue& argument : arguments) {
    if (argument.isDevice()) device = current_stream(argument.toDevice()).device();
  }
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    if (tensor.is_cpu() && (tensor.dim() == 0 || !tensor.is_floating_point())) continue;
    TORCH_CHECK(!tensor.is_cpu() && device.value_or(tensor.device()) == tensor.device(),
                "Expected all tensors to be on the same device");
    device = tensor.device();
  }
  return device.value();
}

/// A kernel takes the scalars and indices that are on the CPU along when it is queued.
at::Tensor copy_of_host_tensor(const at::Tensor& tensor) {
  at::Tensor copy = host_alias(tensor).clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return copy;
}

struct Rehearsal {
  Values arguments;
  Values results;
};

/// Runs the operator now, on stand-ins, to learn the shapes of its results and to refuse bad
/// arguments. With `real` values, that waits for the stream.
Rehearsal rehearse(const c10::OperatorHandle& op, const Values& arguments, bool real) {
  Rehearsal rehearsal;
  rehearsal.results = rehearsal.arguments = converted(arguments, [&](const at::Tensor& tensor) {
    if (tensor.is_cpu()) return copy_of_host_tensor(tensor);
    at::Tensor zeros = at::zeros(tensor.sizes(), at::dtype(tensor.dtype()));
    return real ? zeros.copy_(tensor) : zeros;
  });
  op.callBoxed(rehearsal.results);
  return rehearsal;
}

Rehearsal rehearse(const c10::OperatorHandle& op, const Values& arguments) {
  if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) {
    return rehearse(op, arguments, true);
  }
  try {
    return rehearse(op, arguments, false);
  } catch (const c10::Error&) {
    return rehearse(op, arguments, true);  // it may have been the zeros
  }
}

/// As on CUDA, a kernel's random numbers are settled when it is queued.
void take_seed(const c10::FunctionSchema& schema, Values& arguments) {
  const std::optional<int> place = schema.argumentIndexWithName("generator");
  if (!place || !arguments[*place].isNone()) return;
  at::Generator standard = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(standard.mutex());
  arguments[*place] =
      at::detail::createCPUGenerator(standard.get<at::CPUGeneratorImpl>()->random64());
}

/// A CPU's kernels take more than CUDA's.
void check_normalization(const c10::FunctionSchema& schema, const Values& arguments) {
  const bool has_groups = schema.name().starts_with("aten::native_group_norm");
  if (!has_groups && !schema.name().starts_with("aten::native_layer_norm")) return;
  const at::Tensor& input = arguments[0].toTensor();
  const IValue& weight = arguments[schema.argumentIndexWithName("weight").value_or(0)];
  TORCH_CHECK(!weight.isTensor() || !weight.toTensor().defined() ||
                  weight.toTensor().dtype() == input.dtype(),
              "expected scalar type ", input.dtype());
  TORCH_CHECK(!has_groups || input.is_contiguous(), "expected a contiguous input");
}

void run_later(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::InferenceMode ordinary_tensors(false);
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK(schema.name().find("_for_cpu") == std::string::npos &&
                  !schema.name().starts_with("aten::mkldnn_"),
              "only a CPU has ", schema.name());
  Values arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = device_among(arguments);
  use_context(device.index());
  check_normalization(schema, arguments);
  take_seed(schema, arguments);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!schema.is_mutable({c10::SchemaArgType::input, i})) continue;
    for (const at::Tensor& written : tensors_in({arguments[i]})) written.storage().mutable_data();
  }
  const Rehearsal rehearsal = rehearse(op, arguments);

  const std::vector<at::Tensor> given = tensors_in(arguments);
  const std::vector<at::Tensor> placeholder_parameters = tensors_in(rehearsal.arguments);
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].sizes() != placeholder_parameters[i].sizes())
      given[i].resize_(placeholder_parameters[i].sizes());
  }
  const Values results = converted(rehearsal.results, [&](const at::Tensor& result) {
    for (size_t i = 0; i < given.size(); ++i) {
      if (placeholder_parameters[i].is_same(result)) return given[i];
    }
    return at::empty_strided(result.sizes(), result.strides(), result.options().device(device));
  });
  const auto on_host = [](const at::Tensor& tensor) {
    return tensor.is_cpu() ? copy_of_host_tensor(tensor) : host_alias(tensor);
  };
  Queue::of(current_stream(device))
      .push([op, values = converted(arguments, on_host),
             targets = tensors_in(converted(results, on_host))]() mutable {
        const Values kept =
            values;  // torch 2.11 drops several out arguments before it returns them
        op.callBoxed(values);
        const std::vector<at::Tensor> computed = tensors_in(values);
        TORCH_CHECK(computed.size() == targets.size(), op.schema().name(), " has other results");
        for (size_t i = 0; i < targets.size(); ++i) {
          if (targets[i].const_data_ptr() != computed[i].const_data_ptr()) {
            targets[i].copy_(computed[i]);
          }
        }
      });
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace

void register_fallback() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "_",
                                             c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_later>());
}

}  // namespace fake
