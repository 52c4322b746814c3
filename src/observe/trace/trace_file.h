#pragma once

#include <string>
#include <string_view>

#include "gradwire/error.h"

namespace gradwire {

class FileError : public Error {
 public:
  FileError(const std::string& path, int code);

  /// An `errno`.
  int code() const { return code_; }

 private:
  int code_;
};

/// The output file of a trace. It is opened first, so that a bad path fails before the work is
/// done, but keeps its contents until `replace`. All of these throw FileError.
class TraceFile {
 public:
  explicit TraceFile(std::string path);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  /// Empties the file, once no other trace is being written to it.
  void replace();
  void write(std::string_view bytes);
  void close();

  const std::string& path() const { return path_; }

 private:
  const std::string path_;
  int descriptor_ = -1;
};

}  // namespace gradwire
