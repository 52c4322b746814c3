#pragma once

#include <unordered_map>
#include <unordered_set>

#include "autograd/nodes.h"

namespace gradwire {

/// The encoder of one message's RemoteEdges. It writes each of their groups once, before its first
/// use.
class RemoteEdgeWriter {
 public:
  void write(const RemoteEdge& remote_edge, Writer& out);

 private:
  std::unordered_set<GlobalId> written_;
};

/// The decoder of what one RemoteEdgeWriter wrote. Throws ProtocolError.
class RemoteEdgeReader {
 public:
  RemoteEdge read(GlobalId context, Reader& in);

 private:
  void read_group(Reader& in);
  SendGroups read_references(Reader& in) const;

  std::unordered_map<GlobalId, std::shared_ptr<const SendGroup>> groups_;
};

}  // namespace gradwire
