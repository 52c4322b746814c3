#pragma once

#include <deque>
#include <map>
#include <string_view>
#include <vector>

#include "cluster/member.h"

namespace gradwire {

/// The record of every member that a worker has heard of, with look-up by name and by rank.
/// Not thread-safe, but a record never moves or changes.
class MemberDirectory {
 public:
  /// Keeps the record of a new id. It cannot be found until it is published.
  const Member& add(Member member) { return records_.emplace_back(std::move(member)); }

  /// Lets `find` return the member, unless a newer incarnation has its name or its rank.
  void publish(const Member& member);

  /// These two throw if there never was such a member.
  const Member& find(std::string_view name) const;
  const Member& find(int rank) const;

  /// Those that can be found by name, by id.
  std::vector<const Member*> published() const;

  /// In the order of `add`.
  const std::deque<Member>& records() const { return records_; }

 private:
  std::deque<Member> records_;
  std::map<std::string_view, const Member*> by_name_;
  std::map<int, const Member*> by_rank_;
};

}  // namespace gradwire
