#include <gtest/gtest.h>

#include "fuzz/target.h"

namespace gradwire::fuzz {
namespace {

TEST(FuzzTargets, AcceptTheirSeeds) {
  ASSERT_FALSE(Target::all().empty());
  for (const Target* target : Target::all()) {
    int number = 0;
    for (const std::string& seed : target->seeds()) {
      ++number;
      try {
        target->run(seed);
      } catch (const Error& error) {
        ADD_FAILURE() << target->name << " refuses seed " << number << ": " << error.what();
      } catch (const Finding& finding) {
        ADD_FAILURE() << target->name << ", seed " << number << ", not so: " << finding.promise;
      }
    }
    EXPECT_GT(number, 0) << target->name;
  }
}

}  // namespace
}  // namespace gradwire::fuzz
