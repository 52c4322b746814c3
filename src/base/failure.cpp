#include "base/failure.h"

namespace gradwire {

void Failure::raise() const {
  switch (kind) {
    case Kind::kRemote:
    case Kind::kBackward:
      throw RemoteError(message, worker);
    case Kind::kTimeout:
      throw CallTimeout(message, worker);
    case Kind::kLost:
      throw WorkerLost(message, worker);
    case Kind::kLocal:
      break;
  }
  throw Error(message);
}

void Failure::write(Writer& out) const {
  out.put(kind).put(message).put(worker).put(exception);
}

Failure Failure::read(Reader& in) {
  Failure failure;
  failure.kind = in.get_enum(Kind::kLost);
  failure.message = in.get_text();
  failure.worker = in.get_text();
  failure.exception = in.get_text();
  return failure;
}

}  // namespace gradwire
