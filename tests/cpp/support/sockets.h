#pragma once

#include <sys/socket.h>

#include <vector>

#include "os/descriptor.h"

namespace gradwire::test {

/// Two connected Unix sockets that do not block.
inline std::vector<Descriptor> socket_pair() {
  return Descriptor::open_many([] {
    std::vector<int> ends(2);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw_errno("cannot open a pair of sockets");
    }
    return ends;
  });
}

}  // namespace gradwire::test
