#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "base/bytes.h"

/// What a driver tells the owner of its remote tensors. docs/internals/protocol.md has the fields.
namespace gradwire {

/// Names a storage on its owner. The driver chooses it.
using StorageId = uint64_t;
/// An operator's results have consecutive ids, of which it gets this many.
inline constexpr StorageId kIdsPerInstruction = StorageId{1} << 20;

enum class Opcode : uint8_t {
  /// Frees storages. These two run even in an epoch that has failed.
  kFree,
  kFreeResults,
  /// Creates a storage, or grows it.
  kReserve,
  /// Copies an attached tensor into a remote one.
  kWrite,
  /// Replies with a remote tensor's values.
  kRead,
  /// The two ends of a copy between owners.
  kSend,
  kReceive,
  kRunOperator,
  /// Only replies.
  kSynchronize,
};

/// How an operand or a result of an operator is given.
enum class TensorForm : uint8_t { kAttached, kStored };

struct Instruction {
  Opcode opcode;
  Writer body = {};
  /// They must have no Python object, since the stream drops them under its lock.
  std::vector<at::Tensor> attached = {};
  /// The bytes that the owner will touch, as an estimate of its time.
  size_t work = 0;
  /// The bytes that wait in the owner's memory until it gets to this instruction.
  size_t queued_bytes = 0;
  /// Whether it must leave at once.
  bool urgent = false;

  /// Attaches the values that a local tensor has now. Needs a KernelsOnlyGuard.
  void attach(const at::Tensor& tensor);
};

}  // namespace gradwire
