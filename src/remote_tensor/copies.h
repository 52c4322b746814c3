#pragma once

#include "remote_tensor/remote_storage.h"

/// Copies of tensors between the driver and the owners. These need a KernelsOnlyGuard, and know
/// nothing of mirrors. A copy between owners does not pass through the driver.
namespace gradwire {

/// Copies the values of `source`, which has the same shape and dtype.
void copy_values(const at::Tensor& destination, const at::Tensor& source);

/// An uninitialized tensor on `owner`, with the strides that `empty_like` would give it.
at::Tensor allocate_like(const at::Tensor& tensor, InstructionStream& owner);

/// A copy of `tensor` at another site, which may be written.
at::Tensor writable_copy_at(Site site, const at::Tensor& tensor);

/// The values of a remote tensor at another site, for reading only. May make or use a replica.
at::Tensor readable_copy_at(Site site, const at::Tensor& tensor);

/// A copy of all of a storage, local or remote, on `owner`. That of a local one always `waits`
/// until the owner has it.
c10::Storage copy_storage(const c10::Storage& storage, InstructionStream& owner, StorageRole role,
                          bool waits);

}  // namespace gradwire
