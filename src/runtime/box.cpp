#include "gradwire/detail/box.h"

#include <c10/util/Type.h>

#include "base/text.h"

namespace gradwire::detail {

Value Box::encode() const {
  if (encode_ != nullptr) return encode_(item_.get());
  throw Error(
      concat("cannot send a ", c10::demangle(type_->name()),
             "; keep it on its worker with remote(), or specialise gradwire::Codec for it"));
}

void Box::check_type(const std::type_info& expected) const {
  if (*type_ == expected) return;
  throw Error(concat("expected a ", c10::demangle(expected.name()), ", but the value is a ",
                     c10::demangle(type_->name())));
}

}  // namespace gradwire::detail
