#include "wire/message_pack.h"

#include <msgpack/null_visitor.hpp>

namespace gradwire::message_pack {
namespace {

/// Accepts only input that holds every item that it promises, and so bounds the memory that
/// unpacking takes by the size of the input.
struct DryRun : msgpack::null_visitor {
  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): the library's way to override
  bool start_array(uint32_t /*size*/) { return ++depth <= limits::kNesting; }
  bool start_map(uint32_t /*size*/) { return ++depth <= limits::kNesting; }
  bool end_array() { return depth-- > 0; }
  bool end_map() { return depth-- > 0; }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  size_t depth = 0;
};

}  // namespace

msgpack::object unpack(const Payload& payload, msgpack::zone& zone) {
  const std::string& bytes = payload.bytes;
  try {
    DryRun dry_run;
    size_t end = 0;
    if (msgpack::parse(bytes.data(), bytes.size(), end, dry_run) && end == bytes.size()) {
      const auto in_place = [](msgpack::type::object_type, size_t, void*) { return true; };
      return msgpack::unpack(zone, bytes.data(), bytes.size(), in_place);
    }
  } catch (const msgpack::unpack_error& error) {
    throw ProtocolError(error.what());
  }
  throw ProtocolError("a value is cut short or nested too deeply");
}

}  // namespace gradwire::message_pack
