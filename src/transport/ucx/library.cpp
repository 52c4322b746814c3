#ifdef GRADWIRE_UCX

#include "transport/ucx/library.h"

#include <dlfcn.h>

#include <array>
#include <csignal>

#include "base/text.h"
#include "gradwire/error.h"

namespace gradwire::ucx {
namespace {

/// On loading, UCX takes over the fatal signals to print a backtrace, and SIGHUP to log more.
/// Whoever sets one of its variables for that wants it so.
class KeptSignalHandlers {
 public:
  KeptSignalHandlers() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &handlers_[i]);
  }
  KeptSignalHandlers(const KeptSignalHandlers&) = delete;
  KeptSignalHandlers& operator=(const KeptSignalHandlers&) = delete;
  ~KeptSignalHandlers() {
    for (size_t i = 0; i < kSignals.size(); ++i) {
      if (environment(kSignals[i] == SIGHUP ? "UCX_DEBUG_SIGNO" : "UCX_HANDLE_ERRORS")) continue;
      sigaction(kSignals[i], &handlers_[i], nullptr);
    }
  }

 private:
  static constexpr std::array kSignals{SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> handlers_{};
};

void* open_library() {
  const KeptSignalHandlers kept;
  if (void* handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL)) return handle;
  throw Error(dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread
}

template <class Function>
void find(void* handle, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(handle, name));
  if (function == nullptr) throw Error(concat("the UCX library is too old: it has no ", name));
}

}  // namespace

const Library& Library::load() {
  static const Library loaded = [] {
    void* handle = open_library();
    Library library;
#define GRADWIRE_UCX_FIND(name) find(handle, #name, library.name);
    GRADWIRE_UCX_FUNCTIONS(GRADWIRE_UCX_FIND)
#undef GRADWIRE_UCX_FIND
    return library;
  }();
  return loaded;
}

}  // namespace gradwire::ucx

#endif
