#pragma once

#include <functional>

namespace gradwire::ucx {

/// Calls `close`, and gives each descriptor number of UCX's shared memory that this frees to a
/// placeholder, which no other process can open.
///
/// An address names shared memory by such a number. A peer that was stopped before it opened a
/// UCP worker may yet try, and would map whichever file has that number by then.
void close_and_reserve_fds(const std::function<void()>& close);

}  // namespace gradwire::ucx
