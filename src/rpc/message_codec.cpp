#include "rpc/message_codec.h"

#include <c10/core/InferenceMode.h>

#include <optional>

#include "base/limits.h"
#include "base/text.h"
#include "device/streams.h"

namespace gradwire {
namespace {

/// Longer opaque bytes travel as a blob, which a link may set aside for smaller messages.
constexpr size_t kMostBytesInHead = 16 * limits::kKiB;

void write_contents(const Payload& payload, const DeviceMap& devices, Writer& out,
                    OutgoingBlobs& blobs) {
  if (payload.tensors.size() > limits::kTensors) {
    throw Error(concat("cannot send ", payload.tensors.size(),
                       " tensors in one message; the limit is ", limits::kTensors));
  }
  wait_for_pinned(payload.tensors);
  const bool in_head = payload.bytes.size() <= kMostBytesInHead;
  out.put(payload.format).put(in_head);
  if (in_head) {
    out.put(payload.bytes);
  } else {
    blobs.views.emplace_back(payload.bytes);
  }
  out.put_count(payload.tensors.size());
  blobs.views.reserve(blobs.views.size() + payload.tensors.size());
  for (const at::Tensor& tensor : payload.tensors) write_tensor(tensor, out, blobs, devices);
}

void read_contents(Reader in, IncomingBlobs blobs, Payload& payload) {
  payload.format = in.get_enum(Payload::Format::kPickle);
  if (in.get<bool>()) {
    payload.bytes = in.get_text();
  } else {
    payload.bytes = blobs.take().view();
  }
  const size_t count = in.get_count(1);
  if (count > limits::kTensors) throw ProtocolError("too many tensors");
  payload.tensors.reserve(count);
  for (size_t i = 0; i < count; ++i) payload.tensors.push_back(read_tensor(in, blobs));
}

void check_size(FrameView frame) {
  if (size_of(frame) > limits::kMessageBytes) {
    throw Error(concat("cannot send ", size_of(frame), " bytes in one message; the limit is ",
                       limits::kMessageBytes / limits::kGiB, " GiB"));
  }
  if (frame.head.size() > limits::kHeadBytes) {
    throw Error(concat("cannot send a message whose description takes ", frame.head.size(),
                       " bytes; the limit is ", limits::kHeadBytes / limits::kMiB, " MiB"));
  }
  if (frame.blobs.size() > limits::kBlobs) {
    throw Error(concat("cannot send tensors of ", frame.blobs.size(),
                       " parts in one message; the limit is ", limits::kBlobs));
  }
}

/// A parser of what `pack` appended to a head.
struct Layout {
  Layout(std::string_view head, size_t payload_offset)
      : sections(head.substr(payload_offset)),
        scope{sections.get<GlobalId>(), sections.get<bool>(), sections.get<uint32_t>()},
        contents(sections.get_text()) {}

  Reader sections;  // one string for each extension, once the others have been read
  CallScope scope;
  Reader contents;
};

}  // namespace

OutgoingMessage MessageCodec::pack(Writer head, PeerId to, CallScope scope, const Payload& payload,
                                   const DeviceMap& devices) const {
  OutgoingMessage outgoing;
  outgoing.payload_offset = head.view().size();
  head.put(scope.context).put(scope.grad_enabled).put(scope.depth + 1);
  head.put_section([&] { write_contents(payload, devices, head, outgoing.blobs); });
  size_t attached = head.view().size();
  try {
    for (MessageExtension* extension : extensions_) {
      head.put_section([&] { extension->attach(to, scope, payload, head); });
      attached = head.view().size();
    }
    check_size({head.view(), outgoing.blobs.views});
  } catch (...) {
    withdraw(to, head.view().substr(0, attached), outgoing.payload_offset);
    throw;
  }
  outgoing.head = head.take();
  return outgoing;
}

void MessageCodec::withdraw(PeerId to, std::string_view head, size_t payload_offset) const {
  Reader sections = Layout(head, payload_offset).sections;
  for (MessageExtension* extension : extensions_) {
    if (!sections.at_end()) extension->withdraw(to, Reader(sections.get_text()));
  }
}

uint32_t MessageCodec::depth_of(const OutgoingMessage& outgoing) {
  return Layout(outgoing.head, outgoing.payload_offset).scope.depth;
}

IncomingMessage MessageCodec::receive(PeerId from, const Reader& in, Frame& frame) const {
  IncomingMessage incoming;
  incoming.payload_offset = frame.head.size() - in.rest().size();
  Layout layout(frame.head, incoming.payload_offset);
  for (MessageExtension* extension : extensions_) {
    extension->arrive(from, layout.scope, Reader(layout.sections.get_text()), incoming.payload);
  }
  incoming.scope = layout.scope;
  incoming.frame = std::move(frame);
  return incoming;
}

Payload MessageCodec::open(IncomingMessage incoming) const {
  // What arrives must not depend on the mode of the thread that happens to open it.
  std::optional<c10::InferenceMode> ordinary_tensors;
  if (c10::InferenceMode::is_enabled()) ordinary_tensors.emplace(false);

  Layout layout(incoming.frame.head, incoming.payload_offset);
  read_contents(layout.contents, IncomingBlobs(std::move(incoming.frame.blobs)), incoming.payload);
  for (MessageExtension* extension : extensions_) {
    extension->open(incoming.scope, Reader(layout.sections.get_text()), incoming.payload);
  }
  return std::move(incoming.payload);
}

}  // namespace gradwire
