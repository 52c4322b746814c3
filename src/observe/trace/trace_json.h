#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "base/clock.h"

namespace gradwire {

/// The details that a viewer lists under a slice.
class Details {
 public:
  Details& add(std::string_view key, std::string_view text);
  Details& add(std::string_view key, uint64_t number);

  const std::string& json() const { return json_; }

 private:
  std::string json_;
};

/// A writer of the Trace Event Format, which Perfetto and Chrome read. Text may hold any bytes.
class TraceJson {
 public:
  using Output = std::function<void(std::string_view)>;

  struct Slice {
    std::string_view category;
    std::string name;
    /// Since the start of the trace.
    Duration begin = {};
    Duration end = {};
    Details details = {};
    /// An arrow leads from the slice that has its number here, to the one that has it there.
    uint64_t arrow_out = 0;
    uint64_t arrow_in = 0;
  };

  explicit TraceJson(Output output) : output_(std::move(output)) {}

  /// What follows belongs to this process. Viewers sort processes by `place`.
  void begin_process(std::string_view name, int place);
  /// Returns its number for `on_thread`.
  uint64_t add_thread(std::string_view name);

  /// The slices of one thread must nest.
  void on_thread(uint64_t thread, const Slice& slice);
  /// These may overlap, and have no arrows.
  void beside_threads(const Slice& slice);
  void instant(std::string_view name, Duration time);

  void finish();

 private:
  void open(std::string_view phase, std::string_view name, uint64_t thread);
  void close(const Details& details);

  const Output output_;
  std::string text_ = R"({"displayTimeUnit":"ns","traceEvents":[)";
  bool is_first_ = true;
  uint64_t process_ = 0;
  /// Processes and threads share these, since a thread with its process's number is its main one.
  uint64_t next_task_ = 1;
  uint64_t next_slice_ = 1;
};

}  // namespace gradwire
