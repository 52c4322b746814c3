#include "remote_tensor/remote_operator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "remote_tensor/ivalue_codec.h"
#include "remote_tensor/kernel_settings.h"
#include "remote_tensor/pipeline_item.h"
#include "remote_tensor/tensor_client.h"
#include "remote_tensor/tensor_spec.h"
#include "torch_internals/dispatcher.h"
#include "torch_internals/engine.h"

namespace gradwire {
namespace {

/// Whether the driver has the indices of an embedding or the targets of a loss, and all are valid.
bool has_valid_indices(const OperatorTraits& op, const Stack& arguments) {
  if (!op.indices) return false;
  const at::Tensor& table = arguments[0].toTensor();
  const at::Tensor& indices = arguments[1].toTensor();
  if (site_of(indices) != nullptr || !has_spec(indices) || table.dim() == 0) return false;
  const int64_t size = table.size(std::min(op.indices->dim, table.dim() - 1));
  const int64_t ignored = op.indices->ignored ? arguments[*op.indices->ignored].toInt() : -1;
  const at::Tensor dense = indices.to(at::kLong).contiguous();
  return std::all_of(dense.const_data_ptr<int64_t>(),
                     dense.const_data_ptr<int64_t>() + dense.numel(), [&](int64_t index) {
                       return (index >= 0 && index < size) ||
                              (op.indices->ignored && index == ignored);
                     });
}

/// Integers may be indices that are out of range, lengths that decide a shape, or divisors of zero.
/// Those of a backward pass have served in the forward pass.
bool has_predictable_results(const OperatorTraits& op, const Stack& arguments,
                             const Operands& operands) {
  bool has_integers = false;
  bool has_floats = false;
  for (const Operand& operand : operands) {
    const at::Tensor& tensor = *operand.tensor;
    if (!has_spec(tensor)) return false;
    has_floats |= tensor.is_floating_point();
    has_integers |= c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) &&
                    !is_wrapped_number(tensor);
  }
  if (op.depends_on_values) return false;
  return !has_integers || (op.is_pointwise && has_floats) ||
         (running_task_id() >= 0 && !c10::GradMode::is_enabled()) ||
         has_valid_indices(op, arguments);
}

/// All that the metadata of the results depends on.
std::string signature_of(const OperatorTraits& op, const Stack& arguments,
                         const KernelSettings& settings) {
  Writer out;
  settings.write(out.put(reinterpret_cast<uintptr_t>(&op.handle.schema())));
  const auto write_tensor = [&](const at::Tensor& tensor) {
    TensorSpec::write(tensor, out.put(site_of(tensor) != nullptr), /*with_offset=*/false);
  };
  const IValueWriter writer{out, write_tensor, /*with_floats=*/false};
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (i != op.generator_argument) writer.write(arguments[i], !op.arguments[i].is_scalar);
  }
  return out.take();
}

void write_arguments(const OperatorTraits& op, const Stack& arguments, Instruction& instruction) {
  Writer& out = instruction.body;
  size_t i = 0;
  const auto write_tensor = [&](const at::Tensor& tensor) {
    if (site_of(tensor) != nullptr) {
      out.put(TensorForm::kStored);
      instruction.put_remote(tensor, op.arguments[i].is_written);
      instruction.work += tensor.nbytes();
    } else {
      out.put(TensorForm::kAttached);
      instruction.attach(tensor);
    }
  };
  const IValueWriter writer{out, write_tensor};
  for (; i < arguments.size(); ++i) {
    writer.write(i == op.generator_argument ? c10::IValue() : arguments[i]);
  }
}

/// Builds an operator's results from the owner's description of them.
struct ResultReader {
  InstructionStream& owner;
  const StorageRole role;
  StorageId next_id;
  Reader in;
  std::span<const at::Tensor> attached;
  /// Whether the same description holds for every run with this signature.
  bool is_reusable = true;

  Stack read(const OperatorTraits& op, const Operands& operands) {
    Stack results;
    for (const c10::Argument& result : op.handle.schema().returns()) {
      const c10::IValue& value =
          results.emplace_back(read_ivalue(in, result.type(), [this] { return read_tensor(); }));
      is_reusable &= value.isTensor() || value.isTensorList() || value.isNone();
    }
    for (const Operand& operand : operands) {
      if (operand.is_written && in.get<bool>()) read_resize(operand);
    }
    return results;
  }

  at::Tensor read_tensor() {
    if (in.get_enum(TensorForm::kStored) == TensorForm::kStored) {
      c10::Storage storage = RemoteStorage::adopt(owner, next_id++, in.get<uint64_t>(), role);
      return TensorSpec::read(in).view_of(std::move(storage));
    }
    is_reusable = false;
    if (attached.empty()) throw ProtocolError("a result without its tensor");
    const at::Tensor& tensor = attached.front();
    attached = attached.subspan(1);
    return has_spec(tensor) ? tensor.clone() : tensor;  // which can be resized
  }

  void read_resize(const Operand& operand) {
    is_reusable = false;
    operand.storage->set_nbytes(in.get<uint64_t>());
    const TensorSpec spec = TensorSpec::read(in);
    set_strided(*operand.tensor, spec.sizes, spec.strides, spec.offset);
  }
};

at::Generator generator_of(const OperatorTraits& op, const Stack& arguments) {
  if (op.generator_argument && arguments[*op.generator_argument].isGenerator()) {
    return arguments[*op.generator_argument].toGenerator();
  }
  const PipelineItem* item = PipelineItem::current();
  return item != nullptr ? item->generator() : at::globalContext().defaultGenerator(at::kCPU);
}

/// Keeps other threads from the default generator while its state is with an owner.
std::unique_lock<decltype(TensorClient::generator_mutex)> lock_for_draw(TensorClient& client) {
  std::unique_lock lock(client.generator_mutex, std::defer_lock);
  if (PipelineItem::current() == nullptr) lock.lock();
  return lock;
}

uint64_t take_seed(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return at::check_generator<at::CPUGeneratorImpl>(generator)->random64();
}

/// An item or an accelerator draws other numbers than one process in any case, so its draws need
/// not be waited for.
std::optional<uint64_t> seed_of_draw(InstructionStream& owner, const OperatorTraits& op,
                                     const Stack& arguments) {
  if (owner.takes_seeds) {
    const auto one_draw = lock_for_draw(owner.client);
    return take_seed(generator_of(op, arguments));
  }
  PipelineItem* item = PipelineItem::current();
  if (item == nullptr || generator_of(op, arguments) != item->generator()) return std::nullopt;
  return item->seed_for_draw();
}

Payload request_results(InstructionStream& owner, Instruction instruction) {
  const StorageId first_id = instruction.header.first_result;
  try {
    return owner.request(std::move(instruction));
  } catch (...) {
    // After Ctrl-C the operator still runs.
    Instruction free(Opcode::kFreeResults);
    free.header.uses.push_back({first_id, /*is_written=*/true});
    free.body.put(first_id);
    owner.append(std::move(free));
    throw;
  }
}

/// The generator's state goes with the operator and comes back, so the draws are those of one
/// process.
Payload request_draw(InstructionStream& owner, Instruction instruction, at::Generator generator) {
  const auto one_draw = lock_for_draw(owner.client);
  {
    const std::lock_guard lock(generator.mutex());
    instruction.attached.push_back(generator.get_state());
  }
  Payload reply = request_results(owner, std::move(instruction));
  if (reply.tensors.empty()) throw ProtocolError("a draw without its generator's state");
  if (reply.tensors.back().numel() == 0) {
    owner.takes_seeds = true;
    take_seed(generator);
    return reply;
  }
  const std::lock_guard lock(generator.mutex());
  generator.set_state(reply.tensors.back());
  return reply;
}

}  // namespace

Operands operands_of(const OperatorTraits& op, const Stack& arguments) {
  Operands operands;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor_in(arguments[i], [&](const at::Tensor& tensor) {
      operands.push_back({&tensor, RemoteStorage::of(tensor), op.arguments[i].is_written});
    });
  }
  return operands;
}

bool has_operator(InstructionStream& owner, const OperatorTraits& op) {
  const c10::OperatorName& name = op.handle.operator_name();
  std::string schema = c10::toString(op.handle.schema());
  if (const auto known = owner.find_results(schema)) return Reader(*known).get<bool>();
  Instruction instruction(Opcode::kFindOperator);
  instruction.body.put(std::string_view(name.name)).put(std::string_view(name.overload_name));
  instruction.body.put(std::string_view(schema));
  const Payload reply = owner.request(std::move(instruction));
  owner.note_results(std::move(schema), reply.bytes);
  return Reader(reply.bytes).get<bool>();
}

Stack run_on_owner(InstructionStream& owner, const OperatorTraits& op, const Stack& arguments) {
  const Operands operands = operands_of(op, arguments);
  const KernelSettings settings = KernelSettings::current();
  const std::optional<uint64_t> seed =
      op.draws(arguments) ? seed_of_draw(owner, op, arguments) : std::nullopt;
  const bool draws = op.draws(arguments) && !seed;
  const bool is_predictable = !draws && has_predictable_results(op, arguments, operands);
  std::string signature = is_predictable ? signature_of(op, arguments, settings) : std::string();
  const auto expected = is_predictable ? owner.find_results(signature) : nullptr;

  const StorageId first_id = owner.client.new_ids();
  const Operand* parameter = leading_parameter(operands);
  const c10::OperatorName& name = op.handle.operator_name();
  if (PipelineItem* item = PipelineItem::current(); item != nullptr && parameter != nullptr) {
    item->note_parameter(parameter->storage->role.module);
  }
  Instruction instruction(Opcode::kRunOperator);
  instruction.header.first_result = first_id;
  Writer& out = instruction.body;
  out.put(parameter != nullptr ? *parameter->storage->role.module : std::string_view());
  out.put(std::string_view(name.name)).put(std::string_view(name.overload_name));
  out.put(seed ? DrawSource::kSeed : draws ? DrawSource::kState : DrawSource::kNone);
  if (seed) out.put(*seed);
  settings.write(out);
  write_arguments(op, arguments, instruction);
  if (expected) {
    out.put(std::string_view(*expected));
    owner.append(std::move(instruction));
    return ResultReader{owner, role_of_results(operands), first_id, Reader(*expected)}.read(
        op, operands);
  }

  Payload reply = draws ? request_draw(owner, std::move(instruction), generator_of(op, arguments))
                        : request_results(owner, std::move(instruction));
  ResultReader reader{owner, role_of_results(operands), first_id, Reader(reply.bytes),
                      reply.tensors};
  Stack results = reader.read(op, operands);
  if (is_predictable && reader.is_reusable) {
    owner.note_results(std::move(signature), std::move(reply.bytes));
  }
  return results;
}

}  // namespace gradwire
