#pragma once

#include <c10/util/SmallVector.h>

#include "remote_tensor/remote_storage.h"

namespace gradwire {

/// A tensor among an operator's arguments, which outlive this.
struct Operand {
  const at::Tensor* tensor;
  /// Null if it is local.
  RemoteStorage* storage;
  bool is_written;
};
using Operands = c10::SmallVector<Operand, 6>;

/// Where an operator runs: with the first tensor that it writes; else with its largest parameter;
/// else where the fewest bytes have to move, and among equals where the data is heading.
Site choose_site(const Operands& operands);

/// The operand that is most of a parameter, or null if none is one.
const Operand* leading_parameter(const Operands& operands);

/// The role of the results: a cast of a weight, say, draws operators to its owner as the weight
/// does.
StorageRole role_of_results(const Operands& operands);

}  // namespace gradwire
