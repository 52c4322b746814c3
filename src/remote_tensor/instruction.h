#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <compare>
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
  /// Copies between two tensors of this owner.
  kCopy,
  /// The two ends of a copy between owners.
  kSend,
  kReceive,
  kRunOperator,
  /// Replies whether the owner has an operator.
  kFindOperator,
  /// Follows all earlier instructions of its item, or without one all. Replies with the time that
  /// the owner has worked for this driver.
  kSynchronize,
};

/// How an operand or a result of an operator is given.
enum class TensorForm : uint8_t { kAttached, kStored };

/// Where an operator's random numbers come from.
enum class DrawSource : uint8_t {
  kNone,
  /// The attached state of a generator, which the reply brings back.
  kState,
  kSeed,
};

/// Names an item of a pipeline. Older items compare less.
struct ItemId {
  /// 0 outside a pipeline.
  uint64_t pipeline = 0;
  uint64_t index = 0;

  explicit operator bool() const { return pipeline != 0; }
  auto operator<=>(const ItemId&) const = default;
};

/// The flags of an item's instruction.
inline constexpr uint8_t kInBackward = 1;
/// It need not wait for those earlier instructions of its item whose storages it does not use.
inline constexpr uint8_t kMayOvertake = 2;

struct StorageUse {
  StorageId storage;
  bool is_written;
};

/// All that an owner needs in order to schedule an instruction.
struct InstructionHeader {
  Opcode opcode;
  uint32_t epoch = 0;
  /// 0 if the driver does not wait for it.
  uint64_t request = 0;
  ItemId item = {};
  uint8_t flags = 0;
  /// 0 if it has no results.
  StorageId first_result = 0;
  c10::SmallVector<StorageUse, 4> uses = {};

  void write(Writer& out) const;
  static InstructionHeader read(Reader& in);
};

struct Instruction {
  /// It belongs to this thread's item, if that has one.
  explicit Instruction(Opcode opcode);

  InstructionHeader header;
  Writer body;
  /// They must have no Python object, since the stream drops them under its lock.
  std::vector<at::Tensor> attached;
  /// The bytes that the owner will touch, as an estimate of its time.
  size_t work = 0;
  /// The bytes that wait in the owner's memory until it gets to this instruction.
  size_t queued_bytes = 0;
  /// Whether it must leave at once.
  bool urgent = false;

  /// Attaches the values that a local tensor has now. Needs a KernelsOnlyGuard.
  void attach(const at::Tensor& tensor);
  /// Names a remote tensor in the body.
  void put_remote(const at::Tensor& tensor, bool is_written);
};

}  // namespace gradwire
