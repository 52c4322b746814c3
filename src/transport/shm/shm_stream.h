#pragma once

#include <atomic>
#include <string>

#include "os/socket.h"
#include "transport/shm/blocks.h"
#include "transport/shm/doorbell.h"
#include "transport/shm/ring.h"
#include "transport/stream/stream.h"

namespace gradwire {

/// A Stream over shared memory: a ring each way, and blocks for large blobs. Its Unix socket
/// carries the announcements of blocks, and closes when the peer dies.
class ShmStream final : public Stream {
 public:
  ShmStream(Descriptor socket, Ring outgoing, Ring incoming, Doorbell peer_doorbell, PeerId self)
      : socket_(std::move(socket)),
        self_(self),
        peer_doorbell_(std::move(peer_doorbell)),
        outgoing_(std::move(outgoing)),
        incoming_(std::move(incoming)),
        block_writer_(socket_.get()),
        block_reader_(socket_.get()) {}

  size_t read(std::span<char> into) override {
    const bool ended = ended_.load();  // first, so that the peer's last bytes are read
    bool made_room = false;
    const size_t size = incoming_.read(into, made_room);
    if (made_room) peer_doorbell_.ring(self_);
    if (size == 0 && ended) throw IoError(end_reason_);
    return size;
  }

  size_t write(std::string_view first, std::string_view second) override {
    size_t size = outgoing_.write(first);
    if (size == first.size() && !second.empty()) size += outgoing_.write(second);
    if (size > 0) peer_doorbell_.ring(self_);
    return size;
  }

  void notice_readable() override {
    if (ended_) return;
    try {
      block_reader_.read_announcements();
    } catch (const IoError& error) {
      end_reason_ = is_broken_connection(error.what()) ? kPeerEnded : error.what();
      ended_ = true;
    }
  }

  std::string_view kind() const override { return "shm"; }
  int socket() const override { return socket_.get(); }
  bool rings_doorbell() const override { return true; }
  uint64_t write_block(std::string_view bytes, BlobSource* source) override {
    return block_writer_.write_block(bytes, source);
  }
  std::optional<Blob> read_block(uint64_t block, size_t size) override {
    return block_reader_.read_block(block, size);
  }
  Blob reclaim_block(uint64_t block, size_t size) override {
    return block_writer_.reclaim_block(block, size);
  }
  void trim() override { block_writer_.trim(); }

 private:
  const Descriptor socket_;
  const PeerId self_;
  Doorbell peer_doorbell_;
  Ring outgoing_;  // the writer's alone
  Ring incoming_;  // the reader's alone
  ShmBlockWriter block_writer_;
  ShmBlockReader block_reader_;
  std::string end_reason_;  // written once, before `ended_`
  std::atomic<bool> ended_ = false;
};

}  // namespace gradwire
