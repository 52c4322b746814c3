#pragma once

#include <memory>

#include "wire/payload.h"

namespace gradwire::python {

/// A test tensor that is saved through the caller's saved-tensor hooks, as an operator saves one.
///
/// Hooks do not follow a call. That changes no number unless they change what they save, as lossy
/// compression does. Then the backward pass fails when it reaches the call's result, or `remote`
/// does.
class SavedHooksProbe {
 public:
  /// Holds nothing unless this thread records calls under hooks that are not torch's own.
  /// Needs the GIL.
  static SavedHooksProbe of_this_thread();

  void attach_to(const Payload& reply) const;
  /// For `remote`, whose result may reach the loss without ever coming here. Throws at once.
  void check_now() const;

 private:
  struct Saved;

  std::shared_ptr<Saved> saved_;
};

}  // namespace gradwire::python
