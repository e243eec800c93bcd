#include "wire.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "instruction_set.h"

namespace distcomm {
namespace {

constexpr size_t kSendsInFlight = 8;  // more would only queue at the link, and crowd the receivers
constexpr int kFlagSpins = 1000, kRequestSpins = 100;  // each some tens of microseconds
constexpr double kProgressEvery = 100e-6, kLongestNap = 500e-6, kSleepAfter = 5e-3, kWatchEvery = 10e-3;
// A yield is the cheapest way to hand over a core, but Linux may keep picking ranks that wait over the one with work.
constexpr int kYieldsBeforeBell = 32;

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void relax() {
#ifdef __x86_64__
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// Between AMD's chiplets, slots travel past the cache (cache_distance.h), so there are no lines to keep.
Wire::Wire(WireLayout layout, const MpiApi& api, Watch watch)
    : layout_(std::move(layout)), swaps_banks_(layout_.mates == 2 && one_island() && !is_amd()),
      messages_(api, layout_.whole_bytes), watch_(std::move(watch)), distance_(layout_.mates) {}

// Spins, then yields, then sleeps: the peer may need this very core.
template <class Ready>
void Wire::wait(Ready ready, int spins, Bell* bell) {
  if (layout_.crowded || background) spins = 1;
  for (int spin = 0; spin < spins; ++spin) {
    if (ready()) return;
    relax();
  }
  const uint64_t number = ++waits_;
  const double start = now();
  double progress_at = kProgressEvery, watch_at = kWatchEvery;
  for (int64_t turn = 0; !ready(); ++turn) {
    double elapsed = now() - start;
    if (elapsed > progress_at) {
      messages_.pending(layout_.rank, kDataTag);  // a peer may be stuck behind one of the caller's own sends
      progress_at = elapsed + kProgressEvery;
    }
    if (elapsed > watch_at) {
      watch_(number, elapsed);
      watch_at = elapsed + kWatchEvery;
    }
    const double nap = std::clamp(elapsed / 32, kProgressEvery, kLongestNap);
    if (bell && turn >= kYieldsBeforeBell)
      bell->sleep_unless(ready, nap);
    else if (elapsed < kSleepAfter)
      sched_yield();
    else
      std::this_thread::sleep_for(std::chrono::duration<double>(nap));  // at most 3% late
  }
  waited += now() - start;
}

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
  wait([&] { return (mate = first_behind(mate)) == layout_.mates; }, kFlagSpins, bell());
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
  publish(layout_.mate == 0 ? agree_with_leaders(digest, {}, {}) : kRefusal);
  await_mates();
  return posted(0) != kRefusal;
}

bool Wire::agree_flat(uint64_t digest, std::vector<Outgoing>& sends, std::vector<Incoming>& receives) {
  if (tags_.of(digest) == tags_.plain()) return agree_with_leaders(digest, {}, {}) != kRefusal;
  const Outgoing rider = cut_rider(sends, leader(1));
  const Incoming wanted = cut_rider(receives, leader(-1));
  // It may be bound for an output. Between two ranks its arrival is the agreement; among more, another may yet refuse.
  Incoming awaited = wanted;
  if (!paired()) awaited.data = spare();
  if (agree_with_leaders(digest, rider, awaited) == kRefusal) return false;
  if (wanted.bytes && !paired()) loops.move_bytes(wanted.data, awaited.data, wanted.bytes, false);
  return true;
}

template <class Chunk>
Chunk Wire::cut_rider(std::vector<Chunk>& chunks, int peer) const {
  const auto chunk = std::find_if(chunks.begin(), chunks.end(), [&](Chunk each) { return each.peer == peer; });
  if (chunk == chunks.end()) return {};
  Chunk rider = *chunk;
  rider.bytes = messages_.first_length(chunk->bytes);
  if (!paired()) rider.bytes = std::min(rider.bytes, layout_.rider_bytes);
  chunk->data += rider.bytes, chunk->bytes -= rider.bytes;
  return rider;
}

int Wire::leader(int distance) const {
  const int count = layout_.leaders.size();
  return layout_.leaders[(layout_.island + count + distance) % count];
}

// Dissemination: after log2(islands) rounds every leader has heard, at first or second hand, from every other.
uint64_t Wire::agree_with_leaders(uint64_t digest, Outgoing rider, Incoming awaited) {
  for (int distance = 1; distance < (int)layout_.leaders.size(); distance *= 2, rider = {}, awaited = {}) {
    const int tag = tags_.of(digest), from = leader(-distance);
    told_ = heard_ = digest;
    if (!rider.bytes) rider.data = (const char*)&told_, rider.bytes = sizeof told_;
    if (!awaited.bytes) awaited.data = (char*)&heard_, awaited.bytes = sizeof heard_;
    messages_.receive(awaited.data, awaited.bytes, from, tag, receives_[0]);
    messages_.send(rider.data, rider.bytes, leader(distance), tag, false, next_send());
    if (!await_header(from) || heard_ != digest) digest = kRefusal;
    await_oldest_send();
  }
  if (digest != kRefusal) tags_.learn(digest);
  tags_.end_round();
  return digest;
}

// False if the header has another tag than the receive that was posted for it. It is then discarded.
bool Wire::await_header(int peer) {
  const uint64_t earlier_waits = waits_;
  std::optional<int> other;
  const auto arrived = [&] {
    if (messages_.done(receives_[0])) return true;
    if (waits_ == earlier_waits || !messages_.any_pending(peer)) return false;  // the search is too slow for the spin
    if (messages_.done(receives_[0])) return true;
    other = tags_.find([&](int tag) { return messages_.pending(peer, tag); });
    return other.has_value();
  };
  wait(arrived, kRequestSpins);
  if (!other) return true;
  messages_.cancel(receives_[0]);
  await_receive(0);
  messages_.receive(spare(), layout_.bank_bytes, peer, *other, receives_[0]);
  await_receive(0);
  return false;
}

Parcel& Wire::next_send() {
  if (sends_.size() == kSendsInFlight) await_oldest_send();
  return sends_.emplace_back(Send{{}, tick_}).parcel;
}

void Wire::send(Outgoing chunk, bool paced) {
  messages_.send(chunk.data, chunk.bytes, chunk.peer, kDataTag, paced, next_send());
}

void Wire::await_oldest_send() {
  wait([&] { return messages_.done(sends_.front().parcel); }, kRequestSpins);
  sends_.pop_front();
}

void Wire::await_sends_before(uint64_t tick) {
  while (!sends_.empty() && sends_.front().tick < tick) await_oldest_send();
}

void Wire::receive(Incoming chunk) {
  if (chunk.number >= receives_.size()) receives_.resize(chunk.number + 1);
  messages_.receive(chunk.data, chunk.bytes, chunk.peer, kDataTag, receives_[chunk.number]);
}

void Wire::await_receive(size_t number) {
  wait([&] { return messages_.done(receives_[number]); }, kRequestSpins);
}

void Wire::abandon_messages() {
  for (Parcel& parcel : receives_) messages_.abandon(parcel, true);
  for (Send& send : sends_) messages_.abandon(send.parcel, false);
  sends_.clear();
}

}  // namespace distcomm
