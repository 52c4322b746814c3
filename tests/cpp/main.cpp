#include <gtest/gtest.h>

#include <cstdlib>

int main(int count, char** arguments) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no thread runs yet
  setenv("GRADWIRE_KEY", "a key for the C++ tests only", 1);
  setenv("GRADWIRE_INTERFACE", "lo", 1);
  unsetenv("RANK");
  unsetenv("WORLD_SIZE");
  unsetenv("OMPI_COMM_WORLD_RANK");
  unsetenv("SLURM_PROCID");
  // NOLINTEND(concurrency-mt-unsafe)
  testing::InitGoogleTest(&count, arguments);
  return RUN_ALL_TESTS();
}
