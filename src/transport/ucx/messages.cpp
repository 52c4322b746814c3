#include "transport/ucx/messages.h"

#include "base/bytes.h"

namespace gradwire::ucx {
namespace {

/// In the order of Message's alternatives.
enum class Kind : uint8_t { kHello, kOffer, kReady, kDecline, kAnnounce, kRemainder, kSent };

void write(Writer& out, const Hello& hello) {
  out.put(hello.machine);
}

void write(Writer& out, const Offer& offer) {
  out.put(offer.address);
}

void write(Writer& /*out*/, const Ready& /*ready*/) {}

void write(Writer& out, const Decline& decline) {
  out.put(decline.reason);
}

void write(Writer& out, const Announce& announce) {
  out.put(announce.transfer).put_count(announce.parts.size());
  for (const Part& part : announce.parts) out.put(part.index).put(part.size).put(part.destination);
}

void write(Writer& out, const FrameRemainder& remainder) {
  out.put(remainder.transfer);
}

void write(Writer& out, const Sent& sent) {
  out.put(sent.transfer);
}

Offer read_offer(Reader& in) {
  Offer offer{std::string(in.get_text())};
  if (offer.address.empty()) throw ProtocolError("an offer of UCX with no address");
  return offer;
}

Announce read_announce(Reader& in) {
  Announce announce{in.get<uint64_t>(), {}};
  const size_t count = in.get_count(sizeof(Part::index) + sizeof(Part::size) + sizeof(DeviceId));
  if (count == 0 || count > limits::kBlobs) throw ProtocolError("an impossible number of parts");
  uint64_t room = limits::kMessageBytes;
  for (size_t i = 0; i < count; ++i) {
    const Part part{in.get<uint32_t>(), in.get<uint64_t>(), in.get<DeviceId>()};
    if (part.size == 0) throw ProtocolError("an empty part");
    if (part.size > room) throw ProtocolError("it is too large");
    if (part.index >= limits::kBlobs || (i > 0 && part.index <= announce.parts.back().index)) {
      throw ProtocolError("parts out of order");
    }
    room -= part.size;
    announce.parts.push_back(part);
  }
  if (announce.transfer == 0 || announce.transfer > Fabric::kNumbers - announce.pieces()) {
    throw ProtocolError("an impossible transfer");
  }
  return announce;
}

}  // namespace

uint64_t Announce::pieces() const {
  uint64_t count = 0;
  for (const Part& part : parts) count += (part.size + kPieceBytes - 1) / kPieceBytes;
  return count;
}

std::string encode(const Message& message) {
  Writer out;
  out.put(kControlPrefix).put(static_cast<Kind>(message.index()));
  std::visit([&](const auto& fields) { write(out, fields); }, message);
  std::string head = out.take();
  if (const auto* remainder = std::get_if<FrameRemainder>(&message)) head += remainder->head;
  return head;
}

Message decode(std::string_view head) {
  Reader in(head);
  if (in.get<char>() != kControlPrefix) throw ProtocolError("it is not about UCX");
  switch (in.get_enum(Kind::kSent)) {
    case Kind::kHello:
      return Hello{std::string(in.get_text())};
    case Kind::kOffer:
      return read_offer(in);
    case Kind::kReady:
      return Ready{};
    case Kind::kDecline:
      return Decline{std::string(in.get_text())};
    case Kind::kAnnounce:
      return read_announce(in);
    case Kind::kRemainder:
      return FrameRemainder{in.get<uint64_t>(), in.rest()};
    case Kind::kSent:
      break;
  }
  return Sent{in.get<uint64_t>()};
}

}  // namespace gradwire::ucx
