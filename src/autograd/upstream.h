#pragma once

#include <atomic>
#include <map>
#include <unordered_map>
#include <vector>

#include "autograd/nodes.h"

namespace gradwire {

/// More Sends, edges or parts than this are worth computing once for all tensors of a message.
inline constexpr size_t kWide = 32;

/// The other workers' part of the frontier of some tensor on this worker, and the depth behind it.
struct Upstream {
  Frontier send_ids;
  SendGroups groups;
  uint64_t depth = 0;
};

/// The merger of frontiers for the tensors of one outgoing message. For one thread.
///
/// With `groups_wide` it turns a wide result into SendGroups, so that merging that again is cheap.
/// Without, it expands every group, which lets it drop superseded Sends one by one.
class FrontierMerger {
 public:
  /// New groups take their ids from `numbers`.
  FrontierMerger(PeerId self, std::atomic<uint64_t>& numbers, bool groups_wide)
      : self_(self), numbers_(numbers), groups_wide_(groups_wide) {}

  /// For a tensor whose nearest Recvs are `recvs` and those behind `merged`.
  Upstream merge(const std::vector<const Recv*>& recvs, const std::vector<const Upstream*>& merged);

 private:
  void drop_superseded(const std::vector<const Recv*>& recvs, Upstream& upstream);
  void drop_superseded(const Recv& recv, const Junction& junction, Upstream& upstream);
  void make_groups(Upstream& upstream);

  const PeerId self_;
  std::atomic<uint64_t>& numbers_;
  const bool groups_wide_;
  /// The union of the frontiers of a Junction's Sends.
  std::unordered_map<const Junction*, Upstream> behind_;
  /// Whether that contains the group with this id.
  std::map<std::pair<const Junction*, GlobalId>, bool> contains_;
};

}  // namespace gradwire
