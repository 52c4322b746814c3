#include "base/unobserved_error.h"

#include "base/limits.h"
#include "base/text.h"

namespace gradwire {
namespace {

constexpr size_t kLongestError = 16 * limits::kKiB;

}  // namespace

void UnobservedError::hold(const Environment& env, std::string_view what, std::string_view error) {
  if (observed_) return;
  message_ = concat("Nobody waited for ", what, ", which failed: ", error.substr(0, kLongestError),
                    error.size() > kLongestError ? "..." : "");
  env_ = env.share(&env);
  if (env_.use_count() == 0) env_ = nullptr;  // the worker is being freed
}

void UnobservedError::log() {
  if (!env_->process.inherited()) env_->log.warn(std::move(message_));
}

}  // namespace gradwire
