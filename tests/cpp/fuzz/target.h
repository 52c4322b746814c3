#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/error.h"

/// Each fuzz target feeds arbitrary bytes to a group of decoders. `make fuzz` links one at a time
/// with libFuzzer, and the ordinary tests run all of them on their seeds.
namespace gradwire::fuzz {

/// A violated invariant. It is no gradwire::Error, so nothing takes it for a refusal.
struct Finding {
  std::string promise;
};

inline void require(bool kept, const char* promise) {
  if (!kept) throw Finding{promise};
}

/// Reads all of `bytes`, so that a sanitizer sees whether they exist.
inline void touch(std::string_view bytes) {
  [[maybe_unused]] const volatile size_t hash = std::hash<std::string_view>()(bytes);
}

struct Target {
  /// Throws a gradwire::Error to refuse `input`. Whatever else it throws is a finding.
  using Run = void (*)(std::string_view input);
  /// Inputs made by the real encoders, none of which is refused.
  using Seeds = std::vector<std::string> (*)();

  /// Those that are linked into this program.
  static std::vector<const Target*>& all() {
    static std::vector<const Target*> targets;
    return targets;
  }

  Target(std::string_view name, Run run, Seeds seeds) : name(name), run(run), seeds(seeds) {
    all().push_back(this);
  }
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;

  const std::string_view name;
  const Run run;
  const Seeds seeds;
};

}  // namespace gradwire::fuzz
