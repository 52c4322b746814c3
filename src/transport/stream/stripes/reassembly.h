#pragma once

#include <map>
#include <optional>
#include <span>
#include <utility>

#include "base/mutex.h"
#include "transport/page_pool.h"
#include "transport/stream/record.h"

namespace gradwire {

/// The striped blobs that a link is receiving. Their pieces come in any order, on several threads,
/// and perhaps before their frame. Thread-safe.
class Reassembly {
 public:
  explicit Reassembly(PagePool& pages) : pages_(pages) {}

  /// Where the piece's bytes go. That memory is the caller's until `finish` or `abandon`.
  std::span<char> begin(const PieceHeader& piece);
  /// Whether that has made the blob whole.
  bool finish(const PieceHeader& piece);
  /// The piece will come again.
  void abandon(const PieceHeader& piece);

  /// A whole blob whose number is less than `limit`, and that number.
  std::optional<std::pair<uint64_t, Blob>> take_whole(uint64_t limit);

  bool awaits_pieces();

 private:
  struct Partial {
    Blob blob;
    /// Both count bytes. A blob is whole only when nobody writes to it, even if pieces overlap.
    uint64_t begun = 0;
    uint64_t finished = 0;
  };

  PagePool& pages_;

  Mutex mutex_;
  std::map<uint64_t, Partial> partial_ GUARDED_BY(mutex_);
  std::map<uint64_t, Blob> whole_ GUARDED_BY(mutex_);
};

}  // namespace gradwire
