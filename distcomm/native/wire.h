// One rank's end of a group's host transports: shared banks within its island, MPI messages between islands.
//
// Time advances in ticks, which the ranks of an island count alike. During tick t a rank writes its own bank t % 3 and
// reads its mates' banks (t - 1) % 3. It publishes t as soon as its writes are done. So a mate that has published t - 1
// has finished all of t - 2, the last tick that read the bank about to be written: one counter a rank is enough.
//
// A pair of ranks may swap two banks instead. In each tick a rank reads what its mate left in one, and then writes its
// own chunk there, if it has one. A cache line then crosses between the cores once for each use, not twice.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "cache_distance.h"
#include "leaders.h"
#include "processor.h"

namespace distcomm {

constexpr int kBanks = 3;
// Large tensors start near a page's start. Banks start half a page off, since a load waits for any earlier store whose
// address ends in the same 12 bits.
constexpr int64_t kFirstBank = 6 << 10, kBesideBanks = 8 << 10;
constexpr int kDataTag = HeaderTags::kCount;  // the last of the wire's tags

struct WireLayout {
  int rank, mate, mates;     // the rank in the group; its index in its island; that island's size
  std::vector<int> leaders;  // the first rank of every island
  int island;                // this one's index among them
  uintptr_t shared;          // per mate: its counters, then its banks
  uintptr_t inbox;           // two private banks for what MPI receives
  int64_t bank_bytes;
  int whole_bytes;  // a shorter chunk is cut into messages that each fit a packet
  int rider_bytes;  // as in LeadersLayout
  bool flat;        // all ranks are mates, or none are
  bool crowded;     // more ranks than cores
  bool swaps_banks;
};

class Wire {
 public:
  Wire(WireLayout layout, const MpiApi& api, Waiter::Watch watch);
  Wire(const Wire&) = delete;  // its members refer to each other

  // The header round: whether every rank of the group posted this digest.
  bool agree(uint64_t digest);
  Leaders& leaders() { return leaders_; }  // which are all ranks, if none has a mate
  const Messages& messages() const { return messages_; }
  Waiter& waiter() { return waiter_; }
  bool one_island() const { return leaders_.count() == 1; }
  bool flat() const { return layout_.flat; }
  bool crowded() const { return layout_.crowded; }
  int mate() const { return layout_.mate; }
  bool alone() const { return layout_.mates == 1; }

  // Whether all ranks share this island, and enter their next call within `seconds`. This rank must then enter it at once.
  bool meet(double seconds);

  // Ends this rank's writes of the tick, with release ordering.
  void publish(uint64_t digest = kRefusal);
  // Waits, with acquire ordering, until every mate has published as much as this rank.
  void await_mates();
  // After await_mates: whether they all published this digest.
  bool mates_posted(uint64_t digest) const;

  // After await_mates: learns a little more about `mates_are_far`.
  void sample_distance();
  bool mates_are_far() const { return distance_.far(); }
  // On AMD, lines that several mates have read are not, and a loop that waits for them holds up its other stores.
  bool slots_are_quick_to_claim() const { return layout_.mates <= 2 || !is_amd(); }

  uint64_t tick() const { return tick_; }
  bool swaps_banks() const { return layout_.swaps_banks; }
  uint64_t uses_of_bank(uint64_t tick) const { return swaps_banks() ? tick / 2 : tick / kBanks; }  // before that tick
  char* bank(int mate, uint64_t tick) const {
    if (swaps_banks()) return region((mate + tick) % 2) + kFirstBank;
    return region(mate) + kFirstBank + tick % kBanks * layout_.bank_bytes;
  }
  char* inbox(uint64_t tick) const { return (char*)layout_.inbox + tick % 2 * layout_.bank_bytes; }

  void send(Outgoing chunk, bool paced);
  void await_sends_before(uint64_t tick);
  void receive(Incoming chunk);
  void await_receive(size_t number);
  void abandon_messages();

  bool running = false;  // a thread is inside a call; guarded by the GIL
  int64_t finished = 0;  // calls; guarded by the GIL
  int claims = 0;        // reasons for which calls must take the way through Python; guarded by the GIL

 private:
  struct Control {
    std::atomic<uint64_t> ticks;
    std::atomic<uint64_t> digests[2];  // a mate is at most one tick ahead of the slowest reader
    std::atomic<uint64_t> meeting;     // as `ticks` will be, while this rank waits in `meet`
    Bell bell;                         // the first mate's serves the island
    struct alignas(1024) {
      std::atomic<uint64_t> line;
    } probes[2];  // written with each tick and never polled, so that a read has to fetch it
  };
  struct Send {
    Parcel parcel;
    uint64_t tick;
  };

  char* region(int mate) const { return (char*)layout_.shared + mate * (kBesideBanks + kBanks * layout_.bank_bytes); }
  Control& control(int mate) const { return *(Control*)region(mate); }
  uint64_t posted(int mate) const { return control(mate).digests[(tick_ - 1) % 2].load(std::memory_order_relaxed); }
  Bell* bell() const { return layout_.crowded && !alone() ? &control(0).bell : nullptr; }
  int first_behind(int mate) const;
  void await_oldest_send();

  WireLayout layout_;
  Messages messages_;
  Waiter waiter_;
  Leaders leaders_;
  CacheDistance distance_;
  uint64_t tick_ = 0;
  std::deque<Send> sends_;
  std::vector<Parcel> receives_;
};

}  // namespace distcomm
