#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>

namespace at {
struct RecordFunction;
}

/// torch's default random generators: one for each device, used by all threads of a process.
///
/// Assumes that each operator that draws from one has the tag `nondeterministic_seeded`, and that
/// the CPU's is a Mersenne Twister whose whole state `get_state` saves.
namespace gradwire {

/// The default generator that the operator in `op` is about to draw from, if any. An operator that
/// only calls other operators has none. `op` must have its inputs.
std::optional<at::Generator> default_generator_of(const at::RecordFunction& op);

bool is_default_cpu_generator(const at::Generator& generator);

/// A hash of the generator's position in its stream.
uint64_t position_of(at::Generator generator);

/// Whether nothing has been drawn from the generator since it was seeded.
bool is_freshly_seeded(at::Generator generator);

/// Adds `step` to a 31-bit counter inside the state of the default CPU generator, and returns a
/// hash of the counter and the position from before.
///
/// Whatever saves and restores the generator's state, as a checkpoint does, restores the counter.
/// The random numbers do not depend on it: it occupies the low bits of the Mersenne Twister's first
/// word, which has always been output already, and of which the next twist reads only the top bit.
uint64_t advance_generator_counter(uint32_t step);

}  // namespace gradwire
