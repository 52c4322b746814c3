#include <pybind11/stl.h>

#include "bind.h"
#include "cluster/rendezvous/listen_address.h"
#include "os/interfaces.h"
#include "transport/key.h"
#include "transport/tcp/cipher.h"

namespace gradwire::python {

void bind_placement(py::module_& module) {
  module.attr("ANY_RANK") = RendezvousConfig::kAnyRank;
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.def("openssl_version", &openssl_version);
  module.def("measure_cipher_speed", &measure_cipher_speed, py::call_guard<WithoutGil>());
  module.def("would_newer_openssl_be_faster", &would_newer_openssl_be_faster);
  module.def("launcher", [] { return Launcher::detect(environment).name; });
  module.def("key_origin", [] { return Key::load().origin(); });
  module.def("interfaces", [] {
    py::list found;
    for (const Interface& each : list_interfaces()) {
      found.append(py::make_tuple(each.name, each.address));
    }
    return found;
  });

  py::class_<RendezvousConfig>(module, "MeetingPoint")
      .def(py::init([](const std::string& init_method, std::optional<int> rank,
                       std::optional<int> world_size) {
        return RendezvousConfig::parse(init_method, rank, world_size);
      }))
      .def_readonly("rank", &RendezvousConfig::rank)
      .def_readonly("world_size", &RendezvousConfig::world_size)
      .def("describe", &RendezvousConfig::describe)
      .def("own_address", &ListenAddress::choose, py::call_guard<WithoutGil>());
  py::class_<ListenAddress>(module, "OwnAddress")
      .def_readonly("host", &ListenAddress::host)
      .def_readonly("reason", &ListenAddress::reason)
      .def_readonly("master", &ListenAddress::master);
}

}  // namespace gradwire::python
