#include "remote_tensor/copies.h"

#include <ATen/ExpandUtils.h>

#include "base/limits.h"
#include "remote_tensor/tensor_client.h"
#include "remote_tensor/tensor_spec.h"

namespace gradwire {
namespace {

/// A storage is copied in pieces, so that no worker holds it twice.
constexpr size_t kPieceBytes = 8 * limits::kMiB;
/// A storage up to this size gets a replica whatever it is, and however little of it is read.
constexpr size_t kSmallStorage = 64 * limits::kKiB;

at::Tensor read_values(const at::Tensor& tensor) {
  Instruction instruction(Opcode::kRead);
  instruction.header.flags |= kMayOvertake;
  instruction.put_remote(tensor, /*is_written=*/false);
  Payload reply = site_of(tensor)->request(std::move(instruction));
  if (reply.tensors.size() != 1) throw ProtocolError("a read without its tensor");
  return std::move(reply.tensors.front());
}

void write_values(const at::Tensor& destination, const at::Tensor& local) {
  Instruction instruction(Opcode::kWrite);
  instruction.put_remote(destination, /*is_written=*/true);
  instruction.attach(local);
  site_of(destination)->append(std::move(instruction));
}

void copy_on_owner(const at::Tensor& destination, const at::Tensor& source) {
  Instruction instruction(Opcode::kCopy);
  instruction.put_remote(destination, /*is_written=*/true);
  instruction.put_remote(source, /*is_written=*/false);
  instruction.work = source.nbytes();
  site_of(source)->append(std::move(instruction));
}

/// The send is queued first and never waits, so transfers cannot block each other in a circle.
void transfer_values(const at::Tensor& destination, const at::Tensor& source) {
  InstructionStream& from = *site_of(source);
  InstructionStream& to = *site_of(destination);
  const uint64_t transfer = from.client.new_ids();
  Instruction send(Opcode::kSend);
  send.urgent = true;
  send.body.put(to.owner).put(transfer);
  send.put_remote(source, /*is_written=*/false);
  Instruction receive(Opcode::kReceive);
  receive.queued_bytes = source.nbytes();
  receive.body.put(from.owner).put(transfer);
  receive.put_remote(destination, /*is_written=*/true);
  from.append(std::move(send));
  to.append(std::move(receive));
}

/// `tensor` without the repeats of its expanded dimensions.
at::Tensor without_repeats(at::Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

}  // namespace

void copy_values(const at::Tensor& destination, const at::Tensor& source) {
  if (site_of(destination) == nullptr) {
    destination.copy_(site_of(source) != nullptr ? read_values(source) : source);
  } else if (site_of(source) == nullptr) {
    write_values(destination, source);
  } else if (site_of(source) == site_of(destination)) {
    copy_on_owner(destination, source);
  } else {
    transfer_values(destination, source);
  }
}

at::Tensor allocate_like(const at::Tensor& tensor, InstructionStream& owner) {
  TensorSpec spec{tensor.scalar_type(), at::DimVector(tensor.sizes()),
                  at::DimVector(tensor.strides())};
  if (!tensor.is_non_overlapping_and_dense()) {
    const std::vector<int64_t> strides = at::infer_dense_strides(spec.sizes, spec.strides);
    spec.strides.assign(strides.begin(), strides.end());
  }
  return spec.view_of(RemoteStorage::allocate(owner, spec.storage_bytes()));
}

at::Tensor writable_copy_at(Site site, const at::Tensor& tensor) {
  if (site == nullptr) return read_values(tensor).clone();  // which can be resized
  at::Tensor copy = allocate_like(tensor, *site);
  copy_values(copy, tensor);
  return copy;
}

at::Tensor readable_copy_at(Site site, const at::Tensor& tensor) {
  if (site == nullptr) return read_values(tensor);
  RemoteStorage& storage = *RemoteStorage::of(tensor);
  c10::Storage replica = storage.replica_on(*site);
  if (!replica) {
    const at::Tensor distinct = without_repeats(tensor);
    const bool is_worth_a_replica =
        storage.nbytes() <= kSmallStorage || (storage.role.kind == StorageRole::Kind::kActivation &&
                                              2 * distinct.nbytes() >= storage.nbytes());
    if (!is_worth_a_replica) return writable_copy_at(site, distinct).expand(tensor.sizes());
    replica = RemoteStorage::allocate(*site, storage.nbytes());
    transfer_values(bytes_of(replica), bytes_of(tensor.storage()));
    storage.add_replica(*site, replica);
  }
  return TensorSpec::of(tensor).view_of(std::move(replica));
}

c10::Storage copy_storage(const c10::Storage& storage, InstructionStream& owner, StorageRole role,
                          bool waits) {
  owner.check();
  c10::Storage copy = RemoteStorage::allocate(owner, storage.nbytes(), std::move(role));
  const std::vector<at::Tensor> from = bytes_of(storage).split(kPieceBytes);
  const std::vector<at::Tensor> to = bytes_of(copy).split(kPieceBytes);
  for (size_t i = 0; i < from.size(); ++i) {
    owner.check();
    copy_values(to[i], from[i]);
    if (waits || site_of(from[i]) == nullptr) owner.request(Instruction(Opcode::kSynchronize));
  }
  return copy;
}

}  // namespace gradwire
