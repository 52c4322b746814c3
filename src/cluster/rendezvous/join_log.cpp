#include "cluster/rendezvous/join_log.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "transport/link.h"

namespace gradwire {
namespace {

constexpr std::string_view kPurpose = "join";

bool same_worker(const JoinRecord& a, const JoinRecord& b) {
  return a.member.address == b.member.address;
}

}  // namespace

std::string JoinRecord::sign(const Key& key) const {
  Writer body;
  member.write(body);
  body.put(world_size.value_or(0)).put(gave_up.has_value()).put(gave_up.value_or(""));
  return Writer()
      .put(kProtocolVersion)
      .put(body.view())
      .put(key.sign(kPurpose, body.view()))
      .take();
}

std::vector<JoinRecord> JoinRecord::read_log(std::string_view log, const Key& key) {
  std::vector<JoinRecord> records;
  for (Reader in(log); !in.at_end();) {
    // A dynamic group is running already, and one that may not join must not close it to others.
    const bool skip_foreign = !records.empty() && !records.front().world_size;
    const auto version = in.get<uint32_t>();
    if (version != kProtocolVersion && !skip_foreign) {
      throw Error(concat("another worker speaks protocol version ", version, " and this one ",
                         kProtocolVersion, ". Install the same gradwire everywhere."));
    }
    const std::string_view body = in.get_text();
    if (!key.verify(kPurpose, body, in.get_text()) || version != kProtocolVersion) {
      if (skip_foreign) continue;
      throw Error("another worker has a different key. " + key.how_to_share());
    }
    Reader fields(body);
    JoinRecord& record = records.emplace_back();
    record.member = Member::read(fields);
    if (const int size = fields.get<int>(); size > 0) record.world_size = size;
    if (record.world_size > static_cast<int>(kMaxPeers)) throw ProtocolError("a world too large");
    if (record.member.rank >= record.world_size.value_or(kMaxPeers)) {
      throw ProtocolError("a rank beyond the world size");
    }
    if (fields.get<bool>()) record.gave_up = fields.get_text();
  }
  return records;
}

Group Group::around(const std::vector<JoinRecord>& log, const JoinRecord& own) {
  const bool fixed = own.world_size.has_value();
  if (!log.empty() && log.front().world_size.has_value() != fixed) {
    throw Error(
        "RPC group mixes statically and dynamically initialized members which is not supported. "
        "Give a world size to every worker or to none.");
  }
  Group group;
  bool found = false;
  for (size_t position = 0; position < log.size(); ++position) {
    const JoinRecord& record = log[position];
    if (record.world_size.has_value() != fixed) continue;
    if (!record.gave_up) {
      group.records.push_back(record);
      found = found || same_worker(record, own);
    } else if (fixed && std::ranges::any_of(group.records, [&](const JoinRecord& earlier) {
                 return same_worker(earlier, record);
               })) {
      group.gave_up = concat("worker '", record.member.name, "' gave up: ", *record.gave_up);
    }
    if (!group.gave_up && !group.complete()) continue;
    if (found) break;
    group = {.records = {}, .start = position + 1};
  }
  if (!found) throw Error("this worker's record vanished from the store");
  return group;
}

bool Group::complete() const {
  return !records.empty() && records.front().world_size == static_cast<int>(records.size());
}

std::optional<std::string> Group::size_conflict() const {
  const JoinRecord& first = records.front();
  for (const JoinRecord& other : records) {
    if (other.world_size == first.world_size) continue;
    return concat("worker '", first.member.name, "' has world size ", first.world_size.value_or(0),
                  ", but worker '", other.member.name, "' has ", other.world_size.value_or(0));
  }
  return std::nullopt;
}

std::optional<std::string> Group::duplicate() const {
  std::map<std::string_view, int> ranks;
  std::map<int, std::string_view> names;
  for (const JoinRecord& record : records) {
    const Member& member = record.member;
    if (const auto [first, added] = names.emplace(member.rank, member.name); !added) {
      return concat("the rank ", member.rank, " is not unique: workers '", first->second, "' and '",
                    member.name, "' have it");
    }
    if (const auto [first, added] = ranks.emplace(member.name, member.rank); !added) {
      return concat("the name '", member.name, "' is not unique: ranks ", first->second, " and ",
                    member.rank, " have it");
    }
  }
  return std::nullopt;
}

std::string Group::missing_ranks() const {
  constexpr int kMostListed = 32;
  std::vector<bool> came(records.front().world_size.value_or(0));
  for (const JoinRecord& record : records) {
    if (static_cast<size_t>(record.member.rank) < came.size()) came[record.member.rank] = true;
  }
  std::string list;
  int count = 0;
  for (size_t rank = 0; rank < came.size(); ++rank) {
    if (!came[rank] && ++count <= kMostListed) list += concat(count > 1 ? ", " : "", rank);
  }
  if (count > kMostListed) list += concat(" and ", count - kMostListed, " more");
  return (count == 1 ? "rank " : "ranks ") + list;
}

std::vector<Member> Group::members() const {
  std::vector<Member> members;
  for (const JoinRecord& record : records) {
    members.push_back(record.member);
    members.back().id = record.world_size ? record.member.rank : members.size() - 1;
  }
  std::ranges::sort(members, {}, &Member::id);
  return members;
}

}  // namespace gradwire
