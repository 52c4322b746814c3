#pragma once

#include <vector>

#include "cluster/member.h"

namespace gradwire::simulation {

/// Counters of one worker's requests to the store.
struct StoreTraffic {
  size_t requests = 0;
  size_t bytes_read = 0;
};

struct Joined {
  MemberList member_list;
  StoreTraffic traffic;
};

/// Takes "w0", "w1"... through the real Rendezvous, a thread each and in real time, with a store in
/// memory. A worker's address is its rank, as that of a Node is.
std::vector<Joined> join_in_memory(int size);

}  // namespace gradwire::simulation
