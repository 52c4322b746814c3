// `bench_simulated_job N` runs a job of N workers in the simulation, and prints a line of JSON for
// each. benchmarks/scale.py makes a table of them.

#include <iostream>

#include "cluster/rendezvous/launcher.h"
#include "gradwire/error.h"
#include "simulation/large_job.h"

int main(int count, char** arguments) try {
  const int size = count == 2 ? gradwire::parse_number(arguments[1], "N") : 0;
  if (size < 3) throw gradwire::Error("usage: bench_simulated_job N, with 3 or more workers");
  for (const auto& each : gradwire::simulation::run_large_job(size)) {
    if (!each.trained_exactly) throw gradwire::Error("a model differs from that of one process");
    std::cout << R"({"store_requests": )" << each.store.requests  //
              << R"(, "store_bytes": )" << each.store.bytes_read  //
              << R"(, "start_messages": )" << each.messages_of_start << R"(, "training_links": )"
              << each.links_after_training << R"(, "shutdown_links": )" << each.links_of_shutdown
              << R"(, "shutdown_messages": )" << each.messages_of_shutdown << "}\n";
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
