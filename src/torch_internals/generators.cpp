#include "torch_internals/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/hash.h>

#include <mutex>
#include <string_view>

namespace gradwire {
namespace {

uint64_t hash_bytes(const void* data, size_t size) {
  return std::hash<std::string_view>()({static_cast<const char*>(data), size});
}

/// Leaves out the first word, which holds the counter.
uint64_t hash_twister(const at::mt19937_data_pod& twister) {
  const size_t size = sizeof twister.state_ - sizeof twister.state_[0];
  return c10::hash_combine(hash_bytes(&twister.state_[1], size), twister.next_);
}

bool has_own_kernel(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  return op.hasKernelForDispatchKey(Key::CPU) || op.hasKernelForDispatchKey(Key::CUDA) ||
         !(op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) ||
           op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
           op.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional));
}

/// Attention, dropout and recurrent kernels are tagged as random whatever their arguments.
bool turns_randomness_off(const std::string& name, const c10::IValue& value) {
  if (name == "dropout_p" || name == "dropout") return value.isDouble() && value.toDouble() == 0;
  return (name == "train" || name == "training") && value.isBool() && !value.toBool();
}

}  // namespace

std::optional<at::Generator> default_generator_of(const at::RecordFunction& op) {
  const std::optional<c10::OperatorName> name = op.operator_name();
  const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!handle || !handle->hasTag(at::Tag::nondeterministic_seeded) || !has_own_kernel(*handle)) {
    return std::nullopt;
  }
  // A Python mode or subclass calls the operator again, if its kernel is to run.
  if (c10::impl::dispatch_mode_enabled()) return std::nullopt;
  std::optional<c10::Device> device;
  std::optional<at::Generator> given;
  const std::vector<c10::Argument>& arguments = handle->schema().arguments();
  for (size_t i = 0; i < std::min(arguments.size(), op.inputs().size()); ++i) {
    const c10::IValue& value = op.inputs()[i];
    if (turns_randomness_off(arguments[i].name(), value)) return std::nullopt;
    if (value.isGenerator()) given = value.toGenerator();
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.key_set().has(c10::DispatchKey::Python) || tensor.is_meta()) return std::nullopt;
    if (!device || at::isAccelerator(tensor.device().type())) device = tensor.device();
  }
  try {
    const at::Generator& standard =
        at::globalContext().defaultGenerator(device.value_or(c10::kCPU));
    if (given && given->defined() && *given != standard) return std::nullopt;
    return standard;
  } catch (const c10::Error&) {
    return std::nullopt;  // a backend without generators, which draws on the CPU
  }
}

bool is_default_cpu_generator(const at::Generator& generator) {
  return generator == at::detail::getDefaultCPUGenerator();
}

uint64_t position_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  if (generator.device().is_cpu()) {
    return hash_twister(generator.get<at::CPUGeneratorImpl>()->engine().data());
  }
  const at::Tensor state = generator.get_state();
  return hash_bytes(state.const_data_ptr(), state.nbytes());
}

bool is_freshly_seeded(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  if (!generator.device().is_cpu()) return generator.get_offset() == 0;
  return generator.get<at::CPUGeneratorImpl>()->engine().data().next_ == 0;
}

uint64_t advance_generator_counter(uint32_t step) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  auto* cpu = generator.get<at::CPUGeneratorImpl>();
  const std::lock_guard lock(generator.mutex());
  at::mt19937 engine = cpu->engine();
  at::mt19937_data_pod twister = engine.data();
  const uint32_t word = twister.state_[0];
  twister.state_[0] = (word & at::UMASK) | ((word + step) & at::LMASK);
  engine.set_data(twister);
  cpu->set_engine(engine);
  return c10::twang_mix64(hash_twister(twister) ^ word);
}

}  // namespace gradwire
