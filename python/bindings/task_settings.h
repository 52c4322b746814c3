#pragma once

#include "gil.h"
#include "rpc/thread_settings.h"

namespace gradwire::python {

/// The torch settings of one asyncio task, which start as those of the code that creates it. They
/// keep what one `async def` function sets from the others on the event loop. Needs the GIL.
class TaskSettings {
 public:
  TaskSettings();

  /// Calls `function` with these settings, keeps what it changes, and restores the thread's own.
  py::object run(const py::object& function, const py::args& arguments);

 private:
  void exchange_with_thread();

  ThreadSettings settings_;
  py::object default_device_;
};

}  // namespace gradwire::python
