// What workers say about UCX, and the frame that is put together from an announcement.
#include "base/bytes.h"
#include "fuzz/target.h"
#include "transport/ucx/incoming_transfer.h"

namespace gradwire::fuzz {
namespace {

void assemble(const ucx::Announce& announce, size_t other_blobs) {
  ucx::IncomingTransfer incoming(announce);
  incoming.note_remainder({"head", std::vector<Blob>(other_blobs)});
  incoming.prepare([](const ucx::Part& part) { return Blob::allocate(1 + part.index % 7); });
  incoming.note_sent();
  for (uint64_t piece = announce.pieces(); piece > 0; --piece) {
    require(!incoming.is_complete(), "a frame waits for every piece");
    incoming.note_piece();
  }
  require(incoming.is_complete(), "a frame waits for nothing more");
  const Frame frame = incoming.take_frame();
  require(frame.blobs.size() == other_blobs + announce.parts.size(), "no blob is lost");
  for (const ucx::Part& part : announce.parts) {
    require(frame.blobs.at(part.index).size() == 1 + part.index % 7, "each part is in its place");
  }
}

void run(std::string_view input) {
  Reader in(input);
  const auto other_blobs = in.get<uint8_t>();
  const ucx::Message message = ucx::decode(in.rest());
  require(in.rest().starts_with(ucx::encode(message)), "encoding undoes decoding");
  if (const auto* announce = std::get_if<ucx::Announce>(&message)) assemble(*announce, other_blobs);
}

std::vector<std::string> seeds() {
  const std::vector<ucx::Message> messages{ucx::Hello{"machine"},
                                           ucx::Offer{"address"},
                                           ucx::Ready{},
                                           ucx::Decline{"why"},
                                           ucx::Announce{1, {{0, 5}, {3, ucx::kPieceBytes + 1}}},
                                           ucx::FrameRemainder{1, "head"},
                                           ucx::Sent{1}};
  std::vector<std::string> seeds;
  seeds.reserve(messages.size());
  for (const ucx::Message& message : messages) seeds.push_back('\2' + ucx::encode(message));
  return seeds;
}

const Target kUcx("ucx", run, seeds);

}  // namespace
}  // namespace gradwire::fuzz
