#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "base/embedder.h"
#include "cluster/rendezvous/join_log.h"
#include "cluster/rendezvous/round.h"
#include "cluster/rendezvous/store.h"

namespace gradwire {

/// The start-up protocol by which workers find each other through the store. It keeps the store
/// open while it lives, so that init_process_group can use it too, but a fixed group has no more
/// use for it.
class Rendezvous {
 public:
  using OpenStore = std::function<decltype(Store::open)>;

  /// Opens the store. `timeout` covers that and `join`.
  Rendezvous(RendezvousConfig config, Key key, Duration timeout, Embedder& embedder,
             OpenStore open_store = Store::open);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  ~Rendezvous();

  /// In a fixed group, waits for every rank. "{rank}" in the name stands for the rank.
  /// Throws an Error that says what is wrong.
  MemberList join(const std::string& name, const std::string& address, std::string program = {});

  /// Closes the store to other hosts, if it is this worker's.
  void keep_to_loopback() { store_->keep_to_loopback(); }

 private:
  /// The counter, under `key`, of the workers that know their group.
  struct Readers {
    std::string key;
    int64_t count = 0;
    TimePoint deadline;
  };

  Group enter(JoinRecord& own, const std::string& name);
  int take_rank();
  std::string loopback_advice() const;
  void choose_round();
  void append(const JoinRecord& record);
  std::optional<Group> await_group(const JoinRecord& own);
  void await_record_count(int64_t wanted);
  bool is_superseded();
  std::string key_of(std::string_view name) const;
  std::string explain_timeout(const Group& group) const;
  void note_read(const Group& group);
  bool await(const Readers& readers, TimePoint deadline) const;
  void pause() const;

  const RendezvousConfig config_;
  const Key key_;
  const Duration timeout_;
  const TimePoint deadline_;
  Embedder& embedder_;
  const OpenStore open_store_;
  std::shared_ptr<Store> store_;
  /// Only for a fixed group under torchrun.
  std::optional<RendezvousRound> round_;
  bool in_log_ = false;
  bool has_advised_ = false;
  bool saw_rank_zero_ = false;
  std::optional<Readers> late_;
};

}  // namespace gradwire
