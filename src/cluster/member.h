#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "base/ids.h"

namespace gradwire {

/// Throws unless `name` can name a worker.
void check_worker_name(std::string_view name);

/// `name` with the rank in place of each "{rank}". Throws unless that can name a worker.
std::string name_for_rank(std::string name, int rank);

/// The identity and address of one incarnation of a worker.
struct Member {
  PeerId id = 0;
  int32_t rank = 0;
  std::string name;
  /// For Network::connect.
  std::string address;
  /// The embedder's summary of the code that this worker has. The core does not read it.
  std::string program = {};

  /// A member must fit in the greeting of a link.
  static constexpr size_t kProgramBytes = 2048;

  void write(Writer& out) const;
  static Member read(Reader& in);
};

/// The members of a job, as rendezvous gives them to a joining worker.
struct MemberList {
  PeerId self = 0;
  /// Indexed by id. In a dynamic group: everyone who ever joined, up to this worker.
  std::vector<Member> members;
  bool dynamic = false;
};

}  // namespace gradwire
