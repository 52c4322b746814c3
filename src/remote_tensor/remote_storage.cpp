#include "remote_tensor/remote_storage.h"

#include "remote_tensor/pipeline_item.h"
#include "remote_tensor/tensor_client.h"
#include "torch_internals/dispatcher.h"

namespace gradwire {
namespace {

void append_reserve(InstructionStream& stream, StorageId id, size_t bytes) {
  Instruction instruction(Opcode::kReserve);
  instruction.header.uses.push_back({id, /*is_written=*/true});
  instruction.body.put(id).put(uint64_t{bytes});
  stream.append(std::move(instruction));
}

}  // namespace

RemoteStorage::RemoteStorage(InstructionStream& stream, StorageId id, size_t bytes,
                             StorageRole role)
    : StorageImpl(use_byte_size_t(), static_cast<int64_t>(bytes), at::DataPtr(nullptr, at::kCPU),
                  /*allocator=*/nullptr, /*resizable=*/false),
      stream(stream.share()),
      id(id),
      role(std::move(role)),
      creator_(PipelineItem::current() != nullptr ? PipelineItem::current()->id() : ItemId()),
      made_during_(Pipeline::newest_serial()) {
  forbid_data_access(*this,
                     "This needs the memory of a tensor that is on another worker. Copy the values "
                     "into a local tensor, as in `torch.empty(t.shape).copy_(t)`; also write "
                     "`local.data.copy_(t)` instead of `local.data = t`.");
}

c10::Storage RemoteStorage::adopt(InstructionStream& stream, StorageId id, size_t bytes,
                                  StorageRole role) {
  return {c10::make_intrusive<RemoteStorage>(stream, id, bytes, std::move(role))};
}

c10::Storage RemoteStorage::allocate(InstructionStream& stream, size_t bytes, StorageRole role) {
  const StorageId id = stream.client.new_ids();
  append_reserve(stream, id, bytes);
  return adopt(stream, id, bytes, std::move(role));
}

RemoteStorage* RemoteStorage::of(const at::Tensor& tensor) {
  c10::StorageImpl* storage = storage_impl_of(tensor);
  if (storage == nullptr || storage->allocator() != nullptr) return nullptr;
  return dynamic_cast<RemoteStorage*>(storage);
}

void RemoteStorage::reserve(size_t bytes) {
  if (bytes <= nbytes()) return;
  append_reserve(*stream, id, bytes);
  set_nbytes(bytes);
  drop_replicas();
}

c10::Storage RemoteStorage::replica_on(const InstructionStream& other) {
  const MutexLock lock(mutex_);
  for (const Replica& each : replicas_) {
    if (each.stream == &other && each.epoch == TensorClient::epoch_of_this_thread()) {
      return each.storage;
    }
  }
  return {};
}

void RemoteStorage::add_replica(const InstructionStream& other, c10::Storage replica) {
  const MutexLock lock(mutex_);
  std::erase_if(replicas_, [&](const Replica& each) { return each.stream == &other; });
  replicas_.push_back({&other, TensorClient::epoch_of_this_thread(), std::move(replica)});
}

void RemoteStorage::drop_replicas() {
  const MutexLock lock(mutex_);
  replicas_.clear();
}

void RemoteStorage::order_use(bool is_written) {
  if (is_written) ++writes_;
  PipelineItem* item = PipelineItem::current();
  if (item != nullptr ? item->id() == creator_ : !is_written) return;
  if (is_written) {
    if (item != nullptr) item->take_turn();
    MutexLock lock(mutex_);
    // What the caller computes as an input for an item must not make that wait.
    const uint64_t newest = Pipeline::newest_serial();
    if (item != nullptr || made_during_ < newest) written_during_ = newest;
    const auto readers = std::exchange(early_readers_, {});
    lock.unlock();
    for (const ItemId reader : readers) {
      if (const auto pipeline = Pipeline::of(reader)) pipeline->note_change(reader, "a tensor");
    }
    return;
  }
  if (item->has_turn()) return;
  const ItemId id = item->id();
  MutexLock lock(mutex_);
  if (written_during_ >= id.pipeline) {
    lock.unlock();
    return item->take_turn();
  }
  const auto known = std::ranges::find(early_readers_, id.pipeline, &ItemId::pipeline);
  if (known != early_readers_.end()) {
    *known = std::max(*known, id);
    return;
  }
  const auto has_ended = [](ItemId reader) { return !Pipeline::of(reader); };
  early_readers_.erase(std::ranges::remove_if(early_readers_, has_ended).begin(),
                       early_readers_.end());
  early_readers_.push_back(id);
}

std::shared_ptr<Mirror> RemoteStorage::mirror() {
  const MutexLock lock(mutex_);
  return mirror_;
}

void RemoteStorage::set_mirror(std::shared_ptr<Mirror> mirror) {
  const MutexLock lock(mutex_);
  mirror_.swap(mirror);
}

}  // namespace gradwire
