#include "runtime/builtins.h"

#include "autograd/backward.h"
#include "base/text.h"
#include "optim/call_all.h"
#include "optim/embedder_objects.h"
#include "rref/local_tensor.h"
#include "runtime/boxed_object.h"
#include "runtime/runtime.h"

namespace gradwire {

void check_function_name(std::string_view name) {
  if (name.empty()) throw Error("the name of a function must not be empty");
  if (is_builtin(name)) {
    throw Error(
        concat("cannot define '", name, "': names that begin with 'gradwire.' are reserved"));
  }
}

std::shared_ptr<Functions> make_builtins(const std::string& language,
                                         const ShardFactory* embedder_shards) {
  auto functions = std::make_shared<Functions>();
  functions->define_typed("gradwire.language", [language] { return language; });
  functions->define_typed("gradwire.backward", [](const Value& root, bool retain_graph) {
    const Reference& reference = *root.as<std::shared_ptr<Reference>>();
    const at::Tensor tensor =
        local_tensor(reference, "RRef should contain a tensor for .backward()");
    Runtime::of(reference)->backward().run(CallScope::current_context(), {tensor}, {}, retain_graph,
                                           /*create_graph=*/false);
  });
  for (const std::string_view operation : ShardService::operations()) {
    functions->define(concat(kShardFunctionPrefix, operation), [=](const Value::List& arguments) {
      if (arguments.empty()) throw Error("expected a reference as the first argument");
      const auto runtime = Runtime::of(*arguments.front().as<std::shared_ptr<Reference>>());
      const ShardService service = shard_client(*runtime, embedder_shards).service;
      return detail::Box::of(serialize_embedder_objects(service.run(operation, arguments)));
    });
  }
  return functions;
}

ShardClient shard_client(Runtime& runtime, const ShardFactory* embedder_shards) {
  return {runtime.codec, {runtime.references, runtime.step_executor, embedder_shards}};
}

}  // namespace gradwire
