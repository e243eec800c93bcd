#include "wire/wire.h"

#include <utility>

namespace distcomm {
namespace {

constexpr size_t kSendsInFlight = 8;  // more would only queue at the link, and crowd the receivers

}  // namespace

Wire::Wire(WireLayout layout, const MpiApi& api, Waiter::Watch watch)
    : layout_(std::move(layout)),
      messages_(api, layout_.whole_bytes),
      waiter_(messages_, layout_.rank, layout_.oversubscribed, std::move(watch)),
      leaders_({layout_.leaders, layout_.island, layout_.piggyback_bytes, inbox(1)}, messages_, waiter_),
      distance_(layout_.local_size) {}

void Wire::publish(uint64_t digest) {
  Control& own = control(layout_.local_rank);
  own.probes[tick_ % 2].line.store(tick_, std::memory_order_relaxed);
  own.digests[tick_ % 2].store(digest, std::memory_order_relaxed);
  own.ticks.store(++tick_, std::memory_order_release);
  if (!futex()) return;
  std::atomic_thread_fence(std::memory_order_seq_cst);  // so that the last rank to publish sees that it is
  if (first_behind(0) == layout_.local_size) futex()->wake();
}

int Wire::first_behind(int local_rank) const {
  while (local_rank < layout_.local_size && control(local_rank).ticks.load(std::memory_order_acquire) >= tick_)
    ++local_rank;
  return local_rank;
}

void Wire::await_local_peers() {
  int local_rank = 0;
  waiter_.until([&] { return (local_rank = first_behind(local_rank)) == layout_.local_size; }, Waiter::kFlagSpins,
                futex());
}

bool Wire::meet(double seconds) {
  if (!one_island()) return false;
  std::atomic<uint64_t>& own = control(layout_.local_rank).meeting;
  own.store(tick_ + 1, std::memory_order_relaxed);
  const double end = Waiter::now() + (oversubscribed() ? 0 : seconds);
  for (int local_rank = 0; local_rank < layout_.local_size;) {
    const Control& other = control(local_rank);
    if (std::max(other.meeting.load(std::memory_order_relaxed), other.ticks.load(std::memory_order_relaxed)) > tick_)
      ++local_rank;
    else if (Waiter::now() < end)
      Waiter::relax();
    else
      return own.store(0, std::memory_order_relaxed), false;
  }
  return true;
}

void Wire::sample_distance() {
  if (layout_.local_size == 1) return;
  const int local_rank = (layout_.local_rank + 1 + tick_ % (layout_.local_size - 1)) % layout_.local_size;
  distance_.sample(local_rank, control(local_rank).probes[(tick_ - 1) % 2].line);
}

bool Wire::local_peers_posted(uint64_t digest) const {
  for (int local_rank = 0; local_rank < layout_.local_size; ++local_rank)
    if (posted(local_rank) != digest) return false;
  return digest != kRefusal;
}

bool Wire::agree(uint64_t digest) {
  publish(digest);
  await_local_peers();
  if (!local_peers_posted(digest)) digest = kRefusal;
  if (one_island()) return digest != kRefusal;
  publish(layout_.local_rank == 0 && leaders_.agree(digest) ? digest : kRefusal);
  await_local_peers();
  return posted(0) != kRefusal;
}

void Wire::send(Outgoing chunk, bool paced) {
  if (sends_.size() == kSendsInFlight) await_oldest_send();
  messages_.send(chunk.data, chunk.bytes, chunk.peer, kDataTag, paced, sends_.emplace_back(Send{{}, tick_}).requests);
}

void Wire::await_oldest_send() {
  waiter_.until_done(sends_.front().requests);
  sends_.pop_front();
}

void Wire::await_sends_before(uint64_t tick) {
  while (!sends_.empty() && sends_.front().tick < tick) await_oldest_send();
}

void Wire::receive(Incoming chunk) {
  if (chunk.number >= receives_.size()) receives_.resize(chunk.number + 1);
  messages_.receive(chunk.data, chunk.bytes, chunk.peer, kDataTag, receives_[chunk.number]);
}

void Wire::await_receive(size_t number) { waiter_.until_done(receives_[number]); }

void Wire::abandon_messages() {
  leaders_.abandon_messages();
  for (Requests& requests : receives_) messages_.abandon(requests, true);
  for (Send& send : sends_) messages_.abandon(send.requests, false);
  sends_.clear();
}

}  // namespace distcomm
