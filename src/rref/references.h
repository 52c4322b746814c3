#pragma once

#include <atomic>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "rpc/client.h"
#include "rpc/server.h"
#include "rref/ref_count_batcher.h"

namespace gradwire {

class References;

/// One worker's counted reference to a value, also called its handle. There is one per worker and
/// value, and any thread may drop it.
class Reference {
 public:
  Reference(std::shared_ptr<References> table, GlobalId id, PeerId owner)
      : table_(std::move(table)), id_(id), owner_(owner) {}
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;
  ~Reference();

  References& table() const { return *table_; }
  GlobalId id() const { return id_; }
  PeerId owner() const { return owner_; }
  bool is_owner() const;

  /// The call that makes the value, on the worker that started it; else null.
  const std::shared_ptr<Call>& creation() const { return creation_; }

 private:
  friend class References;

  const std::shared_ptr<References> table_;
  const GlobalId id_;
  const PeerId owner_;
  // Set before anyone else sees the handle.
  uint64_t batch_ = 0;  // that told the owner of this reference; 0 if none had to
  std::shared_ptr<Call> creation_;
  bool has_creators_ref_ = false;  // guarded by the table's mutex
};

/// A worker's table of references, which also carries them in messages. Thread-safe.
///
/// A receiver registers its reference over its own link to the owner, and the sender keeps its
/// handle until the receiver says that the owner has confirmed that. So a value lives while any
/// live worker holds it.
class References final : private MessageExtension {
 public:
  References(const Environment& env, Peers& peers, MessageCodec& codec, RpcClient& client,
             RpcServer& server, WorkTracker& work_tracker);

  std::shared_ptr<Reference> make(std::shared_ptr<OwnedObject> value);

  /// Starts a function on `owner` and returns at once. Throws as RpcClient::start does.
  /// If the function `needs` the value of another reference, it fails with that one's creation.
  std::shared_ptr<Reference> create(PeerId owner, Request request, const Payload& arguments,
                                    std::optional<Duration> timeout,
                                    const Reference* needs = nullptr);

  /// A call to the owner that needs the value, and so fails if its creation fails or times out.
  std::shared_ptr<Call> use(const std::shared_ptr<Reference>& reference, Request request,
                            const Payload& arguments, std::optional<Duration> timeout);

  /// A `use` that asks for a copy of the value.
  std::shared_ptr<Call> fetch(const std::shared_ptr<Reference>& reference,
                              std::optional<Duration> timeout);

  /// On the owner: where the value is or will be.
  std::shared_ptr<Slot> slot(const Reference& reference);
  /// On the owner: waits for the value. Raises through the Embedder if there is none in time.
  std::shared_ptr<OwnedObject> await_value(const Reference& reference, Duration timeout);

  /// Whether the owner has counted this worker's reference. Waits if it has just been told.
  bool await_confirmation(const Reference& reference);

  const Environment& env() const { return env_; }
  Peers& peers() const { return peers_; }

  struct Counts {
    size_t values;
    size_t handles;
    size_t transfers;
  };
  Counts counts();

 private:
  friend class Reference;
  /// The handles in a message that its receiver has not taken over yet. It counts as work, since a
  /// worker that left now could take a value's last reference with it.
  struct Transfer {
    std::vector<std::shared_ptr<Reference>> handles;
    WorkTracker::Token token;
  };
  struct Creation {
    std::shared_ptr<Reference> handle;
    /// The owner has counted a reference, and so must be told if the request is never sent.
    bool awaited;
  };

  void attach(PeerId to, CallScope scope, const Payload& payload, Writer& section) override;
  void withdraw(PeerId to, Reader section) override;
  void arrive(PeerId from, CallScope scope, Reader section, Payload& payload) override;

  std::shared_ptr<Reference> new_handle(PeerId owner);
  std::shared_ptr<Reference> adopt(GlobalId id, PeerId owner);
  void release(const Reference& reference);
  void end_transfer(PeerId to, uint64_t transfer);
  void end_creation(GlobalId id);
  void fail_with_creation(const Reference& needed, const std::shared_ptr<Call>& call);
  void serve_fetch(const std::shared_ptr<Invocation>& invocation);
  void on_query_creator(PeerId owner, GlobalId id);

  const Environment& env_;
  Peers& peers_;
  RpcClient& client_;
  RpcServer& server_;
  WorkTracker& work_tracker_;
  OwnedValues values_;
  RefCountBatcher batcher_;
  std::atomic<uint64_t> next_number_ = 1;

  /// Dropping a handle takes this.
  Mutex mutex_;
  std::unordered_map<GlobalId, std::weak_ptr<Reference>> handles_ GUARDED_BY(mutex_);
  std::unordered_map<PeerId, std::unordered_map<uint64_t, Transfer>> transfers_ GUARDED_BY(mutex_);
  /// Held until the owner answers, so that a release never overtakes the creation.
  std::unordered_map<GlobalId, Creation> creating_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
