#include "transport/stream/stream_link.h"

#include <algorithm>
#include <cstring>

#include "base/limits.h"
#include "base/text.h"
#include "transport/stream/linger.h"

namespace gradwire {
namespace {

using Progress = FrameWriter::Progress;

constexpr size_t kSmallestShared = 32 * limits::kKiB;
constexpr size_t kSmallestChunked = 128 * limits::kKiB;

// How much one thread does for one link before it turns to its own work or to other links.
constexpr size_t kReadBudget = 2 * limits::kMiB;
constexpr int kChunkBudget = 4;

}  // namespace

/// Writes what `add` queues. Afterwards no chunk points into the sender's memory. False if the link
/// takes no more.
template <class Add>
bool StreamLink::queue_and_write(const Add& add) {
  const FairLock lock(write_mutex_);
  if (!writable_) return false;
  try {
    write_or_copy(add(writer_));
  } catch (const std::exception& error) {
    give_up_writing(error);
  }
  return writable_;
}

void StreamLink::send(FrameView frame) {
  if (!frame.sources.empty()) return send_from_sources(frame);
  const std::vector<uint64_t> places = place_blobs(frame);
  std::vector<StripeSender::Part> striped;
  const auto add_record = [&](FrameWriter& writer) {
    write_mutex_.assume_held();
    striped = number_striped(frame, places);
    return writer.add(frame, places);
  };
  if (queue_and_write(add_record) && !striped.empty()) stripe_sender_.send(striped);
}

/// Writes each piece of a large blob while its source fetches the next.
void StreamLink::send_from_sources(FrameView frame) {
  try {
    const std::vector<uint64_t> places = place_blobs(frame);
    std::vector<std::string_view> blobs(frame.blobs.begin(), frame.blobs.end());
    std::vector<Blob> fetched;
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i] != BlobEntry::kInline || frame.sources[i] == nullptr) continue;
      const Blob& copy = fetched.emplace_back(Blob::allocate(blobs[i].size()));
      copy_blob(blobs[i], frame.sources[i], copy.data());
      blobs[i] = copy.view();
    }
    FrameWriter::Chunks awaited;
    std::vector<StripeSender::Part> striped;
    const auto add_record = [&](FrameWriter& writer) {
      write_mutex_.assume_held();
      striped = number_striped(frame, places);
      awaited = writer.add({frame.head, blobs, frame.sources}, places);
      return FrameWriter::Chunks();
    };
    if (!queue_and_write(add_record)) return;
    for (size_t i = 0, next = 0; i < places.size(); ++i) {
      if (places[i] != BlobEntry::kChunked && places[i] != BlobEntry::kStriped) continue;
      // Either all of a frame's large blobs are striped, or none.
      const auto write = [&, index = next++](std::string_view piece) {
        if (striped.empty()) {
          queue_and_write([&](FrameWriter& writer) { return writer.fill(awaited[index], piece); });
        } else {
          striped[index].bytes = piece;
          stripe_sender_.send({&striped[index], 1});
          striped[index].offset += piece.size();
        }
      };
      frame.sources[i] != nullptr ? frame.sources[i]->read(write) : write(blobs[i]);
    }
  } catch (const std::exception& error) {
    const FairLock lock(write_mutex_);
    give_up_writing(error);
  }
}

/// Copies large blobs to shared blocks where it can. Returns BlobEntry::place for each.
std::vector<uint64_t> StreamLink::place_blobs(FrameView frame) {
  std::vector<uint64_t> places(frame.blobs.size(), BlobEntry::kInline);
  size_t bytes_over_tcp = 0;
  for (size_t i = 0; i < places.size(); ++i) {
    const std::string_view blob = frame.blobs[i];
    if (blob.size() < kSmallestShared) continue;
    const std::shared_ptr<Stream> current = stream();
    const uint64_t block = current ? current->write_block(blob, frame.source(i)) : 0;
    if (block != 0) {
      places[i] = block;
    } else if (blob.size() >= kSmallestChunked) {
      places[i] = BlobEntry::kChunked;
      if (current && !current->rings_doorbell()) bytes_over_tcp += blob.size();
    }
  }
  if (stripe_sender_.accepts(bytes_over_tcp)) {
    std::ranges::replace(places, BlobEntry::kChunked, BlobEntry::kStriped);
  }
  return places;
}

std::vector<StripeSender::Part> StreamLink::number_striped(FrameView frame,
                                                           std::span<const uint64_t> places) {
  std::vector<StripeSender::Part> parts;
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i] != BlobEntry::kStriped) continue;
    parts.push_back({striped_count_++, frame.blobs[i].size(), 0, frame.blobs[i]});
  }
  return parts;
}

/// Leaves the writing to the I/O thread, since a stripe that ends may bring many records at once.
void StreamLink::send_record(RecordHeader::Kind kind, std::string_view head, Blob blob) {
  const FairLock lock(write_mutex_);
  if (!writable_) return;
  try {
    const std::vector<std::string_view> blobs(blob.size() > 0 ? 1 : 0, blob.view());
    const std::vector<uint64_t> places(blobs.size(), BlobEntry::kChunked);
    const FrameWriter::Chunks chunks = writer_.add({head, blobs}, places, kind);
    if (!chunks.empty()) chunks.back()->copy = std::move(blob);  // it is the last to be written
    if (std::exchange(write_posted_, true)) return;
    loop_.post([self = shared_from_this()] {
      {
        const FairLock posted(self->write_mutex_);
        self->write_posted_ = false;
      }
      self->write_backlog();
    });
  } catch (const std::exception& error) {
    give_up_writing(error);
  }
}

void StreamLink::dial_stripes(size_t count) {
  loop_.post([self = shared_from_this(), count] { self->owner_.dial_stripes(*self, count); });
}

/// Queued chunks may point into the caller's memory, so this must run while that is valid.
void StreamLink::give_up_writing(const std::exception& error) {
  close(concat(kCannotQueue, error.what()));
  stop_writing();
}

/// Leaves in `writer_` what `detach` is to send.
void StreamLink::stop_writing() {
  if (std::exchange(writable_, false)) writer_.close(close_reason());
}

/// Writes from the front while the stream has room, and copies from the back while it has none.
/// So the sender never waits, and copies only in time that it would have spent waiting.
void StreamLink::write_or_copy(FrameWriter::Chunks chunks) {
  Progress progress = write_some();
  while (!chunks.empty() && !chunks.back()->finished) {
    if (progress == Progress::kBlocked || progress == Progress::kStarved) {
      FrameWriter::Chunk& last = *chunks.back();
      const std::string_view bytes = last.bytes;
      Blob copy;
      {
        const ScopedUnlock<FairMutex> unlocked(write_mutex_);
        copy = pages_.allocate(bytes.size());
        std::memcpy(copy.data(), bytes.data(), bytes.size());
      }
      if (!last.finished) last = {.bytes = copy.view(), .copy = std::move(copy)};
      chunks.pop_back();
    } else {
      write_mutex_.let_others_in();
    }
    progress = write_some();
  }
  if (progress != Progress::kMore) return;
  // If a chunk was half written, this frame's record still waits behind it.
  if (write_some() == Progress::kMore) {
    loop_.post([self = shared_from_this()] { self->write_backlog(); });
  }
}

/// Arranges to be called again if the stream has no room.
Progress StreamLink::write_some() {
  if (!writable_) return Progress::kDone;
  if (!written_stream_) return Progress::kBlocked;
  Progress progress = Progress::kDone;
  backlog_ = true;  // before the write, since the doorbell may ring at once
  try {
    progress = writer_.write_some(*written_stream_);
  } catch (const Error& error) {
    writable_ = false;
    writer_.clear();
    write_failed_ = !closing_ && dynamic_cast<const IoError*>(&error) != nullptr;
    close(error.what());
  }
  backlog_.store(progress != Progress::kDone, std::memory_order_release);
  if (progress == Progress::kBlocked && written_stream_->waits_for_socket() &&
      !std::exchange(awaiting_room_, true)) {
    loop_.post([self = shared_from_this()] { self->await_room(); });
  }
  return progress;
}

void StreamLink::await_room() {
  const std::shared_ptr<Stream> full = stream();
  if (!full) return;
  try {
    watch_.emplace(loop_, full->socket());
  } catch (const std::exception& error) {
    return close(error.what());
  }
  watch_->when_writable([self = shared_from_this()] {
    self->watch_.reset();
    {
      const FairLock lock(self->write_mutex_);
      self->awaiting_room_ = false;
    }
    self->write_backlog();
  });
}

void StreamLink::write_backlog() {
  const FairLock lock(write_mutex_);
  for (int chunks = 0; chunks < kChunkBudget; ++chunks) {
    if (write_some() != Progress::kMore) return;
    write_mutex_.let_others_in();
  }
  loop_.post([self = shared_from_this()] { self->write_backlog(); });
}

void StreamLink::service() {
  read();
  if (backlog_) write_backlog();
}

/// The reader may be the very thread that a frame is for, so a long stream must not hold it: past
/// its budget it leaves the rest, and whatever others asked for meanwhile, to the I/O thread.
void StreamLink::read() {
  if (read_requests_.fetch_add(1) != 0) return;
  const uint64_t stop_at = bytes_read_ + kReadBudget;
  for (uint32_t served = 1; served != 0; served = read_requests_.fetch_sub(served) - served) {
    read_some(stop_at);
    if (bytes_read_ < stop_at) continue;
    read_requests_ = 0;
    if (read_posted_.exchange(true)) return;
    loop_.post([self = shared_from_this()] {
      self->read_posted_ = false;
      self->read();
    });
    return;
  }
}

void StreamLink::read_some(uint64_t stop_at) {
  if (!reader_) return;
  bool ended = closing_;
  if (const std::shared_ptr<Stream> source = stream()) {
    try {
      // A socket stream may report "nothing" once without looking, so the last read looks twice.
      for (int passes = ended ? 2 : 1; passes > 0; --passes) {
        while (auto frame = reader_->next(*source, stop_at))
          owner_.deliver(*this, std::move(*frame));
      }
      if (!ended && !source->rings_doorbell()) follow_transfer(*source, stop_at);
      for (const FrameReader::Resend& due : reader_->take_resends()) resend(*source, due);
      for (const auto& notice : reader_->take_stripe_notices()) note_stripe_end(notice);
      if (write_failed_ && reader_->bytes_read() >= stop_at) ended = false;
    } catch (const ClosedByPeer& error) {
      note_peers_reason(error.what());
      ended = true;
    } catch (const std::exception& error) {
      note_close(error.what());
      ended = true;
    }
    bytes_read_.store(reader_->bytes_read(), std::memory_order_relaxed);
  }
  if (!ended) return;
  reader_.reset();
  loop_.post([self = shared_from_this()] {
    self->detach();
    self->owner_.remove(*self, self->close_reason());
  });
}

void StreamLink::follow_transfer(Stream& source, uint64_t stop_at) {
  TransferWait wait;
  while (reader_->awaits_chunks() && reader_->bytes_read() < stop_at) {
    const uint64_t before = reader_->bytes_read();
    while (auto frame = reader_->next(source, stop_at)) owner_.deliver(*this, std::move(*frame));
    if (reader_->bytes_read() == before && !wait.yield()) return;
  }
}

/// Asks for the bytes of a shared block that this end could not map, or streams those of one that
/// the peer could not.
void StreamLink::resend(Stream& stream, const FrameReader::Resend& due) {
  const bool answer = due.kind == RecordHeader::Kind::kResend;
  send_record(due.kind, bytes_of(due.entry),
              answer ? stream.reclaim_block(due.entry.place, due.entry.size) : Blob());
}

/// The I/O thread adds an incoming stripe in the turn in which its handshake ends, which the peer
/// may be quicker than. A job posted now comes after that turn.
void StreamLink::note_stripe_end(const FrameReader::StripeNotice& notice) {
  if (notice.kind == RecordHeader::Kind::kStripeEnded) return stripe_sender_.note_ended(notice.end);
  loop_.post(
      [self = shared_from_this(), id = notice.end.stripe] { self->stripe_receiver_.end(id); });
}

void StreamLink::attach(std::shared_ptr<Stream> stream) {
  if (closing_) return;
  if (stream->rings_doorbell()) {
    watch_.emplace(loop_, stream->socket());
    watch_readable();
  } else {
    sockets_.add(stream->socket(), [self = shared_from_this()] { self->read(); });
  }
  {
    const FairLock writing(write_mutex_);
    const MutexLock lock(stream_mutex_);
    stream_ = written_stream_ = std::move(stream);
  }
  write_backlog();
  read();
}

void StreamLink::suspend() {
  const std::shared_ptr<Stream> current = stream();
  if (!current) return;
  sockets_.remove(current->socket());
  watch_.reset();
  const FairLock lock(write_mutex_);
  awaiting_room_ = false;
}

void StreamLink::resume() {
  if (const std::shared_ptr<Stream> current = stream()) attach(current);
}

void StreamLink::watch_readable() {
  watch_->when_readable([self = shared_from_this()] {
    self->stream()->notice_readable();
    self->read();
    self->watch_readable();
  });
}

void StreamLink::close(std::string reason) {
  if (note_close(std::move(reason))) loop_.post([self = shared_from_this()] { self->read(); });
}

/// Keeps the first reason, and tells whether this is it.
bool StreamLink::note_close(std::string reason) {
  const MutexLock lock(stream_mutex_);
  if (closing_) return false;
  close_reason_ = std::move(reason);
  closing_ = true;
  return true;
}

/// The peer's reason replaces that of a failed write, which only followed from it.
void StreamLink::note_peers_reason(std::string reason) {
  const MutexLock lock(stream_mutex_);
  if (!closing_.exchange(true) || write_failed_) close_reason_ = std::move(reason);
}

std::string StreamLink::close_reason() const {
  const MutexLock lock(stream_mutex_);
  return close_reason_;
}

void StreamLink::detach() {
  note_close(kSelfShutDown);
  watch_.reset();
  stripe_sender_.close();
  stripe_receiver_.close();
  std::shared_ptr<Stream> old;
  FrameWriter unsent;
  {
    const FairLock writing(write_mutex_);
    stop_writing();
    std::swap(unsent, writer_);
    const MutexLock lock(stream_mutex_);
    old = std::exchange(stream_, nullptr);
    written_stream_.reset();
  }
  if (!old) return;
  sockets_.remove(old->socket());
  drain_and_close(loop_, std::move(old), std::move(unsent));
}

void StreamLink::tick() {
  stripe_sender_.tick();
  stripe_receiver_.tick();
  if (const std::shared_ptr<Stream> current = stream()) current->trim();
}

std::shared_ptr<Stream> StreamLink::stream() const {
  const MutexLock lock(stream_mutex_);
  return stream_;
}

std::string_view StreamLink::kind() const {
  const std::shared_ptr<Stream> current = stream();
  return current ? current->kind() : "connecting";
}

}  // namespace gradwire
