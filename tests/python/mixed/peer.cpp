// The C++ worker of a mixed job. Its functions let a Python test use the C++ API from afar.

#include <torch/optim/adamw.h>
#include <torch/serialize.h>

#include <csignal>
#include <future>

#include "gradwire/gradwire.h"
#include "runtime/runtime.h"

namespace gradwire::test {
namespace {

using at::Tensor;
using Parameters = std::vector<Ref<Tensor>>;

/// Has no Codec.
struct Counter {
  int count;
};

Timeout from_seconds(double seconds) {
  return std::chrono::duration_cast<Timeout>(std::chrono::duration<double>(seconds));
}

/// The class of what `action` throws, the worker that it names, and its text.
std::tuple<std::string, std::string, std::string> error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const RemoteError& error) {
    return {"RemoteError", error.worker(), error.what()};
  } catch (const CallTimeout& error) {
    return {"CallTimeout", error.worker(), error.what()};
  } catch (const WorkerLost& error) {
    return {"WorkerLost", error.worker(), error.what()};
  } catch (const Error& error) {
    return {"Error", "", error.what()};
  }
  return {};
}

void define_values(Worker& worker) {
  worker.define("echo", [](const Value& value) { return value; });
  worker.define("nothing", [] {});
  worker.define(
      "typed", [](bool flag, int whole, float real, const std::string& text, const Bytes& bytes,
                  std::optional<int> maybe, const std::vector<Tensor>& tensors,
                  const std::map<std::pair<int, int>, std::string>& grid) {
        return std::tuple(!flag, whole + 1, real * 2, text + "!", Bytes{bytes.data + '\xff'}, maybe,
                          std::vector{tensors.at(0) + tensors.at(1)}, grid, Tensor());
      });
  worker.define("as_string", [](const std::string& text) { return text; });
  worker.define("list_as_key", [] { return std::map<std::vector<int>, int>{{{1}, 2}}; });
}

void define_calls(Worker& worker) {
  worker.define("call", [&](const std::string& to, const std::string& name, const Value& argument) {
    return worker.call<Value>(to, name, argument);
  });
  worker.define("error_of_call", [&](const std::string& to, const std::string& name,
                                     const Value& argument, double seconds) {
    return error_of([&] { worker.call<int>({to, from_seconds(seconds)}, name, argument); });
  });
  worker.define("fail", [](const std::string& text) { throw std::runtime_error(text); });
  worker.define("die", [] { std::raise(SIGKILL); });
  const auto gate = std::make_shared<std::promise<void>>();
  worker.define("wait", [opened = gate->get_future().share()] { opened.wait(); });
  worker.define("release", [gate] { gate->set_value(); });
  worker.define("barrier", [&](const std::vector<std::string>& workers, double seconds) {
    return error_of([&] { worker.barrier(workers, from_seconds(seconds)); });
  });
  worker.define("counts", [&] { return runtime_of(worker).counts(); });
}

void define_references(Worker& worker) {
  worker.define("make_ref", [&](const Value& value) { return worker.make_ref(value); });
  worker.define("remote", [&](const std::string& to, const std::string& name, const Value& value) {
    return worker.remote<Value>(to, name, value);
  });
  worker.define("to_here",
                [](const Ref<Value>& ref) { return std::pair(ref.owner(), ref.to_here()); });
  worker.define("counter", [](int start) { return Counter{start}; });
  worker.define("count", [](const Ref<Counter>& counter) { return ++counter.local_value().count; });
}

void define_training(Worker& worker) {
  worker.define("parameter", [&](const Tensor& initial) {
    return worker.make_ref(initial.detach().clone().requires_grad_());
  });
  worker.define("times",
                [](const Tensor& x, const Ref<Tensor>& by) { return x * by.local_value(); });
  worker.define("grad", [](const Ref<Tensor>& of) { return of.local_value().grad(); });
  worker.define("gradient", [&](int64_t context, const Ref<Tensor>& of) {
    return worker.gradient(context, of.local_value());
  });
  worker.define("derivative", [&](const std::string& to, const std::string& name, const Tensor& x) {
    const Tensor leaf = x.detach().requires_grad_();
    const Context context(worker);
    context.backward(worker.call<Tensor>(to, name, leaf).sum());
    return context.gradient(leaf);
  });
  // Runs the steps [first, last) on the loss that w0 defines, and returns the gradients' norms.
  worker.define("train", [&](const Parameters& decayed, const Parameters& others, int first,
                             int last, const std::string& checkpoint) {
    Optimizer optimizer(worker, decayed, torch::optim::AdamWOptions(0.1).weight_decay(0.5));
    optimizer.add_group(others, torch::optim::AdamWOptions(0.2).weight_decay(0));
    if (first > 0) torch::load(optimizer, checkpoint);
    Parameters all = decayed;
    all.insert(all.end(), others.begin(), others.end());
    std::vector<double> norms;
    for (int step = first; step < last; ++step) {
      const Context context(worker);
      context.backward(worker.call<Tensor>("w0", "loss", all));
      norms.push_back(optimizer.clip_grad_norm(context, 1));
      optimizer.step(context);
      optimizer.options(1).set_lr(optimizer.options(1).get_lr() / 2);
    }
    torch::save(optimizer, checkpoint);
    return norms;
  });
}

}  // namespace
}  // namespace gradwire::test

/// Takes the `init_method`. With a second argument it stays until "leave" is called, since in a
/// dynamic group `shutdown` waits for nobody.
int main(int count, char** arguments) {
  using namespace gradwire::test;
  gradwire::Worker worker("cpp", {.init_method = arguments[1]});
  define_values(worker);
  define_calls(worker);
  define_references(worker);
  define_training(worker);
  std::promise<void> told;
  worker.define("leave", [&] { told.set_value(); });
  worker.join();
  if (count > 2) told.get_future().wait();
  worker.shutdown();
}
