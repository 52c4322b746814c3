#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/clock.h"
#include "cluster/rendezvous/config.h"
#include "gradwire/error.h"

namespace gradwire {

/// The error of an operation on a store that has closed or does not answer.
class StoreGone : public Error {
 public:
  using Error::Error;
};

/// The key-value store of a rendezvous: the subset of a c10d Store that joining needs. Anyone who
/// can reach it can read and write it.
class Store {
 public:
  virtual ~Store() = default;

  /// These three are atomic, and throw StoreGone.
  virtual void append(const std::string& key, const std::string& bytes) = 0;
  /// The key must exist.
  virtual std::string get(const std::string& key) = 0;
  virtual int64_t add(const std::string& key, int64_t amount) = 0;

  /// Whether the store ends with this object.
  virtual bool is_server() const = 0;
  /// If so, it takes no more connections from other hosts.
  virtual void keep_to_loopback() {}

  /// Starts the store or connects to it. Calls `pause` between attempts, until `deadline`.
  static std::shared_ptr<Store> open(const RendezvousConfig& config, TimePoint deadline,
                                     const std::function<void()>& pause);
};

}  // namespace gradwire
