#pragma once

#include <stdexcept>
#include <string>

#include "base/limits.h"
#include "transport/blob_source.h"

namespace gradwire::test {

/// A fake device: its bytes are only to be had a piece at a time, in one buffer.
class PiecewiseSource final : public BlobSource {
 public:
  static constexpr size_t kPiece = 700 * limits::kKiB;

  explicit PiecewiseSource(std::string bytes) : bytes_(std::move(bytes)) {}

  void read(const Take& take) override {
    std::string buffer;
    for (size_t start = 0; start < bytes_.size(); start += kPiece) {
      if (start > 0 && between_pieces) between_pieces();
      take(buffer.assign(bytes_, start, kPiece));
      std::ranges::fill(buffer, 0);
    }
  }
  Blob snapshot() override { throw std::logic_error("this link cannot read a device"); }
  DeviceId device() const override { return 1 << 8; }
  DeviceId destination() const override { return kHostMemory; }

  /// As long as the bytes, and not them.
  std::string_view view() { return decoy_.assign(bytes_.size(), '?'); }

  std::function<void()> between_pieces;

 private:
  const std::string bytes_;
  std::string decoy_;
};

}  // namespace gradwire::test
