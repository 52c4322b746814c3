#include "transport/key.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>

#include "base/bytes.h"
#include "base/printable.h"
#include "base/text.h"
#include "os/descriptor.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxKeyFileBytes = 4096;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kSpace = " \t\r\n\v\f";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

Key read_key(const fs::path& path) {
  const std::string origin = "the file " + path.string();
  const Descriptor file =
      Descriptor::open([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); });
  std::array<char, kMaxKeyFileBytes + 1> text{};
  const ssize_t size = file ? ::read(file.get(), text.data(), text.size()) : -1;
  if (size < 0) throw_errno("cannot read the key from " + origin);
  if (static_cast<size_t>(size) > kMaxKeyFileBytes) {
    throw Error(concat("the key in ", origin, " is longer than ", kMaxKeyFileBytes, " bytes"));
  }
  return {{text.data(), static_cast<size_t>(size)}, origin};
}

fs::path config_folder() {
  if (const auto folder = environment("XDG_CONFIG_HOME")) return *folder;
  if (const auto home = environment("HOME")) return fs::path(*home) / ".config";
  passwd user{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  getpwuid_r(geteuid(), &user, strings.data(), strings.size(), &found);
  if (found == nullptr) throw Error("there is no home folder to keep a key in; set GRADWIRE_KEY");
  return fs::path(user.pw_dir) / ".config";
}

/// Links a finished file into place, so that workers that start together all read the same key.
void create_key_file(const fs::path& path) {
  const std::string action =
      concat("set GRADWIRE_KEY or GRADWIRE_KEY_FILE; cannot create the key file ", path.string());
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::string draft = path.string() + ".XXXXXX";
  const Descriptor file = Descriptor::open([&] { return mkostemp(draft.data(), O_CLOEXEC); });
  if (!file) throw_errno(action);
  const std::string text = to_hex(random_bytes(32)) + "\n";
  const bool made =
      ::write(file.get(), text.data(), text.size()) == static_cast<ssize_t>(text.size()) &&
      fsync(file.get()) == 0 && (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int code = errno;
  unlink(draft.c_str());
  errno = code;
  if (!made) throw_errno(action);
}

}  // namespace

std::string random_bytes(size_t count) {
  std::string bytes(count, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(count)) != 1) {
    throw Error("OpenSSL has no source of randomness");
  }
  return bytes;
}

Key::Key(std::string_view secret, std::string origin)
    : secret_(trimmed(secret)), origin_(std::move(origin)) {
  if (secret_.empty()) throw Error(concat("the key in ", origin_, " is empty"));
}

Key Key::load() {
  if (const auto secret = environment("GRADWIRE_KEY")) return {*secret, "GRADWIRE_KEY"};
  if (const auto path = environment("GRADWIRE_KEY_FILE")) return read_key(*path);
  const fs::path path = config_folder() / "gradwire" / "key";
  if (access(path.c_str(), F_OK) != 0) create_key_file(path);
  return read_key(path);
}

std::string Key::sign(std::string_view purpose, std::string_view data) const {
  const std::string input = Writer().put(purpose).put(data).take();
  std::string signature(SHA256_DIGEST_LENGTH, '\0');
  if (HMAC(EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()),
           reinterpret_cast<const unsigned char*>(input.data()), input.size(),
           reinterpret_cast<unsigned char*>(signature.data()), nullptr) == nullptr) {
    throw Error("OpenSSL cannot compute an HMAC");
  }
  return signature;
}

bool Key::verify(std::string_view purpose, std::string_view data,
                 std::string_view signature) const {
  const std::string expected = sign(purpose, data);
  return signature.size() == expected.size() &&
         CRYPTO_memcmp(signature.data(), expected.data(), expected.size()) == 0;
}

std::string Key::how_to_share() const {
  return concat("This worker's key comes from ", origin_,
                ". Give every worker the same one: set GRADWIRE_KEY to one secret everywhere, or "
                "copy one key file to each machine, as with `scp -r ~/.config/gradwire "
                "HOST:.config/`, or to any place that GRADWIRE_KEY_FILE names.");
}

}  // namespace gradwire
