#pragma once

#include <string_view>
#include <vector>

#include "rpc/call_scope.h"
#include "transport/link.h"
#include "wire/payload.h"
#include "wire/tensors.h"

namespace gradwire {

/// The interface by which a higher layer adds a section of its own to every message that has a
/// payload. This is all that calls know of references and gradients.
class MessageExtension {
 public:
  virtual ~MessageExtension() = default;

  /// On the sender's thread.
  virtual void attach(PeerId to, CallScope scope, const Payload& payload, Writer& section) = 0;

  /// The message will never leave.
  virtual void withdraw(PeerId /*to*/, Reader /*section*/) {}

  /// As soon as the message is in, under the rules of Network::Listener. `payload` has no bytes or
  /// tensors yet.
  virtual void arrive(PeerId from, CallScope scope, Reader section, Payload& payload) = 0;

  /// On the thread that uses the payload. A message that nobody wants is never opened.
  virtual void open(CallScope /*scope*/, Reader /*section*/, Payload& /*payload*/) {}
};

/// A message ready to go. It borrows the memory of the payload that it was packed from.
struct OutgoingMessage {
  std::string head;
  OutgoingBlobs blobs;
  size_t payload_offset = 0;

  FrameView view() const { return {head, blobs.views, blobs.sources}; }
  /// Then it must leave by way of the DeviceSendQueue.
  bool is_on_device() const { return !blobs.sources.empty(); }
};

/// A message that has arrived. It holds nothing of the user's, so any thread may drop it.
struct IncomingMessage {
  CallScope scope;
  Frame frame;
  size_t payload_offset = 0;
  Payload payload;
};

/// The encoder and decoder between payloads and frames, with the extensions' sections. Thread-safe.
class MessageCodec {
 public:
  /// For the time before the worker starts.
  void add(MessageExtension& extension) { extensions_.push_back(&extension); }

  /// Appends `payload` to `head`. The result must be sent or withdrawn.
  /// Throws Error, with nothing attached, for what cannot be sent.
  OutgoingMessage pack(Writer head, PeerId to, CallScope scope, const Payload& payload,
                       const DeviceMap& devices = {}) const;
  void withdraw(PeerId to, std::string_view head, size_t payload_offset) const;
  /// CallScope::depth as the receiver will read it.
  static uint32_t depth_of(const OutgoingMessage& outgoing);

  /// `in` points into `frame`, at what `pack` appended.
  IncomingMessage receive(PeerId from, const Reader& in, Frame& frame) const;
  Payload open(IncomingMessage incoming) const;

 private:
  std::vector<MessageExtension*> extensions_;
};

}  // namespace gradwire
