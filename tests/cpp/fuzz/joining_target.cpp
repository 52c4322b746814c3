// What a worker reads from the store, which anyone can write, and all that it concludes from that.
#include "cluster/rendezvous/join_log.h"
#include "fuzz/target.h"

namespace gradwire::fuzz {
namespace {

const Key kKey("a key for fuzzing", "the fuzzer");

/// Signs the records again, as a holder of the key could, except those that `skipped` has a bit
/// for. No mutation would get past a signature otherwise.
std::string sign_again(std::string_view log, uint32_t skipped) {
  Writer out;
  Reader in(log);
  std::string_view rest = log;
  try {
    for (; !in.at_end(); skipped >>= 1U, rest = in.rest()) {
      const auto version = in.get<uint32_t>();
      const std::string_view body = in.get_text();
      const std::string_view signature = in.get_text();
      out.put(version).put(body).put((skipped & 1U) != 0 ? signature : kKey.sign("join", body));
    }
  } catch (const ProtocolError&) {  // ignored: a broken end stays as it is
  }
  return out.take().append(rest);
}

void run(std::string_view input) {
  Reader in(input);
  const auto position = in.get<uint8_t>();
  const auto skipped = in.get<uint8_t>();
  const std::vector<JoinRecord> log = JoinRecord::read_log(sign_again(in.rest(), skipped), kKey);
  const JoinRecord own = position < log.size() ? log[position] : JoinRecord{};
  const Group group = Group::around(log, own);

  if (own.world_size) {
    if (group.size_conflict() || group.gave_up || group.duplicate()) return;
    if (!group.complete()) return touch(group.missing_ranks());
  }
  const std::vector<Member> members = group.members();
  bool found = false;
  for (size_t id = 0; id < members.size(); ++id) {
    require(members[id].id == id, "members are indexed by id");
    found = found || members[id].address == own.member.address;
    Writer out;
    members[id].write(out);
    Reader written(out.view());
    require(Member::read(written).name == members[id].name, "a member can greet its peers");
  }
  require(found, "a worker is a member of its group");
}

std::vector<std::string> seeds() {
  const auto record = [](int rank, std::optional<int> world_size,
                         std::optional<std::string> gave_up = std::nullopt, const Key& key = kKey) {
    const std::string name = "worker" + std::to_string(rank);
    const Member member{.rank = rank, .name = name, .address = name + "'s address"};
    return JoinRecord{member, world_size, std::move(gave_up)}.sign(key);
  };
  const auto seen_by = [](uint8_t position, uint8_t strangers = 0) {
    return Writer().put(position).put(strangers).take();
  };
  const Key other("another key", "the fuzzer");
  return {
      seen_by(0) + record(0, 1),
      seen_by(1) + record(1, 3) + record(0, 3),
      seen_by(2) + record(0, 2) + record(1, 2) + record(2, 3) + record(0, 3) + record(1, 3),
      seen_by(0) + record(0, 2) + record(0, 2, "it was interrupted"),
      seen_by(1) + record(0, {}) + record(5, {}) + record(5, {}, "late") + record(5, {}),
      seen_by(1, 0b10) + record(0, {}) + record(1, {}, {}, other) + record(2, {}),
  };
}

const Target kJoining("joining", run, seeds);

}  // namespace
}  // namespace gradwire::fuzz
