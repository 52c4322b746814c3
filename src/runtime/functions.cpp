#include "runtime/functions.h"

#include "base/text.h"
#include "runtime/boxed_object.h"
#include "runtime/builtins.h"

namespace gradwire {

void Functions::define(const std::string& name, detail::Function function) {
  const MutexLock lock(mutex_);
  if (!functions_.emplace(name, std::move(function)).second) {
    throw Error(concat("the function '", name, "' is defined already"));
  }
}

void Functions::run(const std::shared_ptr<Invocation>& invocation) {
  try {
    const detail::Function& function = find(invocation->request().function);
    detail::Box result = function(from_payload(invocation->take_arguments()).as<Value::List>());
    invocation->finish(std::make_shared<BoxedObject>(std::move(result)));
  } catch (...) {
    invocation->fail_here(std::current_exception());
  }
}

const detail::Function& Functions::find(const std::string& name) {
  const MutexLock lock(mutex_);
  if (const auto found = functions_.find(name); found != functions_.end()) return found->second;
  std::string known;
  for (const auto& [other, function] : functions_) {
    if (!is_builtin(other)) known += (known.empty() ? "" : ", ") + other;
  }
  throw Error(concat("there is no function '", name, "'; this worker defines ",
                     known.empty() ? "none" : known));
}

}  // namespace gradwire
