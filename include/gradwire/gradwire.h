#pragma once

#include "gradwire/context.h"    // IWYU pragma: export
#include "gradwire/optimizer.h"  // IWYU pragma: export
#include "gradwire/status.h"     // IWYU pragma: export
#include "gradwire/trace.h"      // IWYU pragma: export
#include "gradwire/worker.h"     // IWYU pragma: export
