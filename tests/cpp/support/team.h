#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "gradwire/gradwire.h"
#include "support/checks.h"
#include "support/folder.h"

namespace gradwire::test {

/// The workers of one job, in this process and over real links. Unless the test has shut them down,
/// its end checks that they hold nothing, and shuts them down.
class Team {
 public:
  /// They have joined when this returns.
  explicit Team(const std::vector<std::string>& names = {"a", "b"}, Options options = {});
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  Worker& operator[](size_t rank) { return *workers_.at(rank); }

  /// Destroys a worker without a shutdown.
  void destroy(size_t rank) { workers_.at(rank).reset(); }
  void shutdown();

  /// One of Runtime::counts.
  size_t count(size_t rank, const std::string& what);
  std::string link_kind(size_t from, size_t to);

 private:
  void on_all_at_once(const std::function<void(Worker&)>& action);

  const Folder folder_;
  std::vector<std::unique_ptr<Worker>> workers_;
  bool shut_down_ = false;
};

}  // namespace gradwire::test
