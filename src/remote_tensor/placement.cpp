#include "remote_tensor/placement.h"

#include <algorithm>
#include <tuple>

#include "base/limits.h"
#include "remote_tensor/tensor_spec.h"
#include "torch_internals/engine.h"

namespace gradwire {
namespace {

/// The driver runs an operator only if that saves much, since it must then wait for the owners.
constexpr size_t kDriverFactor = 4;
constexpr size_t kDriverMargin = 256 * limits::kKiB;

size_t bytes_to_move(const at::Tensor& tensor) {
  return has_spec(tensor) ? std::min(tensor.nbytes(), tensor.storage().nbytes()) : 0;
}

bool is_activation(const Operand& operand) {
  return operand.storage == nullptr || operand.storage->role.kind == StorageRole::Kind::kActivation;
}

/// Highest for the operand that lies farthest along the data's way. In a forward pass that is the
/// newest. A gradient travels back towards the tensors that were saved, so there it is the oldest.
uint64_t progress_of(const RemoteStorage& storage) {
  const bool is_backward = running_task_id() >= 0 && !c10::GradMode::is_enabled();
  return is_backward ? UINT64_MAX - storage.id : storage.id;
}

/// The bytes of operands that `owner` has, and the highest progress among them.
std::pair<size_t, uint64_t> holdings_of(const InstructionStream& owner, const Operands& operands) {
  std::pair<size_t, uint64_t> holdings;
  for (const Operand& operand : operands) {
    if (operand.storage == nullptr) continue;
    const bool is_there = operand.storage->stream.get() == &owner;
    if (is_there) holdings.second = std::max(holdings.second, progress_of(*operand.storage));
    if (is_there || operand.storage->replica_on(owner)) {
      holdings.first += bytes_to_move(*operand.tensor);
    }
  }
  return holdings;
}

}  // namespace

const Operand* leading_parameter(const Operands& operands) {
  const auto rank = [](const Operand& operand) {
    return std::tuple(operand.storage->role.kind, bytes_to_move(*operand.tensor));
  };
  const Operand* leading = nullptr;
  for (const Operand& operand : operands) {
    if (is_activation(operand) || operand.tensor->dim() == 0) continue;
    if (leading == nullptr || rank(operand) > rank(*leading)) leading = &operand;
  }
  return leading;
}

Site choose_site(const Operands& operands) {
  const auto written = std::ranges::find_if(operands, &Operand::is_written);
  if (written != operands.end()) return site_of(*written->tensor);
  if (const Operand* parameter = leading_parameter(operands)) {
    return parameter->storage->stream.get();
  }
  c10::SmallVector<Site, 4> considered;
  Site best = nullptr;
  std::pair<size_t, uint64_t> most;
  size_t local_bytes = 0;
  for (const Operand& operand : operands) {
    if (operand.storage == nullptr) {
      local_bytes += bytes_to_move(*operand.tensor);
      continue;
    }
    Site site = operand.storage->stream.get();
    if (std::ranges::find(considered, site) != considered.end()) continue;
    considered.push_back(site);
    if (const auto holdings = holdings_of(*site, operands); holdings > most) {
      std::tie(best, most) = std::pair(site, holdings);
    }
  }
  return local_bytes > kDriverFactor * most.first + kDriverMargin ? nullptr : best;
}

StorageRole role_of_results(const Operands& operands) {
  const Operand* parameter = leading_parameter(operands);
  const bool has_activation = std::ranges::any_of(operands, [](const Operand& operand) {
    return is_activation(operand) && operand.tensor->dim() > 0;
  });
  if (parameter == nullptr || has_activation) return {};
  return {StorageRole::Kind::kComputedFromParameters, parameter->storage->role.module};
}

}  // namespace gradwire
