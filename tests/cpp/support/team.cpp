#include "support/team.h"

#include <thread>

#include "runtime/runtime.h"

namespace gradwire::test {

Team::Team(const std::vector<std::string>& names, Options options) {
  options.init_method = "file://" + folder_.file("store");
  options.world_size = static_cast<int>(names.size());
  for (const std::string& name : names) {
    options.rank = static_cast<int>(workers_.size());
    workers_.push_back(std::make_unique<Worker>(name, options));
  }
  on_all_at_once([](Worker& worker) { worker.join(); });
}

Team::~Team() {
  if (shut_down_ || testing::Test::HasFailure()) return;
  on_all_at_once([](Worker& worker) {
    std::string left;
    const bool clean = eventually([&] {
      left.clear();
      for (const auto& [what, count] : runtime_of(worker).counts()) {
        if (count > 0) left += " " + what;
      }
      return left.empty();
    });
    EXPECT_TRUE(clean) << "worker " << worker.name() << " still holds" << left;
  });
  shutdown();
}

void Team::shutdown() {
  shut_down_ = true;
  on_all_at_once([](Worker& worker) { worker.shutdown(kWaitLimit); });
}

size_t Team::count(size_t rank, const std::string& what) {
  return runtime_of((*this)[rank]).counts().at(what);
}

std::string Team::link_kind(size_t from, size_t to) {
  return runtime_of((*this)[from]).peers.link_kind(to);
}

void Team::on_all_at_once(const std::function<void(Worker&)>& action) {
  std::vector<std::jthread> threads;
  for (const auto& worker : workers_) {
    if (!worker) continue;
    threads.emplace_back([&] {
      try {
        action(*worker);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "worker " << worker->name() << ": " << error.what();
      }
    });
  }
}

}  // namespace gradwire::test
