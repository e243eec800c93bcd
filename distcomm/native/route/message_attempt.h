// Takes a send, recv or sendrecv of host tensors from its arguments to its result without returning to Python.
// distcomm/p2p/messenger.py goes on from wherever this stops.
#pragma once

#include "p2p/post.h"
#include "route/first_attempt.h"

namespace distcomm {

// The transfers of one call. They are ended with this at the latest, so an exception cannot leave one open.
class Transfers {
 public:
  explicit Transfers(Post& post) : post_(&post) {}
  Transfers(Transfers&&) = default;
  ~Transfers() { end(); }

  void send(int to, int tag, bool duplex, const std::string& description, int64_t bytes, int64_t offer = 0) {
    sending = post_->send(to, tag, duplex, description, bytes, offer);
  }
  void receive(int source, int tag, bool duplex) { receiving = post_->receive(source, tag, duplex); }
  void end();

  bool loaded() const { return plan_ != nullptr; }  // whether the one that receives has been given its tensors
  nb::object finish(nb::handle out);                // its result, once it has filled those

  std::shared_ptr<Transfer> sending, receiving;
  nb::object failure = nb::none();  // It stopped the attempt, and may not come again.

 private:
  friend class MessageAttempt;
  Post* post_;
  std::shared_ptr<Plan> plan_;
};

class MessageAttempt {
 public:
  MessageAttempt(Post& post, Planner& planner, std::shared_ptr<Recipe> send, std::shared_ptr<Recipe> receive, int size,
                 int max_tag)
      : post_(post),
        planner_(planner),
        send_(std::move(send)),
        receive_(std::move(receive)),
        size_(size),
        max_tag_(max_tag) {}

  // `sent` is None or (x, to), and `received` is None or (source, out). Gives the call's result, or else its Transfers:
  // if the call needs Python, or a wait outlasts `patience` seconds.
  nb::object call(nb::handle sent, nb::handle received, nb::handle tag, double patience) const;

 private:
  bool begin(nb::handle sent, nb::handle received, nb::handle tag, std::optional<Tensors>& outputs,
             Transfers& call) const;
  bool complete(std::optional<Tensors>& outputs, double patience, Transfers& call) const;
  bool load(Tensors& outputs, Transfers& call) const;

  Post& post_;
  Planner& planner_;
  const std::shared_ptr<Recipe> send_, receive_;
  const int size_, max_tag_;
};

}  // namespace distcomm
