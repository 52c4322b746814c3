#pragma once

#include <sys/epoll.h>

#include <cstdint>

#include "os/descriptor.h"

namespace gradwire {

inline Descriptor create_epoll() {
  Descriptor epoll = Descriptor::open([] { return epoll_create1(EPOLL_CLOEXEC); });
  if (!epoll) throw_errno("cannot create an epoll instance");
  return epoll;
}

/// Whether `epoll_ctl` succeeded. The descriptor's events carry its number.
inline bool control_epoll(const Descriptor& epoll, int operation, int descriptor, uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = descriptor}};
  return epoll_ctl(epoll.get(), operation, descriptor, &event) == 0;
}

}  // namespace gradwire
