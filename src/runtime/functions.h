#pragma once

#include <map>
#include <string>

#include "base/mutex.h"
#include "gradwire/detail/box.h"
#include "rpc/invocation.h"

namespace gradwire {

/// The registry of the C++ functions that a worker offers, by name. Thread-safe.
class Functions final : public Runner {
 public:
  void define(const std::string& name, detail::Function function);
  template <class Function>
  void define_typed(const std::string& name, Function function) {
    define(name, detail::erase_types(std::function(std::move(function))));
  }

  void run(const std::shared_ptr<Invocation>& invocation) override;

 private:
  const detail::Function& find(const std::string& name);

  Mutex mutex_;
  std::map<std::string, detail::Function> functions_ GUARDED_BY(mutex_);  // never erased
};

}  // namespace gradwire
