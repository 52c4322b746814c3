#include "transport/descriptor.h"

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <system_error>

namespace gradwire {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::vector<bool> open;  // by number; guarded by `mutex`
};

OpenDescriptors& registry() {
  // Never destroyed: threads may close descriptors while the process exits.
  static OpenDescriptors* const kRegistry = [] {
    auto* made = new OpenDescriptors;
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   [] {
                     std::vector<bool>& open = registry().open;
                     for (size_t number = 0; number < open.size(); ++number) {
                       if (open[number]) ::close(static_cast<int>(number));
                     }
                     open.clear();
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
  const std::lock_guard lock(registry().mutex);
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
  const std::lock_guard lock(registry().mutex);
  registry().open[number_] = false;
  ::close(number_);
}

int Descriptor::release() {
  const std::lock_guard lock(registry().mutex);
  registry().open[number_] = false;
  return std::exchange(number_, -1);
}

}  // namespace gradwire
