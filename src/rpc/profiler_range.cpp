#include "rpc/profiler_range.h"

#include <ATen/record_function.h>

#include <array>

#include "base/printable.h"
#include "base/text.h"

namespace gradwire {
namespace {

constexpr std::array kVerbs = {"rpc_sync", "rpc_async", "remote", "wait", "serve"};

/// Some versions of the profiler put a name into their JSON as it is.
std::string json_safe(std::string_view name) {
  std::string text = printable(name);
  for (char& c : text) {
    if (c == '"' || c == '\\') c = '?';
  }
  return text;
}

}  // namespace

ProfilerRange::ProfilerRange(Verb verb, const Request& request, Peers& peers, PeerId other) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return;
  std::string_view caller = peers.self().name;
  std::string_view callee = peers.member(other).name;
  if (verb == Verb::kServe) std::swap(caller, callee);
  record_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
  record_->before(concat(kVerbs.at(static_cast<size_t>(verb)), "#", json_safe(request.name()), "(",
                         caller, " -> ", callee, ")"));
}

ProfilerRange::~ProfilerRange() = default;

}  // namespace gradwire
