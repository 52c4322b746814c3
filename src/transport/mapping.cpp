#include "transport/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "transport/single_address.h"

namespace gradwire {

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

Mapping::Mapping(size_t size, int flags, int descriptor) : size_(size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (address == MAP_FAILED) throw_errno("cannot map " + std::to_string(size) + " bytes");
  data_ = static_cast<char*>(address);
}

Mapping Mapping::shared(const Descriptor& memory, OnFork on_fork) {
  struct stat status {};
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(memory.get(), &status) != 0) {
    throw IoError("the peer's shared memory is not sealed");
  }
  Mapping mapping(static_cast<size_t>(status.st_size), MAP_SHARED | MAP_POPULATE, memory.get());
  if constexpr (single_address::kNeeded) {
    mapping.data_ = single_address::Table::get().adopt(status.st_ino, mapping.data_, mapping.size_);
  }
  mapping.on_fork_ = on_fork;
  if (on_fork == OnFork::kDrop) madvise(mapping.data_, mapping.size_, MADV_DONTFORK);
  return mapping;
}

Mapping Mapping::anonymous(size_t size) {
  Mapping mapping(size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  madvise(mapping.data_, size, MADV_HUGEPAGE);  // only a hint
  return mapping;
}

Mapping::~Mapping() {
  if constexpr (single_address::kNeeded) {
    if (data_ != nullptr && single_address::Table::get().leave(data_)) return;
  }
  const bool dropped = on_fork_ == OnFork::kDrop && process_.inherited();
  if (data_ != nullptr && !dropped) munmap(data_, size_);
}

void Mapping::swap(Mapping& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(on_fork_, other.on_fork_);
  std::swap(process_, other.process_);
}

}  // namespace gradwire
