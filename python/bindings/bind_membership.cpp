#include <pybind11/stl.h>

#include <set>

#include "bind.h"
#include "callback_guard.h"
#include "embedder.h"
#include "runner.h"
#include "waits.h"

namespace gradwire::python {
namespace {

py::dict default_options() {
  const Options options;
  const auto seconds = [](Timeout value) { return std::chrono::duration<double>(value).count(); };
  py::dict fields;
  fields["init_method"] = options.init_method;
  fields["rpc_timeout"] = seconds(options.rpc_timeout);
  fields["join_timeout"] = seconds(options.join_timeout);
  fields["failure_timeout"] = seconds(options.failure_timeout);
  fields["num_worker_threads"] = options.num_worker_threads;
  fields["transport"] = options.transport == Transport::kTcp ? "tcp" : "auto";
  fields["encrypt"] = options.encrypt;
  fields["ucx"] = options.ucx;
  return fields;
}

Options to_options(const py::object& source, std::optional<int> rank,
                   std::optional<int> world_size) {
  Options options{.init_method = source.attr("init_method").cast<std::string>(),
                  .rank = rank,
                  .world_size = world_size};
  for (const auto& [name, timeout] : {std::pair{"rpc_timeout", &options.rpc_timeout},
                                      std::pair{"join_timeout", &options.join_timeout},
                                      std::pair{"failure_timeout", &options.failure_timeout}}) {
    *timeout = to_timeout(source.attr(name)).value_or(*timeout);
  }
  options.num_worker_threads = source.attr("num_worker_threads").cast<int>();
  const bool tcp = source.attr("transport").cast<std::string>() == "tcp";
  options.transport = tcp ? Transport::kTcp : Transport::kAuto;
  options.encrypt = source.attr("encrypt").cast<bool>();
  options.ucx = source.attr("ucx").cast<bool>();
  for (const auto& [to, map] : py::dict(source.attr("device_maps"))) {
    auto& names = options.device_maps[py::str(to)];
    for (const auto& [from, onto] : map.cast<py::dict>()) names[py::str(from)] = py::str(onto);
  }
  return options;
}

std::shared_ptr<Runtime> join(const std::string& name, std::optional<int> rank,
                              std::optional<int> world_size, const py::object& source,
                              const py::bytes& summary, const std::optional<std::string>& secret) {
  static const auto& runner = *new std::shared_ptr<Runner>(std::make_shared<PythonRunner>());
  static const auto& named = *new std::shared_ptr<Runner>(std::make_shared<NamedRunner>());
  const Options options = to_options(source, rank, world_size);
  std::string program = summary;
  program.resize(std::min(program.size(), Member::kProgramBytes));
  PythonEmbedder::set_main_thread(
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>());
  const WithoutGil released;
  std::shared_ptr<Runtime> runtime =
      Runtime::join(name, options, std::make_shared<PythonEmbedder>(), std::move(program), secret);
  runtime->server.set_runner(Request::Language::kPython, runner);
  runtime->server.set_runner(Request::Language::kCrossLanguage, named);
  runtime->tensor_server.serve();
  register_ddp_support(*runtime);
  const WithGil gil;
  CallbackGuard::set_worker(runtime);
  return runtime;
}

/// The distinct programs of `reader`, or without one of all members. Leaves this worker out.
py::list programs_of(Runtime& runtime, std::optional<PeerId> reader) {
  runtime.env().refuse_if_inherited();
  Peers& peers = runtime.peers;
  std::set<std::string_view> distinct;
  for (const Member* member : reader ? std::vector{&peers.member(*reader)} : peers.members()) {
    if (member->id != peers.self().id) distinct.insert(member->program);
  }
  py::list programs;
  for (const std::string_view program : distinct) programs.append(py::bytes(program));
  return programs;
}

Barriers::Id to_barrier_id(Runtime& runtime, const py::iterable& workers, uint64_t topic) {
  Barriers::Id id{.topic = topic};
  for (const py::handle each : workers) id.members.push_back(find_member(runtime, each).id);
  return id;
}

uint64_t barrier(Runtime& runtime, const py::iterable& workers, uint64_t topic, py::handle seconds,
                 bool has_more) {
  Barriers::Id id = to_barrier_id(runtime, workers, topic);
  const Duration timeout = to_timeout(seconds).value_or(Duration::zero());
  const WithoutGil released;
  return runtime.barriers.wait(std::move(id), timeout, has_more);
}

void abandon_barrier(Runtime& runtime, const py::iterable& workers, uint64_t topic,
                     Failure::Kind kind, const std::string& message, const std::string& worker) {
  runtime.barriers.abandon(to_barrier_id(runtime, workers, topic), {kind, message, worker});
}

}  // namespace

const Member& find_member(Runtime& runtime, py::handle worker) {
  runtime.env().refuse_if_inherited();
  if (py::isinstance<py::str>(worker)) return runtime.peers.find(worker.cast<std::string_view>());
  if (PyIndex_Check(worker.ptr()) != 0) {
    const Py_ssize_t rank = PyNumber_AsSsize_t(worker.ptr(), nullptr);
    if (PyErr_Occurred() != nullptr) throw py::error_already_set();
    return runtime.peers.find(static_cast<int>(std::clamp<Py_ssize_t>(rank, INT_MIN, INT_MAX)));
  }
  const py::object name = py::getattr(worker, "name", py::none());
  if (py::isinstance<py::str>(name)) return runtime.peers.find(name.cast<std::string_view>());
  throw py::value_error("Cannot get WorkerInfo from " + std::string(py::repr(worker)) +
                        "; give a worker's name, its rank or its WorkerInfo");
}

void bind_membership(py::module_& module, WorkerClass& worker) {
  const py::call_guard<WithoutGil> without_gil;
  module.def("default_options", default_options);
  module.def("check_worker_name", check_worker_name);
  module.def("join", join);
  worker.def("start", &Runtime::start, without_gil)
      .def("stop", &Runtime::stop, without_gil)
      .def("shut_down",
           [](Runtime& self, py::handle seconds) {
             const Duration timeout = to_timeout(seconds).value_or(Duration::zero());
             const WithoutGil released;
             self.shut_down(timeout);
           })
      .def("barrier", barrier)
      .def("abandon_barrier", abandon_barrier)
      .def("is_stopped", [](Runtime& self) { return self.peers.is_lost(self.peers.self().id); })
      .def("is_alive", [](Runtime& self,
                          py::handle who) { return self.peers.watch(find_member(self, who).id); })
      .def("is_dynamic", [](Runtime& self) { return self.peers.is_dynamic(); })
      .def("own_id", [](Runtime& self) { return self.peers.self().id; })
      .def("identity", [](Runtime& self) { return name_and_rank(self.peers.self()); })
      .def("find",
           [](Runtime& self, py::handle who) { return name_and_rank(find_member(self, who)); })
      .def("members",
           [](Runtime& self) {
             self.env().refuse_if_inherited();
             py::list members;
             for (const Member* member : self.peers.members())
               members.append(name_and_rank(*member));
             return members;
           })
      .def("programs", programs_of)
      .def("link_kind",
           [](Runtime& self, py::handle who) {
             return self.peers.link_kind(find_member(self, who).id);
           })
      .def("counts", &Runtime::counts);
}

}  // namespace gradwire::python
