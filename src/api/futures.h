#pragma once

#include <memory>
#include <optional>
#include <string>

#include "gradwire/future.h"
#include "runtime/runtime.h"

namespace gradwire {

inline void check_timeout(std::optional<Timeout> timeout) {
  if (timeout && *timeout < Timeout::zero()) throw Error("a timeout must not be negative");
}

std::shared_ptr<detail::FutureState> future_of(std::shared_ptr<Runtime> runtime,
                                               std::shared_ptr<Call> call);

/// Starts a function that `callee` has defined. Throws as RpcClient::start does.
std::shared_ptr<detail::FutureState> call_by_name(std::shared_ptr<Runtime> runtime, PeerId callee,
                                                  const std::string& function,
                                                  Value::List arguments,
                                                  std::optional<Timeout> timeout);

}  // namespace gradwire
