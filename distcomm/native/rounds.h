// Takes a thread that holds the GIL into a group's wire, for a header round or an exchange.
#pragma once

#include <nanobind/nanobind.h>

#include <utility>

#include "exchange.h"

namespace distcomm {

// While one exists, no other thread starts a call.
class Running {
 public:
  explicit Running(Wire& wire) : wire_(wire), before_(std::exchange(wire.running, true)) {}
  Running(const Running&) = delete;
  ~Running() { wire_.running = before_; }

 private:
  Wire& wire_;
  bool before_;
};

// Runs `body` as the one thread inside the wire, without the GIL.
template <class Body>
bool enter(Wire& wire, Body body) {
  const Running running(wire);
  nanobind::gil_scoped_release released;
  try {
    return body();
  } catch (...) {
    wire.abandon_messages();
    ++wire.claims;  // for good: the ranks are out of step
    throw;
  }
}

// Waking the background thread and being woken by it takes about this long, so an async call may take as long instead.
constexpr double kHandingOver = 50e-6;

// Whether an async call had better run on its caller's thread, at once: it is short, and all ranks are there.
inline bool is_due(const Exchange& exchange, Wire& wire) {
  return !wire.claims && !wire.running && exchange.is_short() && wire.meet(kHandingOver);
}

inline bool agree(Wire& wire, uint64_t digest) {
  return enter(wire, [&] { return wire.agree(digest); });
}

inline bool exchange(const Exchange& exchange, Wire& wire, Addresses addresses, bool in_place) {
  return enter(wire, [&] { return exchange.run(wire, addresses, in_place); });
}

}  // namespace distcomm
