// Takes a thread that holds the GIL into a group's wire, for a header round or an exchange.
#pragma once

#include <nanobind/nanobind.h>

#include "exchange/exchange.h"
#include "exchange/gil.h"

namespace distcomm {

// While one exists, no other call starts on the group. It is made in C++, so that no exception can skip its release.
class Turn {
 public:
  explicit Turn(Wire* wire) : wire_(wire) {  // The wire is free, or null.
    if (wire_) wire_->holder = PyThread_get_thread_ident();
  }
  Turn(const Turn&) = delete;
  ~Turn() {
    if (wire_) wire_->holder = 0;
  }

 private:
  Wire* wire_;
};

// Runs `body` without the GIL. It gives whether the ranks agreed.
template <class Body>
bool enter(Wire& wire, Body body) {
  bool agreed;
  try {
    const WithoutGil released;
    agreed = body();
  } catch (...) {
    wire.abandon_messages();
    wire.out_of_step = true;
    ++wire.claims;
    throw;
  }
  wire.refused = !agreed;
  return agreed;
}

// Waking the background thread and being woken by it takes about this long, so an async call may take as long instead.
constexpr double kHandingOver = 50e-6;

inline bool agree(Wire& wire, uint64_t digest) {
  return enter(wire, [&] { return wire.agree(digest); });
}

inline bool exchange(const Exchange& exchange, Wire& wire, Addresses addresses, bool in_place) {
  return enter(wire, [&] { return exchange.run(wire, addresses, in_place); });
}

}  // namespace distcomm
