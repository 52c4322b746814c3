#include "cluster/rendezvous/round.h"

#include <algorithm>
#include <charconv>

namespace gradwire {
namespace {

/// The attempt's number, above a count of rank 0's signs of life.
const char* const kPulse = "pulse";
constexpr int64_t kOneAttempt = int64_t{1} << 36;

}  // namespace

int64_t read_counter(Store& store, const std::string& key) {
  const std::string text = store.get(key);
  int64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  // Anyone can write it, and callers compute with it.
  return std::clamp(value, int64_t{0}, INT64_MAX / 2);
}

Attempt Attempt::open(Store& store) {
  return {store.add(kPulse, kOneAttempt) / kOneAttempt};
}

void Attempt::show_life(Store& store) {
  store.add(kPulse, 1);
}

Attempt Attempt::await_live(Store& store, const std::function<void()>& pause) {
  const int64_t first = store.add(kPulse, 0);
  for (;;) {
    pause();
    if (const int64_t pulse = read_counter(store, kPulse); pulse != first) {
      return {pulse / kOneAttempt};
    }
  }
}

bool Attempt::is_latest(Store& store) const {
  return read_counter(store, kPulse) / kOneAttempt == number;
}

}  // namespace gradwire
