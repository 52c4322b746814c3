#pragma once

#include "gil.h"
#include "rpc/invocation.h"

/// Python calls on the wire. The payload is `(target, args, kwargs or None)`, where the target is
/// None for a function that the request names, an RRef for its value's method of that name, or else
/// the function itself. A call by name is instead what it is in C++: the list of its arguments.
namespace gradwire::python {

struct EncodedCall {
  Request request;
  Payload arguments;
};

/// For the import of the module.
void prepare_runners();

/// `function` is a callable, a name, or a pair of an RRef and the name of a method. Needs the GIL.
EncodedCall encode_call(PeerId callee, py::handle function, py::handle args, py::handle kwargs);

class PythonRunner final : public Runner {
 public:
  void run(const std::shared_ptr<Invocation>& invocation) override;
};

/// The Runner for what `rpc.define` has named, and the built-in functions.
class NamedRunner final : public Runner {
 public:
  NamedRunner();

  void run(const std::shared_ptr<Invocation>& invocation) override;

 private:
  const std::shared_ptr<Runner> builtins_;
};

/// Ends `invocation` with `result`. Needs the GIL.
void finish(Invocation& invocation, py::object result);

}  // namespace gradwire::python
