#pragma once

#include <memory>
#include <optional>

#include "api/runtime.h"
#include "gradwire/future.h"

namespace gradwire {

inline void check_timeout(std::optional<Timeout> timeout) {
  if (timeout && *timeout < Timeout::zero()) throw Error("a timeout must not be negative");
}

std::shared_ptr<detail::FutureState> future_of(std::shared_ptr<Runtime> runtime,
                                               std::shared_ptr<Call> call);

}  // namespace gradwire
