#pragma once

#include "base/embedder.h"
#include "gil_queue.h"

namespace gradwire::python {

class PythonEmbedder final : public Embedder {
 public:
  void run_thread(const std::function<void()>& body) override;
  void check_interrupt() override;
  Failure describe(const std::exception_ptr& error) override;
  [[noreturn]] void raise(const Failure& failure) override;
  Duration running_function_timeout() override { return std::chrono::seconds(1); }
  void warn(const std::string& message) override;
  void inform(const std::string& message) override;

  /// Signals are handled only by this thread, so only it takes the GIL to look for them.
  static void set_main_thread(unsigned long ident);
  static bool is_main_thread();

  /// Whether this thread is in a logging handler, with a message from the core.
  static bool is_logging();

  GilQueue gil_queue;
};

}  // namespace gradwire::python
