#include "os/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "os/tsan_mappings.h"

namespace gradwire {
namespace {

struct stat status_of_sealed(const Descriptor& memory) {
  struct stat status {};
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(memory.get(), &status) != 0) {
    throw IoError("the peer's shared memory is not sealed");
  }
  return status;
}

}  // namespace

size_t size_class(size_t size) {
  const size_t step = std::max<size_t>(std::bit_floor(size) / 4, 4096);
  return (size + step - 1) / step * step;
}

Descriptor create_shared_memory(size_t size) {
  // The kernel would answer with SIGXFSZ, which ends a process unless it is Python.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
    throw IoError("cannot reserve more shared memory than `ulimit -f` allows");
  }
  Descriptor memory =
      Descriptor::open([] { return memfd_create("gradwire", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!memory) throw_errno("cannot create shared memory");
  while (fallocate(memory.get(), 0, 0, static_cast<off_t>(size)) != 0) {
    if (errno != EINTR) throw_errno("cannot reserve shared memory");
  }
  if (fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    throw_errno("cannot seal shared memory");
  }
  return memory;
}

size_t shared_memory_size(const Descriptor& memory) {
  return static_cast<size_t>(status_of_sealed(memory).st_size);
}

Mapping::Mapping(size_t size, int flags, int descriptor) : size_(size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (address == MAP_FAILED) throw_errno("cannot map " + std::to_string(size) + " bytes");
  data_ = static_cast<char*>(address);
}

Mapping Mapping::shared(const Descriptor& memory) {
  const struct stat status = status_of_sealed(memory);
  Mapping mapping(static_cast<size_t>(status.st_size), MAP_SHARED | MAP_POPULATE, memory.get());
  if constexpr (tsan_mappings::kNeeded) {
    mapping.data_ = tsan_mappings::Table::get().adopt(status.st_ino, mapping.data_, mapping.size_);
  }
  mapping.dropped_on_fork_ = true;
  madvise(mapping.data_, mapping.size_, MADV_DONTFORK);
  return mapping;
}

Mapping Mapping::anonymous(size_t size) {
  Mapping mapping(size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  madvise(mapping.data_, size, MADV_HUGEPAGE);  // only a hint
  return mapping;
}

void Mapping::keep_on_fork() {
  madvise(data_, size_, MADV_DOFORK);
  dropped_on_fork_ = false;
}

Mapping::~Mapping() {
  if constexpr (tsan_mappings::kNeeded) {
    if (data_ != nullptr && tsan_mappings::Table::get().leave(data_)) return;
  }
  const bool dropped = dropped_on_fork_ && process_.inherited();
  if (data_ != nullptr && !dropped) munmap(data_, size_);
}

void Mapping::swap(Mapping& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(dropped_on_fork_, other.dropped_on_fork_);
  std::swap(process_, other.process_);
}

}  // namespace gradwire
