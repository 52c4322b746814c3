#pragma once

#include "remote_tensor/remote_storage.h"

/// A *mirror* is a local copy of a remote storage, for code that asks for memory: `numpy()`,
/// `data_ptr()`, `torch.save`. While anybody holds it, the two are kept equal at each operator, so
/// they behave as one storage. It goes at the first operator after its last holder.
/// These need a KernelsOnlyGuard.
namespace gradwire {

/// A local tensor like the remote `tensor`, over the mirror of its storage.
at::Tensor mirror_of(const at::Tensor& tensor);

/// Comes before any use of the remote `tensor`. Checks its stream, orders the use among a
/// pipeline's, and sends what has been written to its mirror.
void prepare_use(const at::Tensor& tensor, bool is_written = false);

/// Comes after a write to the remote `tensor`. Drops its replicas, and refreshes its mirror.
void note_write(const at::Tensor& tensor);

}  // namespace gradwire
