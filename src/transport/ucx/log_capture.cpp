#ifdef GRADWIRE_UCX

#include "transport/ucx/log_capture.h"

#include <array>
#include <cstdarg>
#include <cstdio>
#include <mutex>

#include "gradwire/error.h"

namespace gradwire::ucx {
namespace {

thread_local std::vector<std::string>* captured = nullptr;

ucs_log_func_rc_t on_log(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                         ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                         const char* format, va_list arguments) {
  if (captured == nullptr || (level != UCS_LOG_LEVEL_WARN && level != UCS_LOG_LEVEL_ERROR)) {
    return UCS_LOG_FUNC_RC_CONTINUE;
  }
  std::array<char, 1024> line{};
  std::vsnprintf(line.data(), line.size(), format, arguments);
  captured->emplace_back(line.data());
  return UCS_LOG_FUNC_RC_STOP;
}

}  // namespace

LogCapture::LogCapture(const Library& ucx) : ucx_(ucx) {
  // For good, since UCX reads its list of handlers with no lock.
  static std::once_flag installed;
  std::call_once(installed, ucx.ucs_log_push_handler, on_log);
  captured = &lines_;
}

LogCapture::~LogCapture() {
  captured = nullptr;
}

void LogCapture::check(ucs_status_t status) const {
  if (status == UCS_OK) return;
  std::string text = ucx_.ucs_status_string(status);
  for (const std::string& line : lines_) text += "; " + line;
  throw Error(text);
}

}  // namespace gradwire::ucx

#endif
