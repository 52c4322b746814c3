#include "rref/local_tensor.h"

#include "base/text.h"
#include "wire/values.h"

namespace gradwire {

at::Tensor local_tensor(const Reference& reference, std::string_view demand) {
  const std::shared_ptr<OwnedObject> value =
      reference.table().await_value(reference, Duration::zero());
  try {
    // A payload holds its tensors themselves until it is sent.
    return from_payload(value->encode_cross_language()).as<at::Tensor>();
  } catch (const std::runtime_error& error) {
    throw Error(concat(demand, ": ", error.what()));
  }
}

}  // namespace gradwire
