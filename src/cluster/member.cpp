#include "cluster/member.h"

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"

namespace gradwire {

void check_worker_name(std::string_view name) {
  const auto allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-' ||
           c == '_' || c == ':';
  };
  if (name.empty() || name.size() > limits::kNameLength || !std::ranges::all_of(name, allowed)) {
    throw Error(
        concat("Worker name must match ^[A-Za-z0-9-_:]*$, must be non-empty and shorter than ",
               limits::kNameLength + 1, " characters, but got '", name, "'"));
  }
}

std::string name_for_rank(std::string name, int rank) {
  constexpr std::string_view kField = "{rank}";
  for (size_t at = 0; (at = name.find(kField, at)) != std::string::npos;) {
    name.replace(at, kField.size(), std::to_string(rank));
  }
  check_worker_name(name);
  return name;
}

void Member::write(Writer& out) const {
  out.put(id).put(rank).put(name).put(address).put(program);
}

Member Member::read(Reader& in) {
  Member member;
  member.id = in.get<PeerId>();
  member.rank = in.get<int32_t>();
  member.name = in.get_text();
  member.address = in.get_text();
  member.program = in.get_text();
  if (member.program.size() > kProgramBytes) throw ProtocolError("a program's summary too long");
  if (member.id >= kMaxPeers || member.rank < 0) throw ProtocolError("an impossible member");
  check_worker_name(member.name);
  return member;
}

}  // namespace gradwire
