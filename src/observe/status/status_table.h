#pragma once

#include <string_view>

#include "gradwire/status.h"

namespace gradwire {

/// The words for states, in the tables and in Python.
std::string_view word_for(CallStatus::State state);
std::string_view word_for(WorkerStatus::State state);

}  // namespace gradwire
