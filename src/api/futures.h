#pragma once

#include <memory>

#include "api/runtime.h"
#include "gradwire/future.h"

namespace gradwire {

std::shared_ptr<detail::FutureState> future_of(std::shared_ptr<Runtime> runtime,
                                               std::shared_ptr<Call> call);

}  // namespace gradwire
