#pragma once

#include <cstdint>
#include <string>

#include "base/bytes.h"

namespace gradwire {

/// An error as a value, which can be stored, sent, and raised in either language.
struct Failure {
  enum class Kind : uint8_t { kLocal, kRemote, kBackward, kTimeout, kLost };

  Kind kind = Kind::kLocal;
  /// Complete as it stands: names the worker, and holds the traceback if there is one.
  std::string message;
  std::string worker = {};
  /// The original exception, for an embedder of the same language to rebuild. May be empty.
  std::string exception = {};

  /// Throws the class of gradwire/error.h that matches `kind`.
  [[noreturn]] void raise() const;

  void write(Writer& out) const;
  static Failure read(Reader& in);
};

}  // namespace gradwire
