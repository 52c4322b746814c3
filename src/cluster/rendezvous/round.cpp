#include "cluster/rendezvous/round.h"

#include <algorithm>
#include <charconv>

namespace gradwire {
namespace {

/// The round's number, above a count of rank 0's signs of life.
const char* const kHeartbeat = "pulse";
constexpr int64_t kOneRound = int64_t{1} << 36;

}  // namespace

int64_t read_counter(Store& store, const std::string& key) {
  const std::string text = store.get(key);
  int64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  // Anyone can write it, and callers compute with it.
  return std::clamp(value, int64_t{0}, INT64_MAX / 2);
}

RendezvousRound RendezvousRound::open(Store& store) {
  return {store.add(kHeartbeat, kOneRound) / kOneRound};
}

void RendezvousRound::send_heartbeat(Store& store) {
  store.add(kHeartbeat, 1);
}

RendezvousRound RendezvousRound::await_live(Store& store, const std::function<void()>& pause) {
  const int64_t first = store.add(kHeartbeat, 0);
  for (;;) {
    pause();
    if (const int64_t heartbeat = read_counter(store, kHeartbeat); heartbeat != first) {
      return {heartbeat / kOneRound};
    }
  }
}

bool RendezvousRound::is_latest(Store& store) const {
  return read_counter(store, kHeartbeat) / kOneRound == number;
}

}  // namespace gradwire
