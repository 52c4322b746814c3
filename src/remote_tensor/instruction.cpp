#include "remote_tensor/instruction.h"

#include "base/limits.h"
#include "remote_tensor/pipeline_item.h"
#include "remote_tensor/remote_storage.h"
#include "remote_tensor/tensor_spec.h"
#include "wire/tensors.h"

namespace gradwire {
namespace {

/// A larger tensor is sent at once, which spares it a copy.
constexpr size_t kLargestBatchedTensor = 32 * limits::kKiB;

}  // namespace

void InstructionHeader::write(Writer& out) const {
  out.put(opcode).put(epoch).put(request).put(item.pipeline);
  if (item) out.put(item.index).put(flags);
  out.put(first_result).put_count(uses.size());
  for (const StorageUse& use : uses) out.put(use.storage).put(use.is_written);
}

InstructionHeader InstructionHeader::read(Reader& in) {
  InstructionHeader header{in.get_enum(Opcode::kSynchronize), in.get<uint32_t>(),
                           in.get<uint64_t>(), ItemId{in.get<uint64_t>()}};
  if (header.item) {
    header.item.index = in.get<uint64_t>();
    header.flags = in.get<uint8_t>();
  }
  header.first_result = in.get<StorageId>();
  for (size_t count = in.get_count(sizeof(StorageId) + 1); count > 0; --count) {
    header.uses.push_back({in.get<StorageId>(), in.get<bool>()});
  }
  return header;
}

Instruction::Instruction(Opcode opcode) : header{opcode} {
  if (PipelineItem* item = PipelineItem::current()) {
    header.item = item->id();
    header.flags = item->instruction_flags();
  }
}

void Instruction::attach(const at::Tensor& tensor) {
  check_sendable(tensor);
  const size_t bytes = has_spec(tensor) ? tensor.nbytes() : limits::kMiB;
  queued_bytes += bytes;
  // A clone of any other tensor would have other strides than the wire gives it.
  const bool batched = bytes <= kLargestBatchedTensor && tensor.is_non_overlapping_and_dense();
  urgent |= !batched;
  attached.push_back(batched ? tensor.clone() : tensor.detach());
}

void Instruction::put_remote(const at::Tensor& tensor, bool is_written) {
  const StorageId id = RemoteStorage::of(tensor)->id;
  header.uses.push_back({id, is_written});
  TensorSpec::write(tensor, body.put(id));
}

}  // namespace gradwire
