#pragma once

#include <string>
#include <string_view>

namespace gradwire {

std::string random_bytes(size_t count);

/// The secret that the workers of a job share. Only values derived from it leave this class.
class Key {
 public:
  /// Whitespace around `secret` is ignored. `origin` says in errors where it came from.
  Key(std::string_view secret, std::string origin);

  /// From GRADWIRE_KEY, else from GRADWIRE_KEY_FILE, else from the user's config folder, where the
  /// first worker to look makes one.
  static Key load();

  /// HMAC-SHA-256 of `data`, separate for each `purpose`.
  std::string sign(std::string_view purpose, std::string_view data) const;
  bool verify(std::string_view purpose, std::string_view data, std::string_view signature) const;

  const std::string& origin() const { return origin_; }

  /// Tells a user whose workers have different keys what to do.
  std::string how_to_share() const;

 private:
  std::string secret_;
  std::string origin_;
};

}  // namespace gradwire
