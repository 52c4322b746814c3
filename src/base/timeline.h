#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "base/ids.h"

namespace gradwire {

/// The beginning or the end of a piece of work.
struct TracePoint {
  enum class Kind : uint8_t {
    // These stay on one thread, and are recorded with a Span.
    /// A frame goes to `peer`, or is taken in from it. `text` is its head.
    kSend,
    kReceive,
    /// The handler of `peer`'s call `id` runs the function `text`.
    kRun,
    /// A thread waits for its call `id`; if that is 0, for other workers in a backward pass.
    kWait,
    kBackward,
    /// An owner runs operators for the driver `peer`, with parameters of the module `text`.
    kModule,
    kStep,

    // These may end on any thread, and `id` says which one ends.
    /// A call to `peer`. `text` is the function at its beginning, and the error at its end.
    kCall,
    kHeldBack,
    /// A backward pass that the user's own engine call leads.
    kEngineDrivenBackward,
  };

  Kind kind = Kind::kSend;
  PeerId peer = 0;
  uint64_t id = 0;
  std::string_view text = {};
  uint64_t bytes = 0;
};

/// The sink for the layers' trace points. Without a listener, each costs one branch.
/// Any thread may use it, under any lock.
class Timeline {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;

    /// False if the listener ignores the point, and so expects no end.
    virtual bool begin(const TracePoint& point) noexcept = 0;
    virtual void end(const TracePoint& point) noexcept = 0;
  };

  /// Null stops the listening. A listener must live as long as the worker all the same.
  void set_listener(Listener* listener) { listener_.store(listener, std::memory_order_release); }
  Listener* listener() const { return listener_.load(std::memory_order_acquire); }

  void begin(const TracePoint& point) const {
    if (Listener* present = listener()) present->begin(point);
  }
  void end(const TracePoint& point) const {
    if (Listener* present = listener()) present->end(point);
  }

 private:
  std::atomic<Listener*> listener_ = nullptr;
};

/// A guard that records a begin and an end trace point around its scope.
class Span {
 public:
  Span(const Timeline& timeline, const TracePoint& point)
      : listener_(timeline.listener()), kind_(point.kind) {
    if (listener_ != nullptr && !listener_->begin(point)) listener_ = nullptr;
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (listener_ != nullptr) listener_->end({kind_});
  }

 private:
  Timeline::Listener* listener_;
  const TracePoint::Kind kind_;
};

}  // namespace gradwire
