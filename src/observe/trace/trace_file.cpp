#include "observe/trace/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/printable.h"
#include "base/text.h"

namespace gradwire {

FileError::FileError(const std::string& path, int code)
    : Error(concat("cannot write the trace to '", printable(path),
                   "': ", std::generic_category().message(code))),
      code_(code) {}

TraceFile::TraceFile(std::string path) : path_(std::move(path)) {
  if (path_.find('\0') != std::string::npos) throw FileError(path_, EINVAL);
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor_ < 0) throw FileError(path_, errno);
}

TraceFile::~TraceFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void TraceFile::replace() {
  // Some file systems have no locks, and pipes and devices no length. They take a trace too.
  while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
  }
  if (ftruncate(descriptor_, 0) != 0 && errno != EINVAL) throw FileError(path_, errno);
}

void TraceFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (const int code = errno; code != EINTR) {
      flock(descriptor_, LOCK_UN);
      throw FileError(path_, code);
    }
  }
}

void TraceFile::close() {
  flock(descriptor_, LOCK_UN);  // closing would not, if a forked child shares the descriptor
  if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) throw FileError(path_, errno);
}

}  // namespace gradwire
