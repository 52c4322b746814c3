// What libFuzzer calls, in a program with one target. It ignores flags that begin with two dashes.
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <span>

#include "fuzz/target.h"

namespace {

using gradwire::fuzz::Target;

constexpr std::string_view kSeedsFlag = "--write-seeds=";

void write_seeds(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  int number = 0;
  for (const std::string& seed : Target::all().at(0)->seeds()) {
    std::ofstream(folder / ("seed-" + std::to_string(++number)), std::ios::binary) << seed;
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  for (const std::string_view argument : std::span(*arguments, *count)) {
    if (argument.starts_with(kSeedsFlag)) write_seeds(argument.substr(kSeedsFlag.size()));
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    Target::all().at(0)->run({reinterpret_cast<const char*>(data), size});
  } catch (const gradwire::Error&) {  // ignored: refusing is what a decoder is for
  } catch (const gradwire::fuzz::Finding& finding) {
    std::cerr << "Not so: " << finding.promise << '\n';
    std::abort();
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
