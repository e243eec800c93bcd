// The header round among the first ranks of the islands, over MPI.
#pragma once

#include "header_tags.h"
#include "waiter.h"

namespace distcomm {

// A digest that no plan has: a rank posts it when it cannot go ahead.
constexpr uint64_t kRefusal = 0;

struct LeadersLayout {
  std::vector<int> ranks;
  int own;          // this island's index among them
  int rider_bytes;  // the most of a chunk that serves as a header, where it must be copied; at most one packet
  char* spare;      // room for any header
  int spare_bytes;
};

class Leaders {
 public:
  Leaders(LeadersLayout layout, const Messages& messages, Waiter& waiter)
      : layout_(std::move(layout)), messages_(messages), waiter_(waiter) {}

  int count() const { return layout_.ranks.size(); }

  // Whether every leader posted this digest. The start of one chunk each way may serve as the header, and is then cut off.
  bool agree(uint64_t digest, std::vector<Outgoing>& sends, std::vector<Incoming>& receives);
  bool agree(uint64_t digest);
  int rider_length(int chunk_bytes) const;

  void abandon_messages();

 private:
  bool paired() const { return count() == 2; }
  int at(int distance) const { return layout_.ranks[(layout_.own + count() + distance) % count()]; }
  template <class Chunk>
  Chunk cut_rider(std::vector<Chunk>& chunks, int peer, bool in_letter) const;
  // A digest with no tag of its own travels in a letter: one message, with a copy of the rider behind the digest.
  int longest_letter() const { return layout_.rider_bytes + Messages::kCrumb; }
  Outgoing write_letter(uint64_t digest, Outgoing rider);
  bool disseminate(uint64_t digest, int tag, Outgoing rider, Incoming awaited);
  bool await_header(int peer);

  LeadersLayout layout_;
  const Messages& messages_;
  Waiter& waiter_;
  HeaderTags tags_;
  Parcel sent_, received_;
  uint64_t told_ = kRefusal, heard_ = kRefusal;  // the content of headers that carry no chunk
  std::vector<char> letter_;
};

}  // namespace distcomm
