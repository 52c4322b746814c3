#include "bind.h"

namespace gradwire::python {

void bind_observing(py::module_& /*module*/, WorkerClass& worker) {
  worker.def("links", [](Runtime& self) {
    using namespace py::literals;
    self.env().refuse_if_inherited();
    py::list links;
    for (const auto& [peer, kind, traffic] : self.peers.links()) {
      links.append(py::dict("peer"_a = peer->name, "kind"_a = kind,
                            "bytes_sent"_a = traffic->sent.bytes.load(),
                            "bytes_received"_a = traffic->received.bytes.load(),
                            "messages_sent"_a = traffic->sent.messages.load(),
                            "messages_received"_a = traffic->received.messages.load()));
    }
    return links;
  });
}

}  // namespace gradwire::python
