#include "base/failure.h"

#include "base/limits.h"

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
  // A head that is too long would make its receiver close the link.
  constexpr size_t kMostBytes = limits::kHeadBytes / 4;
  out.put(kind).put(std::string_view(message).substr(0, kMostBytes)).put(worker);
  out.put(exception.size() > kMostBytes ? std::string_view() : std::string_view(exception));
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
