#include "remote_tensor/operator_runner.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>

#include "base/limits.h"
#include "remote_tensor/cpu_operators.h"
#include "remote_tensor/ivalue_codec.h"
#include "remote_tensor/kernel_settings.h"
#include "remote_tensor/tensor_spec.h"
#include "torch_internals/dispatcher.h"

namespace gradwire {
namespace {

/// Small tensors of integers or bools go to the driver. Programs branch on them, and everything
/// computed from token ids and masks would otherwise become remote too.
bool goes_to_driver(const at::Tensor& tensor, c10::Device device) {
  constexpr size_t kLargest = 32 * limits::kKiB;
  return !has_spec(tensor, device.type()) ||
         (c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true) &&
          tensor.nbytes() <= kLargest);
}

at::Tensor exchange_state(at::Generator generator, const at::Tensor& state) {
  const std::lock_guard lock(generator.mutex());
  at::Tensor before = generator.get_state();
  generator.set_state(state);
  return before;
}

/// Returns the generator's state after the draw.
at::Tensor call_with_generator(const OperatorTraits& op, Stack& stack, const at::Tensor& state) {
  at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
  if (op.generator_argument) {
    generator = at::make_generator<at::CPUGeneratorImpl>();
    stack[*op.generator_argument] = generator;
  }
  at::Tensor after;
  {
    const at::Tensor own = exchange_state(generator, state);
    const auto restore = c10::make_scope_exit([&] { after = exchange_state(generator, own); });
    op.handle.callBoxed(stack);
  }
  return after;
}

void call_with_seed(const OperatorTraits& op, Stack& stack, uint64_t seed, c10::Device device) {
  if (!device.is_cpu()) {
    at::Generator standard = at::globalContext().defaultGenerator(device);
    std::unique_lock lock(standard.mutex());
    const at::Tensor own = standard.get_state();
    standard.set_current_seed(seed);
    lock.unlock();
    const auto restore = c10::make_scope_exit([&] { exchange_state(standard, own); });
    return call_on_accelerator(op, stack, device);
  }
  at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(seed);
  if (op.generator_argument) {
    stack[*op.generator_argument] = std::move(generator);
    op.handle.callBoxed(stack);
  } else {
    call_with_generator(op, stack, generator.get_state());
  }
}

/// An accelerator has another kind of generator, which gets a seed from the driver's. An empty
/// state in the reply tells the driver to take that seed, and from now on to send only seeds.
at::Tensor call_with_state(const OperatorTraits& op, Stack& stack, const at::Tensor& state,
                           c10::Device device) {
  if (device.is_cpu()) return call_with_generator(op, stack, state);
  at::Generator generator = at::make_generator<at::CPUGeneratorImpl>();
  generator.set_state(state);
  call_with_seed(op, stack, generator.get<at::CPUGeneratorImpl>()->random64(), device);
  return state.narrow(0, 0, 0);
}

struct WrittenOperand {
  at::Tensor tensor;
  TensorSpec before;
};

/// The description that ResultReader reads. Appends the storages that stay here to `kept`.
/// `in_use` has those of the operands: the driver takes each result for a storage of its own.
Payload describe_results(const OperatorTraits& op, const Stack& results, c10::Device device,
                         const std::vector<WrittenOperand>& written,
                         ska::flat_hash_set<const void*>& in_use, std::vector<c10::Storage>& kept) {
  Payload reply;
  Writer out;
  const auto write_tensor = [&](const at::Tensor& result) {
    if (goes_to_driver(result, device)) {
      out.put(TensorForm::kAttached);
      reply.tensors.push_back(result);
      return;
    }
    const at::Tensor own = in_use.insert(storage_impl_of(result)).second ? result : result.clone();
    kept.push_back(own.storage());
    TensorSpec::write(own, out.put(TensorForm::kStored).put(uint64_t{own.storage().nbytes()}));
  };
  const IValueWriter writer{out, write_tensor};
  for (size_t i = 0; i < results.size(); ++i) {
    writer.write(op.returned_arguments[i] ? c10::IValue() : results[i]);
  }
  for (const auto& [tensor, before] : written) {
    const bool is_resized = TensorSpec::of(tensor) != before;
    out.put(is_resized);
    if (is_resized) TensorSpec::write(tensor, out.put(uint64_t{tensor.storage().nbytes()}));
  }
  reply.bytes = out.take();
  return reply;
}

}  // namespace

const OperatorTraits& OperatorRunner::find(std::string_view name, std::string_view overload) {
  if (const auto known = operators_.find({name, overload}); known != operators_.end()) {
    return known->second;
  }
  const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(
      std::string(name).c_str(), std::string(overload).c_str());
  const c10::OperatorName& lasting = handle.operator_name();
  return operators_.try_emplace({lasting.name, lasting.overload_name}, handle).first->second;
}

bool OperatorRunner::has(Reader in) {
  const c10::OperatorName name{std::string(in.get_text()), std::string(in.get_text())};
  const auto handle = c10::Dispatcher::singleton().findSchema(name);
  return handle && c10::toString(handle->schema()) == in.get_text();
}

Payload OperatorRunner::run(Reader in, std::span<const at::Tensor> attached,
                            StorageId first_result) {
  const std::string_view name = in.get_text();
  const OperatorTraits& op = find(name, in.get_text());
  const DrawSource source = in.get_enum(DrawSource::kSeed);
  const uint64_t seed = source == DrawSource::kSeed ? in.get<uint64_t>() : 0;
  const KernelSettingsGuard settings(KernelSettings::read(in));

  const auto take_attached = [&] {
    if (attached.empty()) throw ProtocolError("an operator without its tensor");
    return std::exchange(attached, attached.subspan(1)).front();
  };
  const c10::Device device = storages_.device;
  ska::flat_hash_set<const void*> in_use;
  std::vector<WrittenOperand> written;
  Stack stack;
  stack.reserve(op.arguments.size());
  for (const c10::Argument& argument : op.handle.schema().arguments()) {
    const OperatorTraits::Argument& traits = op.arguments[stack.size()];
    stack.push_back(read_ivalue(in, argument.type(), [&] {
      const bool is_stored = in.get_enum(TensorForm::kStored) == TensorForm::kStored;
      at::Tensor tensor = is_stored ? storages_.read_tensor(in) : take_attached();
      in_use.insert(storage_impl_of(tensor));
      if (traits.is_written) written.push_back({tensor, TensorSpec::of(tensor)});
      if (device.is_cpu()) return tensor;
      return traits.is_on_host ? tensor.cpu() : is_stored ? tensor : storages_.on_device(tensor);
    }));
    if (stack.back().isDevice()) stack.back() = device;
  }

  at::Tensor generator_state;
  if (source == DrawSource::kState) {
    generator_state = call_with_state(op, stack, take_attached(), device);
  } else if (source == DrawSource::kSeed) {
    call_with_seed(op, stack, seed, device);
  } else if (device.is_cpu()) {
    op.handle.callBoxed(stack);
  } else {
    call_on_accelerator(op, stack, device);
  }

  std::vector<c10::Storage> kept;
  Payload reply = describe_results(op, stack, device, written, in_use, kept);
  if (!in.at_end() && in.get_text() != reply.bytes) {
    throw Error("its results have other shapes or strides than before, for operands that do not");
  }
  for (c10::Storage& storage : kept) storages_.add(first_result++, std::move(storage));
  if (source == DrawSource::kState) reply.tensors.push_back(std::move(generator_state));
  return reply;
}

}  // namespace gradwire
