#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "base/bytes.h"
#include "base/limits.h"
#include "transport/blob_source.h"

namespace gradwire {

/// The reason why a link ends whose peer's sockets have closed without a word.
inline constexpr const char* kPeerEnded =
    "its process has ended without shutdown(), by an exit, a crash or a kill";

/// With its headers and TLS's, so much fits the largest packet that TCP builds. Encrypting between
/// such writes spaces the packets out, so that a TCP that paces them needs no timer for each.
inline constexpr size_t kPacketBytes = 63 * limits::kKiB;

/// A byte stream that never blocks. One thread may read while another writes.
/// Reading and writing throw IoError once the stream has ended.
class Stream {
 public:
  virtual ~Stream() = default;

  /// The number of bytes read; 0 if there are none now.
  virtual size_t read(std::span<char> into) = 0;

  /// How many bytes of `first` followed by `second` it took; 0 if there is no room now.
  virtual size_t write(std::string_view first, std::string_view second) = 0;

  /// Whether all that `write` took has left.
  virtual bool flush() { return true; }

  /// After a `write` or `flush` that found no room: whether the socket will announce room.
  virtual bool waits_for_socket() const { return !rings_doorbell(); }

  /// Nothing more will be read, and little written.
  virtual void prepare_to_close() {}

  virtual std::string_view kind() const = 0;

  /// The socket underneath. If the stream rings a doorbell and this is readable, the I/O thread
  /// calls `notice_readable`, then reads.
  virtual int socket() const = 0;
  virtual void notice_readable() {}

  /// Whether data and room are announced by the worker's doorbell instead of by the socket.
  virtual bool rings_doorbell() const { return false; }

  /// Copies `bytes` to a shared block, which the peer can use in place, and returns the id of that
  /// block; 0 if they must go through the stream. Any thread may call it.
  virtual uint64_t write_block(std::string_view /*bytes*/, BlobSource* /*source*/) { return 0; }
  /// Nothing if this process cannot map the block. The peer must then reclaim it, and resend.
  virtual std::optional<Blob> read_block(uint64_t /*block*/, size_t /*size*/) {
    throw ProtocolError("this link has no shared memory");
  }
  virtual Blob reclaim_block(uint64_t /*block*/, size_t /*size*/) {
    throw ProtocolError("this link has no shared memory");
  }

  /// Unmaps memory that has been idle since the call before. Any thread may call it.
  virtual void trim() {}
};

}  // namespace gradwire
