#include "os/descriptor.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <optional>
#include <system_error>

#include "base/mutex.h"

namespace gradwire {
namespace {

/// A device and an inode, which tell a descriptor from a later one with the same number.
using Identity = std::pair<dev_t, ino_t>;

std::optional<Identity> identity_of(int number) {
  struct stat status {};
  if (fstat(number, &status) != 0) return std::nullopt;
  return Identity(status.st_dev, status.st_ino);
}

/// The registry of descriptors that a forked child must close.
struct OpenDescriptors {
  Mutex mutex;
  std::vector<bool> open GUARDED_BY(mutex);  // by number
  std::map<int, Identity> released GUARDED_BY(mutex);

  void close_all() REQUIRES(mutex) {
    for (size_t number = 0; number < open.size(); ++number) {
      if (open[number]) ::close(static_cast<int>(number));
    }
    open.clear();
    for (const auto& [number, identity] : released) {
      if (identity_of(number) == identity) ::close(number);
    }
  }
};

OpenDescriptors& registry() {
  // Never destroyed: threads may close descriptors while the process exits.
  static OpenDescriptors* const kRegistry = [] {
    auto* made = new OpenDescriptors;
    // The analysis cannot follow a lock from one handler to the next.
    pthread_atfork([]() NO_THREAD_SAFETY_ANALYSIS { registry().mutex.lock(); },
                   []() NO_THREAD_SAFETY_ANALYSIS { registry().mutex.unlock(); },
                   []() NO_THREAD_SAFETY_ANALYSIS {
                     registry().close_all();
                     registry().mutex.unlock();
                   });
    return made;
  }();
  return *kRegistry;
}

}  // namespace

void throw_errno(const std::string& action) {
  const int code = errno;
  std::string message = action + ": " + std::generic_category().message(code);
  if (code == EMFILE) message += " (raise the limit with `ulimit -n`)";
  if (code == ENOMEM) message += " (the limit may be `ulimit -v` or vm.max_map_count)";
  throw IoError(message);
}

Descriptor Descriptor::open(const std::function<int()>& create) {
  std::vector<Descriptor> opened = open_many([&] {
    const int number = create();
    return number < 0 ? std::vector<int>{} : std::vector<int>{number};
  });
  return opened.empty() ? Descriptor() : std::move(opened.front());
}

std::vector<Descriptor> Descriptor::open_many(const std::function<std::vector<int>()>& create) {
  std::vector<Descriptor> opened;
  const MutexLock lock(registry().mutex);
  std::vector<bool>& open = registry().open;
  for (const int number : create()) {
    if (open.size() <= static_cast<size_t>(number)) open.resize(number + 1);
    open[number] = true;
    opened.push_back(Descriptor(number));
  }
  return opened;
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  Descriptor old(std::move(other));
  std::swap(number_, old.number_);
  std::swap(process_, old.process_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ < 0 || process_.inherited()) return;
  const MutexLock lock(registry().mutex);
  registry().open[number_] = false;
  ::close(number_);
}

int Descriptor::release() {
  const MutexLock lock(registry().mutex);
  registry().open[number_] = false;
  if (const auto identity = identity_of(number_)) registry().released[number_] = *identity;
  return std::exchange(number_, -1);
}

bool has_spare_descriptors() {
  const Descriptor lowest = Descriptor::open([] { return eventfd(0, EFD_CLOEXEC); });
  return lowest && lowest.get() < sysconf(_SC_OPEN_MAX) / 2;
}

}  // namespace gradwire
