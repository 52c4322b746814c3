#include "simulation/joining.h"

#include <future>
#include <map>

#include "base/mutex.h"
#include "cluster/rendezvous/rendezvous.h"

namespace gradwire::simulation {
namespace {

struct Server {
  Mutex mutex;
  std::map<std::string, std::string> values GUARDED_BY(mutex);
};

class Client final : public Store {
 public:
  Client(Server& server, StoreTraffic& traffic) : server_(server), traffic_(traffic) {}

  void append(const std::string& key, const std::string& bytes) override {
    const MutexLock lock(server_.mutex);
    ++traffic_.requests;
    server_.values[key] += bytes;
  }
  std::string get(const std::string& key) override {
    const MutexLock lock(server_.mutex);
    ++traffic_.requests;
    traffic_.bytes_read += server_.values.at(key).size();
    return server_.values.at(key);
  }
  int64_t add(const std::string& key, int64_t amount) override {
    const MutexLock lock(server_.mutex);
    ++traffic_.requests;
    std::string& text = server_.values.try_emplace(key, "0").first->second;
    text = std::to_string(std::stoll(text) + amount);
    return std::stoll(text);
  }
  bool is_server() const override { return false; }

 private:
  Server& server_;
  StoreTraffic& traffic_;
};

Joined join(Server& server, int rank, int size) {
  Joined joined;
  Embedder embedder;
  Rendezvous rendezvous(
      {.host = "memory", .rank = rank, .world_size = size},
      Key("a key for the simulation", "the simulation"), std::chrono::minutes(5), embedder,
      [&](const auto&... /*place*/) { return std::make_shared<Client>(server, joined.traffic); });
  joined.member_list = rendezvous.join(concat("w", rank), std::to_string(rank));
  return joined;
}

}  // namespace

std::vector<Joined> join_in_memory(int size) {
  Server server;
  std::vector<std::future<Joined>> joining;
  joining.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    joining.push_back(std::async(std::launch::async, join, std::ref(server), rank, size));
  }
  std::vector<Joined> joined;
  joined.reserve(size);
  for (std::future<Joined>& each : joining) joined.push_back(each.get());
  return joined;
}

}  // namespace gradwire::simulation
