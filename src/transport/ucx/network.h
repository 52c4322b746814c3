#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "transport/link.h"
#include "transport/ucx/fabric.h"

namespace gradwire::ucx {

class Channel;
struct ChannelContext;

/// A Network that wraps another, and moves the large blobs of its frames by UCX wherever the peer
/// has that too. All else, UCX's control messages too, stays on the inner network's links. No head
/// may begin with kControlPrefix.
class UcxNetwork final : public Network, private Network::Listener {
 public:
  struct Settings {
    /// How long UCX may move nothing while there is something to move. Zero means for ever.
    Duration timeout = std::chrono::seconds(30);
    /// Must not block, and may be called on any thread.
    std::function<void(const std::string&)> warn;
    AllocateOnDevice allocate_on_device = nullptr;
    /// How long stopping waits for probes that are under way.
    Duration time_to_stop = std::chrono::seconds(1);
  };

  /// `inner` must outlive this, and is started and stopped by it.
  UcxNetwork(Network& inner, std::unique_ptr<Fabric> fabric, Settings settings);
  ~UcxNetwork() override;

  std::string address() const override;
  void start(PeerId self, std::string greeting, Network::Listener& listener) override;
  std::shared_ptr<Link> connect(PeerId peer, const std::string& address) override;
  Blob allocate(size_t size) override { return inner_.allocate(size); }
  void prepare_to_stop() override;
  void stop() override;

 private:
  class UcxLink;

  bool on_accept(PeerId peer, std::string_view greeting, std::shared_ptr<Link> link) override;
  std::string why_refused(PeerId peer) override;
  void on_frame(PeerId peer, Frame frame) override;
  void on_closed(PeerId peer, const Link& link, const std::string& reason) override;

  std::shared_ptr<UcxLink> wrap(PeerId peer, const std::shared_ptr<Link>& link) REQUIRES(mutex_);
  std::shared_ptr<UcxLink> forget(PeerId peer, const Link& link);
  std::vector<std::shared_ptr<Channel>> channels();
  void note_fallback(const std::string& cause, const std::string& message);
  void tick();

  Network& inner_;
  const Settings settings_;
  const std::unique_ptr<Fabric> fabric_;
  const std::unique_ptr<ChannelContext> context_;

  Mutex mutex_;
  std::unordered_map<PeerId, std::shared_ptr<Channel>> channels_ GUARDED_BY(mutex_);
  std::unordered_map<const Link*, std::shared_ptr<UcxLink>> links_
      GUARDED_BY(mutex_);  // by the inner link
  std::set<std::string> reported_causes_ GUARDED_BY(mutex_);
};

}  // namespace gradwire::ucx
