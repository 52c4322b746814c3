#include "transport/ucx/reserved_fds.h"

#include <fcntl.h>
#include <sys/eventfd.h>

#include <deque>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "os/descriptor.h"

namespace gradwire::ucx {
namespace {

/// A UCP worker leaves two.
constexpr size_t kMaxReservedFds = 128;

std::vector<int> numbers_of_shared_memory() {
  std::vector<int> numbers;
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", ignored), end; entry != end;
       entry.increment(ignored)) {
    const std::string target = std::filesystem::read_symlink(*entry, ignored);
    if (target.find("/ucx_shm_posix_") != std::string::npos)
      numbers.push_back(std::stoi(entry->path().filename()));
  }
  return numbers;
}

/// An address names the process too, so a placeholder is needed only while that lives.
void keep(Descriptor placeholder) {
  static Mutex mutex;
  static auto* const kept = new std::deque<Descriptor>;
  const MutexLock lock(mutex);
  kept->push_back(std::move(placeholder));
  if (kept->size() > kMaxReservedFds) kept->pop_front();
}

}  // namespace

void close_and_reserve_fds(const std::function<void()>& close) {
  const std::vector<int> numbers = numbers_of_shared_memory();
  const Descriptor original = Descriptor::open([] { return eventfd(0, EFD_CLOEXEC); });
  close();
  for (const int number : numbers) {
    // The copy gets a higher number if this one is still in use.
    Descriptor copy =
        Descriptor::open([&] { return fcntl(original.get(), F_DUPFD_CLOEXEC, number); });
    if (copy.get() == number) keep(std::move(copy));
  }
}

}  // namespace gradwire::ucx
