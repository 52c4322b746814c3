#pragma once

#include "gil.h"

namespace gradwire::python {

/// A guard for a stretch of code from which no exception can reach the user, such as a future's
/// callback. If Ctrl-C lands in it, the main thread raises the KeyboardInterrupt afterwards, in its
/// next Python code. A guard that begins before then takes the interrupt over. Needs the GIL.
class DeferredInterrupt {
 public:
  DeferredInterrupt();
  DeferredInterrupt(const DeferredInterrupt&) = delete;
  DeferredInterrupt& operator=(const DeferredInterrupt&) = delete;
  ~DeferredInterrupt();

  /// Keeps `exception` if it is a KeyboardInterrupt on the main thread, and tells whether it is.
  bool keep(py::handle exception);

 private:
  py::object interrupt_;
};

}  // namespace gradwire::python
