#include "cluster/member_directory.h"

#include <algorithm>

#include "base/text.h"

namespace gradwire {

void MemberDirectory::publish(const Member& member) {
  for (const Member** entry : {&by_name_[member.name], &by_rank_[member.rank]}) {
    if (*entry == nullptr || (*entry)->id < member.id) *entry = &member;
  }
}

const Member& MemberDirectory::find(std::string_view name) const {
  if (const auto found = by_name_.find(name); found != by_name_.end()) return *found->second;
  constexpr size_t kMostListed = 8;
  std::string known;
  size_t count = 0;
  for (const auto& [other, member] : by_name_) {
    if (++count <= kMostListed) known += concat(count > 1 ? ", " : "", other);
  }
  throw Error(concat("Unknown destination worker '", name, "'; the job has ", known,
                     count > kMostListed ? " and more" : ""));
}

const Member& MemberDirectory::find(int rank) const {
  if (const auto found = by_rank_.find(rank); found != by_rank_.end()) return *found->second;
  throw Error(concat("Unknown destination worker: nobody has rank ", rank));
}

std::vector<const Member*> MemberDirectory::published() const {
  std::vector<const Member*> members;
  members.reserve(by_name_.size());
  for (const auto& [name, member] : by_name_) members.push_back(member);
  std::ranges::sort(members, {}, &Member::id);
  return members;
}

}  // namespace gradwire
