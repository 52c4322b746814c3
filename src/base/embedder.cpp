#include "base/embedder.h"

#include <iostream>

namespace gradwire {

Failure Embedder::describe(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    return {.message = caught.what()};
  } catch (...) {
    return {.message = "an exception that is not a std::exception"};
  }
}

void Embedder::warn(const std::string& message) {
  std::cerr << "gradwire: " + message + "\n";
}

}  // namespace gradwire
