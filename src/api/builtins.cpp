#include "api/builtins.h"

#include "api/optimizer_functions.h"
#include "api/runtime.h"
#include "api/values.h"
#include "autograd/backward.h"
#include "base/text.h"
#include "rref/local_tensor.h"

namespace gradwire {

void check_function_name(std::string_view name) {
  if (name.empty()) throw Error("the name of a function must not be empty");
  if (is_builtin(name)) {
    throw Error(
        concat("cannot define '", name, "': names that begin with 'gradwire.' are reserved"));
  }
}

std::shared_ptr<Functions> make_builtins(const std::string& language) {
  auto functions = std::make_shared<Functions>();
  functions->define_typed("gradwire.language", [language] { return language; });
  functions->define_typed("gradwire.backward", [](const Value& root, bool retain_graph) {
    const Reference& reference = *root.as<std::shared_ptr<Reference>>();
    const at::Tensor tensor =
        local_tensor(reference, "RRef should contain a tensor for .backward()");
    Runtime::of(reference)->backward().run(Scope::current().context, {tensor}, {}, retain_graph,
                                           /*create_graph=*/false);
  });
  define_optimizer_functions(*functions);
  return functions;
}

}  // namespace gradwire
