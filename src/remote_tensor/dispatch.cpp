#include "remote_tensor/dispatch.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "remote_tensor/copies.h"
#include "remote_tensor/ivalue_codec.h"
#include "remote_tensor/mirror.h"
#include "remote_tensor/remote_operator.h"
#include "torch_internals/dispatcher.h"

namespace gradwire {
namespace {

/// Makes room for `tensor` to be resized to `sizes`.
void reserve_for(const at::Tensor& tensor, at::IntArrayRef sizes) {
  RemoteStorage* storage = RemoteStorage::of(tensor);
  const int64_t count = c10::multiply_integers(sizes);
  if (storage == nullptr || count <= 0 || sizes == tensor.sizes()) return;
  prepare_use(tensor, /*is_written=*/true);
  storage->reserve((tensor.storage_offset() + count) * tensor.element_size());
}

/// torch's kernel reads the address of a tensor's old storage if that is not the new one.
void run_set(const OperatorTraits& op, Stack& stack) {
  const at::Tensor tensor = stack[0].toTensor();
  const c10::Storage old = tensor.storage();  // NOLINT(*-unnecessary-copy-*): it is replaced
  if (stack.size() == 1) {
    replace_storage(tensor, at::empty({0}, at::kByte).storage());
  } else {
    replace_storage(tensor,
                    stack[1].isTensor() ? stack[1].toTensor().storage() : stack[1].toStorage());
  }
  try {
    op.handle.callBoxed(stack);
  } catch (...) {
    replace_storage(tensor, old);
    throw;
  }
}

/// `item()` reads its operand, which an owner can send without waiting for its accelerator.
bool can_leave_driver(const OperatorTraits& op, const Stack& arguments) {
  if (op.handle.operator_name().name == "aten::_local_scalar_dense") return false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (i != op.generator_argument && !is_encodable(arguments[i])) return false;
  }
  return true;
}

/// Brings the operands to one site, runs the operator there, and copies back what it wrote.
Stack run_at_best_site(const OperatorTraits& op, const Stack& arguments) {
  const Operands operands = operands_of(op, arguments);
  for (const Operand& operand : operands) {
    if (operand.storage == nullptr) continue;
    prepare_use(*operand.tensor, operand.is_written);
    if (operand.is_written) operand.storage->drop_replicas();
  }
  Site site = can_leave_driver(op, arguments) ? choose_site(operands) : nullptr;
  if (site != nullptr && op.kind == OperatorTraits::Kind::kCustom && !has_operator(*site, op)) {
    site = nullptr;
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> written_copies;
  Stack stack;
  stack.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    stack.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (site_of(tensor) == site) return tensor;
      if (op.arguments[i].is_written) {
        return written_copies.emplace_back(tensor, writable_copy_at(site, tensor)).second;
      }
      return site_of(tensor) != nullptr ? readable_copy_at(site, tensor) : tensor;
    }));
  }
  if (site != nullptr) {
    stack = run_on_owner(*site, op, stack);
  } else {
    op.handle.callBoxed(stack);
  }

  for (const auto& [original, copy] : written_copies) {
    reserve_for(original, copy.sizes());
    if (original.sizes() != copy.sizes()) original.resize_(copy.sizes());
    copy_values(original, copy);
  }
  for (const Operand& operand : operands) {
    if (operand.is_written && operand.storage != nullptr) note_write(*operand.tensor);
  }
  for (size_t i = 0; i < stack.size(); ++i) {
    if (const auto argument = op.returned_arguments[i]) stack[i] = arguments[*argument];
  }
  return stack;
}

bool has_length(const c10::IValue& value, size_t length) {
  return value.isList() && value.toListRef().size() == length;
}

/// The places in the lists, grouped by the site of their elements.
std::vector<std::pair<Site, std::vector<size_t>>> group_by_site(const OperatorTraits& op,
                                                                const Stack& arguments,
                                                                size_t length) {
  std::vector<std::pair<Site, std::vector<size_t>>> groups;
  for (size_t place = 0; place < length; ++place) {
    Operands operands;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!has_length(arguments[i], length)) continue;
      for_each_tensor_in(arguments[i].toListRef()[place], [&](const at::Tensor& tensor) {
        operands.push_back({&tensor, RemoteStorage::of(tensor), op.arguments[i].is_written});
      });
    }
    Site site = choose_site(operands);
    auto group = std::ranges::find(groups, site, &decltype(groups)::value_type::first);
    if (group == groups.end()) group = groups.insert(groups.end(), {site, {}});
    group->second.push_back(place);
  }
  return groups;
}

/// Gives each site its own part of the lists.
Stack run_listwise(const OperatorTraits& op, const Stack& arguments) {
  const auto first = std::ranges::find_if(arguments, &c10::IValue::isTensorList);
  const size_t length = first != arguments.end() ? first->toListRef().size() : 0;
  const bool are_aligned = std::ranges::all_of(arguments, [&](const c10::IValue& argument) {
    return !argument.isList() || has_length(argument, length) || has_length(argument, 0);
  });
  const auto groups = group_by_site(op, arguments, length);
  if (!are_aligned || groups.size() <= 1) return run_at_best_site(op, arguments);

  std::vector<at::Tensor> results(length);
  for (const auto& [site, places] : groups) {
    Stack part = arguments;
    for (c10::IValue& argument : part) {
      if (!has_length(argument, length)) continue;
      AnyList elements(argument.toList().elementType());
      for (const size_t place : places) elements.push_back(argument.toListRef()[place]);
      argument = elements;
    }
    part = run_at_best_site(op, part);
    for (size_t i = 0; !part.empty() && i < places.size(); ++i) {
      results[places[i]] = part.front().toListRef()[i].toTensor();
    }
  }
  if (op.returned_arguments.empty()) return {};
  return {c10::IValue(results)};
}

}  // namespace

void dispatch_remote(const OperatorTraits& op, Stack& stack) {
  using Kind = OperatorTraits::Kind;
  if (op.kind == Kind::kComposite) {
    return op.handle.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  }
  const KernelsOnlyGuard kernels_only;
  if (op.kind == Kind::kSet) return run_set(op, stack);
  if (op.kind == Kind::kResize) {
    const c10::IValue& like = stack[1];
    reserve_for(stack[0].toTensor(),
                like.isTensor() ? at::DimVector(like.toTensor().sizes()) : like.toDimVector());
  }
  if (op.kind == Kind::kMetadata || op.kind == Kind::kResize) {
    op.handle.callBoxed(stack);
  } else {
    stack = op.kind == Kind::kListwise ? run_listwise(op, stack) : run_at_best_site(op, stack);
  }
}

}  // namespace gradwire
