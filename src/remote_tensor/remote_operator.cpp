#include "remote_tensor/remote_operator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "remote_tensor/ivalue_codec.h"
#include "remote_tensor/kernel_settings.h"
#include "remote_tensor/tensor_client.h"
#include "remote_tensor/tensor_spec.h"
#include "torch_internals/dispatcher.h"

namespace gradwire {
namespace {

/// Integers may be indices that are out of range, or lengths that decide a shape.
bool has_predictable_results(const OperatorTraits& op, const Operands& operands) {
  return !op.depends_on_values && std::ranges::all_of(operands, [](const Operand& operand) {
    const at::Tensor& tensor = *operand.tensor;
    return has_spec(tensor) && (!c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) ||
                                is_wrapped_number(tensor));
  });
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
  const auto write_tensor = [&](const at::Tensor& tensor) {
    if (site_of(tensor) != nullptr) {
      write_remote_tensor(tensor, out.put(TensorForm::kStored));
      instruction.work += tensor.nbytes();
    } else {
      out.put(TensorForm::kAttached);
      instruction.attach(tensor);
    }
  };
  const IValueWriter writer{out, write_tensor};
  for (size_t i = 0; i < arguments.size(); ++i) {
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
  return at::globalContext().defaultGenerator(at::kCPU);
}

Payload request_results(InstructionStream& owner, Instruction instruction, StorageId first_id) {
  try {
    return owner.request(std::move(instruction));
  } catch (...) {
    // After Ctrl-C the operator still runs.
    Instruction free{Opcode::kFreeResults};
    free.body.put(first_id);
    owner.append(std::move(free));
    throw;
  }
}

/// The generator's state goes with the operator and comes back, so the draws are those of one
/// process.
Payload request_draw(InstructionStream& owner, Instruction instruction, StorageId first_id,
                     at::Generator generator) {
  const std::lock_guard one_draw(owner.client.generator_mutex);
  {
    const std::lock_guard lock(generator.mutex());
    instruction.attached.push_back(generator.get_state());
  }
  Payload reply = request_results(owner, std::move(instruction), first_id);
  if (reply.tensors.empty()) throw ProtocolError("a draw without its generator's state");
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

Stack run_on_owner(InstructionStream& owner, const OperatorTraits& op, const Stack& arguments) {
  const Operands operands = operands_of(op, arguments);
  const KernelSettings settings = KernelSettings::current();
  const bool draws = op.draws(arguments);
  const bool is_predictable = !draws && has_predictable_results(op, operands);
  std::string signature = is_predictable ? signature_of(op, arguments, settings) : std::string();
  const auto expected = is_predictable ? owner.find_results(signature) : nullptr;

  const StorageId first_id = owner.client.new_ids();
  const Operand* parameter = leading_parameter(operands);
  const c10::OperatorName& name = op.handle.operator_name();
  Instruction instruction{Opcode::kRunOperator};
  Writer& out = instruction.body;
  out.put(parameter != nullptr ? *parameter->storage->role.module : std::string_view());
  out.put(std::string_view(name.name)).put(std::string_view(name.overload_name));
  settings.write(out.put(first_id).put(draws));
  write_arguments(op, arguments, instruction);
  if (expected) {
    out.put(std::string_view(*expected));
    owner.append(std::move(instruction));
    return ResultReader{owner, role_of_results(operands), first_id, Reader(*expected)}.read(
        op, operands);
  }

  Payload reply =
      draws ? request_draw(owner, std::move(instruction), first_id, generator_of(op, arguments))
            : request_results(owner, std::move(instruction), first_id);
  ResultReader reader{owner, role_of_results(operands), first_id, Reader(reply.bytes),
                      reply.tensors};
  Stack results = reader.read(op, operands);
  if (is_predictable && reader.is_reusable) {
    owner.note_results(std::move(signature), std::move(reply.bytes));
  }
  return results;
}

}  // namespace gradwire
