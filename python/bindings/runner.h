#pragma once

#include "gil.h"
#include "rpc/invocation.h"

/// Python calls on the wire. The payload is `(target, args, kwargs or None)`, where the target is
/// None for a function that the request names, an RRef for its value's method of that name, or else
/// the function itself.
namespace gradwire::python {

struct EncodedCall {
  Request request;
  Payload arguments;
};

/// `function` is a callable, or a pair of an RRef and the name of a method. Needs the GIL.
EncodedCall encode_call(py::handle function, py::handle args, py::handle kwargs);

class PythonRunner final : public Runner {
 public:
  void run(const std::shared_ptr<Invocation>& invocation) override;
};

/// Ends `invocation` with `result`. Needs the GIL.
void finish(Invocation& invocation, py::object result);

}  // namespace gradwire::python
