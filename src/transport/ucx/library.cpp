#ifdef GRADWIRE_UCX

#include "transport/ucx/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <list>
#include <optional>
#include <vector>

#include "base/text.h"
#include "gradwire/error.h"

namespace gradwire::ucx {
namespace {

/// A guard that restores the process's signal handlers. On loading, UCX takes over the fatal
/// signals to print a backtrace, and SIGHUP to log more. Whoever sets one of its variables for that
/// wants it so.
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

/// A guard that turns UCX's memory hooks off while it loads. UCX would rewrite the code of mmap and
/// its kin while other threads run it, and only the environment can forbid that. Unlike setenv,
/// this frees nothing that those threads may be reading.
class NoMemoryHooks {
 public:
  NoMemoryHooks() {
    static auto& kept = *new std::list<std::vector<char*>>;
    static std::array<char, 18> setting{"UCX_MEM_EVENTS=no"};
    std::vector<char*>& variables = kept.emplace_back(1, setting.data());
    for (char** each = environ; each != nullptr && *each != nullptr; ++each)
      variables.push_back(*each);
    variables.push_back(nullptr);
    environ = ours_ = variables.data();
  }
  NoMemoryHooks(const NoMemoryHooks&) = delete;
  NoMemoryHooks& operator=(const NoMemoryHooks&) = delete;
  ~NoMemoryHooks() {
    if (environ == ours_) environ = ours_ + 1;  // else somebody has added a variable since
  }

 private:
  char** ours_ = nullptr;
};

void* open_library(bool memory_hooks) {
  const KeptSignalHandlers kept;
  std::optional<NoMemoryHooks> no_hooks;
  if (!memory_hooks && !environment("UCX_MEM_EVENTS")) no_hooks.emplace();
  if (void* handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL)) return handle;
  throw Error(dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread
}

template <class Function>
void find(void* handle, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(handle, name));
  if (function == nullptr) throw Error(concat("the UCX library is too old: it has no ", name));
}

}  // namespace

const Library& Library::load(bool memory_hooks) {
  static const Library loaded = [&] {
    void* handle = open_library(memory_hooks);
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
