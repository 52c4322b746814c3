#pragma once

#include <algorithm>
#include <vector>

#include "cluster/peers.h"

namespace gradwire {

/// The members of the job by rank, with this worker even while it is leaving.
inline std::vector<const Member*> members_by_rank(Peers& peers) {
  std::vector<const Member*> members = peers.members();
  std::erase_if(members, [&](const Member* member) { return member->id == peers.self().id; });
  members.push_back(&peers.self());
  std::ranges::stable_sort(members, {}, &Member::rank);
  return members;
}

}  // namespace gradwire
