// A user's program, which test_cmake_package.py builds against the installed library.

#include <ATen/ops/full.h>
#include <gradwire/gradwire.h>

#include <exception>
#include <fstream>
#include <iostream>
#include <string>
#include <thread>

namespace {

void serve(const std::string& address) {
  gradwire::Worker server("server", {.init_method = address, .rank = 1, .world_size = 2});
  server.define("square", [](const at::Tensor& x) { return x.mul(x); });
  server.join();
  server.shutdown();
}

void train(const std::string& address) {
  gradwire::Worker trainer("trainer", {.init_method = address, .rank = 0, .world_size = 2});
  trainer.join();
  {
    const gradwire::Context context(trainer);
    const at::Tensor x = at::full({}, 3.0).requires_grad_();
    context.backward(trainer.remote<at::Tensor>("server", "square", x).to_here());
    std::cout << "gradient " << context.gradient(x).item<double>() << '\n';
  }
  try {
    trainer.call("server", "missing");
  } catch (const gradwire::RemoteError& error) {
    std::cout << "error from " << error.worker() << '\n';
  }
  trainer.shutdown();
}

void print_loaded_files() {
  std::ifstream maps("/proc/self/maps");
  std::cout << maps.rdbuf();
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 2) return 2;
  const std::jthread server(serve, arguments[1]);
  train(arguments[1]);
  print_loaded_files();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
