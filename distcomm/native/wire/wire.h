// One rank's end of a group's host transports: shared banks within its island, MPI messages between islands.
//
// Time advances in ticks, which the ranks of an island count alike. During tick t a rank writes its own bank t % 3 and
// reads its local peers' banks (t - 1) % 3. It publishes t as soon as its writes are done. So a local peer that has
// published t - 1 has finished all of t - 2, the last tick that read the bank about to be written: one counter a rank
// is enough.
//
// A pair of ranks may swap two banks instead. In each tick a rank reads what its local peer left in one, and then
// writes its own chunk there, if it has one. A cache line then crosses between the cores once for each use, not twice.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "loops/tuning.h"
#include "wire/cache_distance.h"
#include "wire/leaders.h"

namespace distcomm {

constexpr int kBanks = 3;
// Large tensors start near a page's start. Banks start half a page off, since a load waits for any earlier store whose
// address ends in the same 12 bits.
constexpr int64_t kFirstBank = 6 << 10, kBesideBanks = 8 << 10;

struct WireLayout {
  int rank, local_rank, local_size;  // the rank in the group; its index in its island; that island's size
  std::vector<int> leaders;          // the first rank of every island
  int island;                        // this one's index among them
  uintptr_t shared;                  // per local peer: its counters, then its banks
  uintptr_t inbox;                   // two private banks for what MPI receives
  int64_t bank_bytes;
  int whole_bytes;      // a shorter chunk is cut into messages that each fit a packet
  int piggyback_bytes;  // as in LeadersLayout
  bool flat;            // all ranks are local peers, or none are
  bool oversubscribed;  // more ranks than cores
  bool swaps_banks;
};

class Wire {
 public:
  Wire(WireLayout layout, const MpiApi& api, Waiter::Watch watch);
  Wire(const Wire&) = delete;  // its members refer to each other

  // The header round: whether every rank of the group posted this digest.
  bool agree(uint64_t digest);
  Leaders& leaders() { return leaders_; }  // which are all ranks, if none has a local peer
  const Messages& messages() const { return messages_; }
  Waiter& waiter() { return waiter_; }
  bool one_island() const { return leaders_.count() == 1; }
  bool flat() const { return layout_.flat; }
  bool oversubscribed() const { return layout_.oversubscribed; }
  int local_rank() const { return layout_.local_rank; }
  bool alone() const { return layout_.local_size == 1; }

  // Whether all ranks share this island, and enter their next call within `seconds`. This rank must then enter it at
  // once.
  bool meet(double seconds);

  // Ends this rank's writes of the tick, with release ordering.
  void publish(uint64_t digest = kRefusal);
  // Waits, with acquire ordering, until every local peer has published as much as this rank.
  void await_local_peers();
  // After await_local_peers: whether they all published this digest.
  bool local_peers_posted(uint64_t digest) const;

  // After await_local_peers: learns a little more about `local_peers_are_far`.
  void sample_distance();
  bool local_peers_are_far() const { return distance_.far(); }
  // A loop that waits for a line which several local peers have read holds up its other stores.
  bool slots_are_quick_to_claim() const { return layout_.local_size <= 2 || !tuning.shared_lines_are_slow; }

  uint64_t tick() const { return tick_; }
  bool swaps_banks() const { return layout_.swaps_banks; }
  char* bank(int local_rank, uint64_t tick) const {
    if (swaps_banks()) return region((local_rank + tick) % 2) + kFirstBank;
    return region(local_rank) + kFirstBank + tick % kBanks * layout_.bank_bytes;
  }
  char* inbox(uint64_t tick) const { return (char*)layout_.inbox + tick % 2 * layout_.bank_bytes; }

  void send(Outgoing chunk, bool paced);
  void await_sends_before(uint64_t tick);
  void receive(Incoming chunk);
  void await_receive(size_t number);
  void abandon_messages();

  // The GIL guards these.
  unsigned long holder = 0;  // the thread that is inside a call
  int64_t finished = 0;      // calls
  int claims = 0;            // reasons for which a call cannot start at once, such as async calls ahead of it
  bool refused = false;      // The last header round failed, so the ranks' next round is a description round.
  bool out_of_step = false;  // An exception has ended a round half-way.

 private:
  struct Control {
    std::atomic<uint64_t> ticks;
    std::atomic<uint64_t> digests[2];  // a local peer is at most one tick ahead of the slowest reader
    std::atomic<uint64_t> meeting;     // as `ticks` will be, while this rank waits in `meet`
    Futex futex;                       // the first local peer's serves the island
    struct alignas(1024) {
      std::atomic<uint64_t> line;
    } probes[2];  // written with each tick and never polled, so that a read has to fetch it
  };
  struct Send {
    Requests requests;
    uint64_t tick;
  };

  char* region(int local_rank) const {
    return (char*)layout_.shared + local_rank * (kBesideBanks + kBanks * layout_.bank_bytes);
  }
  Control& control(int local_rank) const { return *(Control*)region(local_rank); }
  uint64_t posted(int local_rank) const {
    return control(local_rank).digests[(tick_ - 1) % 2].load(std::memory_order_relaxed);
  }
  Futex* futex() const { return layout_.oversubscribed && !alone() ? &control(0).futex : nullptr; }
  int first_behind(int local_rank) const;
  void await_oldest_send();

  WireLayout layout_;
  Messages messages_;
  Waiter waiter_;
  Leaders leaders_;
  CacheDistance distance_;
  uint64_t tick_ = 0;
  std::deque<Send> sends_;
  std::vector<Requests> receives_;
};

}  // namespace distcomm
