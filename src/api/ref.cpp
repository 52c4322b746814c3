#include "gradwire/ref.h"

#include "api/futures.h"
#include "runtime/boxed_object.h"

namespace gradwire::detail {

const std::string& owner_name(const Reference& reference) {
  reference.table().env().refuse_if_inherited();
  return reference.table().peers().member(reference.owner()).name;
}

bool is_owner(const Reference& reference) {
  return reference.is_owner();
}

Box local_value(const Reference& reference) {
  const std::shared_ptr<OwnedObject> value =
      reference.table().await_value(reference, Duration::zero());
  if (const auto* boxed = dynamic_cast<const BoxedObject*>(value.get())) return boxed->box;
  throw Error("the value of this reference is not a C++ object");
}

std::shared_ptr<FutureState> fetch(const std::shared_ptr<Reference>& reference,
                                   std::optional<Timeout> timeout) {
  check_timeout(timeout);
  return future_of(Runtime::of(*reference), reference->table().fetch(reference, timeout));
}

}  // namespace gradwire::detail
