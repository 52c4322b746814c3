#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "gradwire/ref.h"

namespace gradwire {

class Runtime;

/// Whom to call, by name or by rank, and how long to wait: `"server"`, `1`, `{"server", 5s}`.
struct Target {
  // NOLINTBEGIN(google-explicit-constructor)
  Target(const char* name, std::optional<Timeout> timeout = {}) : worker(name), timeout(timeout) {}
  Target(std::string name, std::optional<Timeout> timeout = {})
      : worker(std::move(name)), timeout(timeout) {}
  Target(int rank, std::optional<Timeout> timeout = {}) : worker(rank), timeout(timeout) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<std::string, int> worker;
  /// If not given, Options::rpc_timeout.
  std::optional<Timeout> timeout;
};

/// One member of a job. Define its functions, join, call, shut down. Once it has joined, every
/// method is thread-safe and may be used from its own functions. A process may have many workers.
class GRADWIRE_API Worker {
 public:
  explicit Worker(std::string name, Options options = {});
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Without a `shutdown` before it, this leaves at once, and the others see this worker as lost.
  /// It waits for functions that are running here; their own calls and waits fail.
  ~Worker();

  /// Lets others call `function`, from many threads at once. Its parameters must be Sendable, and
  /// so must its result unless only `remote` calls it. Throws if the name is taken, or
  /// begins with `gradwire.`.
  template <class Function>
  void define(const std::string& name, Function function) {
    define_erased(name, detail::erase_types(std::function(std::move(function))));
  }

  /// Waits for the other workers, and starts serving. Define first what they will call.
  void join();

  /// Waits until each of `workers`, by default all, has called this, or Python's `rpc.barrier`,
  /// with the same workers. Throws WorkerLost if one is lost, and CallTimeout at the timeout. A
  /// barrier that one member gives up fails for those that wait in it or come later.
  void barrier(const std::vector<std::string>& workers = {}, Timeout timeout = Timeout::zero());

  /// Waits until every worker has called this and no work is left anywhere. In a dynamic group it
  /// waits only for this worker's own work. After CallTimeout the worker has stopped all the same.
  void shutdown(Timeout timeout = Timeout::zero());

  /// Runs a function on another worker, or on this one, at most once. The callee gets the
  /// arguments as they are now. Throws Error at once for an unknown worker or an argument that
  /// cannot be sent; everything else comes through the future.
  template <class Result = void, class... Arguments>
  Future<Result> call_async(const Target& to, const std::string& function,
                            const Arguments&... arguments) {
    return Future<Result>(start_call(to, function, {to_value(arguments)...}));
  }

  template <class Result = void, class... Arguments>
  Result call(const Target& to, const std::string& function, const Arguments&... arguments) {
    return call_async<Result>(to, function, arguments...).get();
  }

  /// Like `call_async`, but the result stays on that worker.
  template <class Result, class... Arguments>
  Ref<Result> remote(const Target& to, const std::string& function, const Arguments&... arguments) {
    return Ref<Result>(start_remote(to, function, {to_value(arguments)...}));
  }

  /// A reference to a value that this worker owns.
  template <class T>
  Ref<T> make_ref(T value) {
    return Ref<T>(own(detail::Box::of(std::move(value))));
  }

  /// One reference for each value: `make_refs(module->parameters())`.
  template <class T>
  std::vector<Ref<T>> make_refs(std::vector<T> values) {
    std::vector<Ref<T>> refs;
    refs.reserve(values.size());
    for (T& value : values) refs.push_back(make_ref(std::move(value)));
    return refs;
  }

  /// The gradient of one of this worker's leaves in a context; undefined if it has none.
  at::Tensor gradient(int64_t context_id, const at::Tensor& leaf) const;

  const std::string& name() const;
  int rank() const;
  /// The names of all workers.
  std::vector<std::string> workers() const;

 private:
  friend Runtime& runtime_of(const Worker& worker);
  struct GRADWIRE_HIDDEN State;

  void define_erased(const std::string& name, detail::Function function);
  std::shared_ptr<detail::FutureState> start_call(const Target& to, const std::string& function,
                                                  Value::List arguments);
  std::shared_ptr<Reference> start_remote(const Target& to, const std::string& function,
                                          Value::List arguments);
  std::shared_ptr<Reference> own(detail::Box value);

  const std::unique_ptr<State> state_;
};

}  // namespace gradwire
