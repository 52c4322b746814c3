#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cluster/member.h"
#include "transport/key.h"

namespace gradwire {

/// A worker's signed entry in the join log of the store. Every worker reads the same log and so
/// comes to the same view of it, however often the store has served before.
struct JoinRecord {
  /// The id is not stored; it follows from the log.
  Member member;
  /// Nothing in a dynamic group.
  std::optional<int> world_size;
  /// Repeats an earlier record, to say that its worker has stopped waiting, and why.
  std::optional<std::string> gave_up = std::nullopt;

  std::string sign(const Key& key) const;

  /// Throws, saying what to do, at a record of another protocol version or another key.
  /// Skips it instead if the log is that of a dynamic group with this key.
  static std::vector<JoinRecord> read_log(std::string_view log, const Key& key);
};

/// The run of join records that forms one worker's group.
struct Group {
  /// In order of arrival.
  std::vector<JoinRecord> records;
  /// The position in the log of its first record.
  size_t start = 0;
  std::optional<std::string> gave_up = std::nullopt;

  /// A fixed group is a run of records, as long as its first one says or until one gives up.
  /// A dynamic group is the whole log. Throws if the log mixes the two.
  static Group around(const std::vector<JoinRecord>& log, const JoinRecord& own);

  bool complete() const;
  std::optional<std::string> size_conflict() const;
  std::optional<std::string> duplicate() const;
  std::string missing_ranks() const;

  /// Indexed by id.
  std::vector<Member> members() const;
};

}  // namespace gradwire
