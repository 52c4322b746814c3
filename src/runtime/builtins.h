#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "runtime/functions.h"

/// The functions that every worker serves by name, whatever its language.
namespace gradwire {

class Runtime;
class ShardFactory;
struct ShardClient;

inline bool is_builtin(std::string_view name) {
  return name.starts_with("gradwire.");
}

/// Throws unless a user may define a function of this name.
void check_function_name(std::string_view name);

/// They hold no worker: each finds its own through the references that it is given.
/// `embedder_shards` is as in ShardService.
std::shared_ptr<Functions> make_builtins(const std::string& language,
                                         const ShardFactory* embedder_shards = nullptr);

/// What an optimizer's coordinator needs of `runtime`.
ShardClient shard_client(Runtime& runtime, const ShardFactory* embedder_shards);

}  // namespace gradwire
