#include "transport/tcp/resumable_stream.h"

#include <algorithm>
#include <bit>

#include "os/socket.h"

namespace gradwire {
namespace {

/// Small segments share a buffer, and none is larger than one.
constexpr size_t kSegmentBuffer = 2 * kPacketBytes;
/// An acknowledgement goes by itself when this part of the window has come without one.
constexpr size_t kReportsPerWindow = 16;

}  // namespace

ResumableStream::ResumableStream(std::shared_ptr<Stream> connection, Callbacks callbacks,
                                 size_t window)
    : callbacks_(std::move(callbacks)), window_(window), kind_(connection->kind()) {
  resume(std::move(connection));
}

void ResumableStream::resume(std::shared_ptr<Stream> connection) {
  const MutexLock reading(read_mutex_);
  const MutexLock writing(write_mutex_);
  socket_ = connection->socket();
  incoming_ = outgoing_ = std::move(connection);
  has_start_ = has_write_failed_ = false;
  start_filled_ = 0;
  unsent_start_ = Writer().put(received_.load()).take();
  awaits_start_ = written_ > 0;
}

bool ResumableStream::is_broken() {
  const MutexLock lock(read_mutex_);
  return !incoming_;
}

size_t ResumableStream::read(std::span<char> into) {
  const MutexLock lock(read_mutex_);
  if (!incoming_) return 0;
  try {
    return read_segments(into);
  } catch (const IoError& error) {
    if (!is_broken_connection(error.what())) throw;
    incoming_ = nullptr;
    callbacks_.broken(error.what());
    return 0;
  }
}

size_t ResumableStream::read_segments(std::span<char> into) {
  while (!has_start_) {
    const size_t size = incoming_->read(std::span(start_).subspan(start_filled_));
    if (size == 0) return 0;
    if ((start_filled_ += size) == start_.size()) note_start(std::bit_cast<uint64_t>(start_));
  }
  while (segment_left_ == 0) {
    const std::span header(reinterpret_cast<char*>(&header_), sizeof header_);
    const size_t size = incoming_->read(header.subspan(header_filled_));
    if (size == 0) return 0;
    note_received(size);
    if ((header_filled_ += size) < sizeof header_) continue;
    header_filled_ = 0;
    segment_left_ = header_.size;
    note_acknowledged(header_.acknowledged);
  }
  const size_t size = incoming_->read(into.first(std::min(into.size(), segment_left_)));
  segment_left_ -= size;
  note_received(size);
  return size;
}

void ResumableStream::note_start(uint64_t position) {
  has_start_ = true;
  {
    const MutexLock lock(write_mutex_);
    if (!std::exchange(awaits_start_, false)) return;
    if (position < acknowledged_ || position > written_) {
      throw ProtocolError("a link that resumes where it never was");
    }
    acknowledged_ = sent_ = position;
  }
  callbacks_.writable();
}

/// A segment that is sent again has an old acknowledgement.
void ResumableStream::note_acknowledged(uint64_t position) {
  if (position > written_) throw ProtocolError("an acknowledgement of bytes that were never sent");
  if (position <= acknowledged_) return;
  acknowledged_ = position;
  if (waits_for_window_ && waits_for_window_.exchange(false)) callbacks_.writable();
}

void ResumableStream::note_received(size_t count) {
  const uint64_t received = received_.load(std::memory_order_relaxed) + count;
  received_.store(received, std::memory_order_release);
  const size_t interval = window_ / kReportsPerWindow;
  if (received < std::max(next_report_, reported_ + interval)) return;
  next_report_ = received + interval;
  if (!send_acknowledgement()) callbacks_.writable();
}

/// Spares the I/O thread a wake-up, where no writer is at work.
bool ResumableStream::send_acknowledgement() {
  const std::unique_lock lock(write_mutex_, std::try_to_lock);
  if (!lock) return false;
  write_mutex_.assume_held();
  return sent_ == written_ && send();
}

size_t ResumableStream::write(std::string_view first, std::string_view second) {
  const MutexLock lock(write_mutex_);
  if (!send() || !has_room()) return 0;
  constexpr size_t kMost = kSegmentBuffer - sizeof(SegmentHeader);
  first = first.substr(0, kMost);
  second = second.substr(0, kMost - first.size());
  append_segment(first, second);
  send();
  return first.size() + second.size();
}

bool ResumableStream::flush() {
  const MutexLock lock(write_mutex_);
  return send();
}

void ResumableStream::prepare_to_close() {
  const MutexLock lock(write_mutex_);
  is_closing_ = true;
}

bool ResumableStream::has_room() {
  const auto is_open = [this] { return written_ - acknowledged_ < window_; };
  if (is_closing_ || is_open()) return true;
  waits_for_socket_ = false;
  waits_for_window_ = true;
  return is_open();
}

void ResumableStream::append_segment(std::string_view first, std::string_view second) {
  const SegmentHeader header{static_cast<uint32_t>(first.size() + second.size()), received_};
  const size_t size = sizeof header + header.size;
  if (buffers_.empty() || buffers_.back().bytes.size() + size > kSegmentBuffer) {
    std::string bytes;
    if (!spare_.empty()) {
      bytes = std::move(spare_.back());
      spare_.pop_back();
    }
    buffers_.push_back({written_, std::move(bytes)});
  }
  std::string& bytes = buffers_.back().bytes;
  bytes.reserve(bytes.size() + size);  // so that a failure leaves no half of a segment
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(first).append(second);
  reported_.store(header.acknowledged, std::memory_order_relaxed);
  written_ += size;
}

/// Whether all that is queued has left. Only the reader reports a break, since the connection may
/// still hold the peer's last words.
bool ResumableStream::send() {
  drop_acknowledged();
  if (received_ - reported_ >= window_ / kReportsPerWindow) append_segment({}, {});
  try {
    if (!has_write_failed_) return send_to_connection();
  } catch (const IoError& error) {
    if (!is_broken_connection(error.what())) throw;
    has_write_failed_ = true;
    shutdown_socket(socket_);
  }
  waits_for_socket_ = false;
  return false;
}

bool ResumableStream::send_to_connection() {
  waits_for_socket_.store(true, std::memory_order_relaxed);
  while (!unsent_start_.empty()) {
    const size_t size = outgoing_->write(unsent_start_, {});
    if (size == 0) return false;
    unsent_start_.erase(0, size);
  }
  if (awaits_start_) {
    waits_for_socket_ = !outgoing_->flush();
    return false;
  }
  while (sent_ < written_) {
    const Buffer& buffer =
        *std::prev(std::ranges::upper_bound(buffers_, sent_, {}, &Buffer::position));
    const size_t size =
        outgoing_->write(std::string_view(buffer.bytes).substr(sent_ - buffer.position), {});
    if (size == 0) return false;
    sent_ += size;
  }
  return outgoing_->flush();
}

void ResumableStream::drop_acknowledged() {
  const uint64_t done = std::min(acknowledged_.load(), sent_);
  while (!buffers_.empty() && buffers_.front().position + buffers_.front().bytes.size() <= done) {
    spare_.push_back(std::move(buffers_.front().bytes));
    spare_.back().clear();
    buffers_.pop_front();
  }
}

void ResumableStream::trim() {
  const MutexLock lock(write_mutex_);
  spare_.resize(spare_.size() / 2);
  drop_acknowledged();
}

size_t ResumableStream::kept_bytes() {
  const MutexLock lock(write_mutex_);
  drop_acknowledged();
  return buffers_.empty() ? 0 : written_ - buffers_.front().position;
}

}  // namespace gradwire
