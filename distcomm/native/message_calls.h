// Takes a repeated send, recv or sendrecv of host tensors from its arguments to its result without Python.
#pragma once

#include "post.h"
#include "replay.h"

namespace distcomm {

// The transfers that a call has begun, if any. They are ended with this, whatever interrupts the call.
class Begun {
 public:
  explicit Begun(Post& post) : post_(&post) {}
  Begun(Begun&&) = default;
  ~Begun();

  bool loaded() const { return result_.is_valid(); }  // the one that receives
  nb::object finish();                                // its result, once it has moved that load

  std::shared_ptr<Transfer> sending, receiving;

 private:
  friend class MessageCalls;
  Post* post_;
  nb::object result_, finish_;
};

class MessageCalls {
 public:
  MessageCalls(Post& post, const Shortcuts& halves, int size, int max_tag)
      : post_(post), halves_(halves), size_(size), max_tag_(max_tag) {}

  // `sent` is None or (x, to), and `received` is None or (source, out). Gives the call's result, or else a Begun for
  // Python to go on with: if there is no plan, anything is wrong, or a wait outlasts `patience` seconds.
  nb::object replay(nb::handle sent, nb::handle received, nb::handle tag, double patience) const;

 private:
  bool begin(nb::handle sent, nb::handle received, nb::handle tag, std::optional<Tensors>& outputs, Begun& begun) const;
  bool complete(nb::handle out, std::optional<Tensors>& outputs, double patience, Begun& begun) const;
  bool load(nb::handle out, Tensors& outputs, Begun& begun) const;

  Post& post_;
  const Shortcuts& halves_;
  int size_, max_tag_;
};

}  // namespace distcomm
