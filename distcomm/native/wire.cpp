#include "wire.h"

#include <utility>

namespace distcomm {
namespace {

constexpr size_t kSendsInFlight = 8;  // more would only queue at the link, and crowd the receivers

}  // namespace

Wire::Wire(WireLayout layout, const MpiApi& api, Waiter::Watch watch)
    : layout_(std::move(layout)), messages_(api, layout_.whole_bytes),
      waiter_(messages_, layout_.rank, layout_.crowded, std::move(watch)),
      leaders_({layout_.leaders, layout_.island, layout_.rider_bytes, inbox(1), (int)layout_.bank_bytes}, messages_, waiter_),
      distance_(layout_.mates) {}

void Wire::publish(uint64_t digest) {
  Control& own = control(layout_.mate);
  own.probes[tick_ % 2].line.store(tick_, std::memory_order_relaxed);
  own.digests[tick_ % 2].store(digest, std::memory_order_relaxed);
  own.ticks.store(++tick_, std::memory_order_release);
  if (!bell()) return;
  std::atomic_thread_fence(std::memory_order_seq_cst);  // so that the last rank to publish sees that it is
  if (first_behind(0) == layout_.mates) bell()->ring();
}

int Wire::first_behind(int mate) const {
  while (mate < layout_.mates && control(mate).ticks.load(std::memory_order_acquire) >= tick_) ++mate;
  return mate;
}

void Wire::await_mates() {
  int mate = 0;
  waiter_.until([&] { return (mate = first_behind(mate)) == layout_.mates; }, Waiter::kFlagSpins, bell());
}

bool Wire::meet(double seconds) {
  if (!one_island()) return false;
  std::atomic<uint64_t>& own = control(layout_.mate).meeting;
  own.store(tick_ + 1, std::memory_order_relaxed);
  const double end = Waiter::now() + (crowded() ? 0 : seconds);
  for (int mate = 0; mate < layout_.mates;) {
    const Control& other = control(mate);
    if (std::max(other.meeting.load(std::memory_order_relaxed), other.ticks.load(std::memory_order_relaxed)) > tick_)
      ++mate;
    else if (Waiter::now() < end)
      Waiter::relax();
    else
      return own.store(0, std::memory_order_relaxed), false;
  }
  return true;
}

void Wire::sample_distance() {
  if (layout_.mates == 1) return;
  const int mate = (layout_.mate + 1 + tick_ % (layout_.mates - 1)) % layout_.mates;
  distance_.sample(mate, control(mate).probes[(tick_ - 1) % 2].line);
}

bool Wire::mates_posted(uint64_t digest) const {
  for (int mate = 0; mate < layout_.mates; ++mate)
    if (posted(mate) != digest) return false;
  return digest != kRefusal;
}

bool Wire::agree(uint64_t digest) {
  publish(digest);
  await_mates();
  if (!mates_posted(digest)) digest = kRefusal;
  if (one_island()) return digest != kRefusal;
  publish(layout_.mate == 0 && leaders_.agree(digest) ? digest : kRefusal);
  await_mates();
  return posted(0) != kRefusal;
}

void Wire::send(Outgoing chunk, bool paced) {
  if (sends_.size() == kSendsInFlight) await_oldest_send();
  messages_.send(chunk.data, chunk.bytes, chunk.peer, kDataTag, paced, sends_.emplace_back(Send{{}, tick_}).parcel);
}

void Wire::await_oldest_send() {
  waiter_.until_done(sends_.front().parcel);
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
  for (Parcel& parcel : receives_) messages_.abandon(parcel, true);
  for (Send& send : sends_) messages_.abandon(send.parcel, false);
  sends_.clear();
}

}  // namespace distcomm
