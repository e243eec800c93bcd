// Point-to-point messages.
#include "bindings/module.h"
#include "bindings/records.h"
#include "route/message_attempt.h"

namespace distcomm {

void bind_messages(nb::module_& m) {
  using namespace nb::literals;

  nb::class_<Transfer>(m, "Transfer")
      .def("load", [](Transfer& self, std::shared_ptr<Payload> payload,
                      const Tensors& tensors) { self.load(payload, tensors); })
      .def("make_room", [](Transfer& self) { return (uintptr_t)dynamic_cast<Receiving&>(self).make_room(); })
      .def("rewind", [](Transfer& self) { return dynamic_cast<Receiving&>(self).rewind(); })
      .def("put_back", [](Transfer& self) { dynamic_cast<Receiving&>(self).put_back(); })
      .def("skip", &Transfer::skip)
      .def_prop_ro("offer", &Transfer::offer)
      .def("raise_failure", &Transfer::raise_failure)
      .def_prop_ro("busy", &Transfer::busy)
      .def_prop_ro("under_way", &Transfer::under_way)
      .def_prop_ro("unmoved", &Transfer::unmoved)
      .def_prop_ro("nbytes", &Transfer::bytes)
      .def_prop_ro("piped", &Transfer::piped)
      .def_prop_ro("description", [](const Transfer& self) { return bytes_of(self.description()); });

  nb::class_<Post>(m, "Post")
      .def(
          "__init__",
          [](Post* self, nb::handle layout, const Wire& wire) { new (self) Post(read_post_layout(layout), wire); },
          nb::keep_alive<1, 3>())
      .def("end", &Post::end)
      .def("stranded", &Post::stranded)
      .def("waited", &Post::waited)
      .def(
          "wait",
          [](Post& self, std::vector<Transfer*> transfers, double seconds, bool background) {
            self.wait(transfers.data(), transfers.size(), seconds, background);
            const auto content = [&](const Transfer* transfer) { return !self.wants_attention(*transfer); };
            transfers.erase(std::remove_if(transfers.begin(), transfers.end(), content), transfers.end());
            return transfers;
          },
          nb::rv_policy::none)
      .def("wake", &Post::wake)
      .def("close", &Post::close)
      .def_prop_ro("idle", &Post::idle);

  nb::class_<Transfers>(m, "Transfers", collects_failure<Transfers>())
      .def(nb::init<Post&>(), nb::keep_alive<1, 2>())
      .def("send",
           [](Transfers& self, int to, int tag, bool duplex, nb::bytes description, int64_t bytes, int64_t offer) {
             self.send(to, tag, duplex, std::string(view_of(description)), bytes, offer);
             return self.sending;
           })
      .def("receive",
           [](Transfers& self, int source, int tag, bool duplex) {
             self.receive(source, tag, duplex);
             return self.receiving;
           })
      .def("end", &Transfers::end)
      .def("finish", &Transfers::finish, "out"_a.none())
      .def_prop_ro("loaded", &Transfers::loaded)
      .def_ro("failure", &Transfers::failure)
      .def_ro("sending", &Transfers::sending)
      .def_ro("receiving", &Transfers::receiving);

  nb::class_<MessageAttempt>(m, "MessageAttempt")
      .def(nb::init<Post&, Planner&, std::shared_ptr<Recipe>, std::shared_ptr<Recipe>, int, int>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("call", &MessageAttempt::call, "sent"_a.none(), "received"_a.none(), "tag"_a.none(), "patience"_a);
}

}  // namespace distcomm
