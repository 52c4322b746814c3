#include "os/privatizable_mapping.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace gradwire {
namespace {

size_t page_bytes() {
  return static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

/// The bare system call, since UCX's hook of mremap takes no `target`. Null if it fails.
char* remap(char* start, size_t size, size_t new_size, char* target = nullptr) {
  const int flags = MREMAP_MAYMOVE | (target != nullptr ? MREMAP_FIXED : 0);
  const long result = syscall(SYS_mremap, start, size, new_size, flags, target);
  return result == -1 ? nullptr : reinterpret_cast<char*>(result);
}

}  // namespace

PrivatizableMapping::PrivatizableMapping(const Descriptor& memory)
    : memory_(Mapping::shared(memory)), tail_bytes_(page_bytes()) {
  void* tail = mmap(nullptr, tail_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                    memory.get(), 0);
  if (tail == MAP_FAILED) throw_errno("cannot map shared memory");
  tail_ = static_cast<char*>(tail);
  madvise(tail_, tail_bytes_, MADV_DONTFORK);
}

PrivatizableMapping::~PrivatizableMapping() {
  if (tail_ != nullptr && !process_.inherited()) munmap(tail_, tail_bytes_);
}

/// Grows and moves in separate calls, since a call that does both may fail after it has unmapped
/// its target. Near `ulimit -v` it goes in pieces, and leaves one page as the next piece's tail.
bool PrivatizableMapping::make_private() {
  if (tail_ == nullptr) return true;
  if (process_.inherited()) return false;
  const size_t page = page_bytes();
  const size_t total = (size() + page - 1) / page * page;
  for (size_t piece = total; private_bytes_ < total;) {
    piece = std::min(piece, total - private_bytes_);
    char* grown = remap(tail_, tail_bytes_, piece + page);
    if (grown == nullptr) {
      piece = piece / page / 2 * page;
      if (piece == 0) return false;
      continue;
    }
    tail_ = grown;
    tail_bytes_ = piece + page;
    if (remap(tail_, piece, piece, data() + private_bytes_) == nullptr) return false;
    tail_ += piece;
    tail_bytes_ = page;
    private_bytes_ += piece;
  }
  munmap(std::exchange(tail_, nullptr), tail_bytes_);
  memory_.keep_on_fork();
  return true;
}

void PrivatizableMapping::forbid_access() const {
  // Only a hint for the address: after an earlier fork, the range may be something else's.
  void* guard = mmap(data(), size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (guard != MAP_FAILED && guard != data()) munmap(guard, size());
}

}  // namespace gradwire
