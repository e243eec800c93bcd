// The header round among the first ranks of the islands, over MPI.
#pragma once

#include "wire/waiter.h"

namespace distcomm {

// A digest that no plan has: a rank posts it when it cannot go ahead.
constexpr uint64_t kRefusal = 0;
constexpr int kHeaderTag = 0, kDataTag = 1;

struct LeadersLayout {
  std::vector<int> ranks;
  int own;              // this island's index among them
  int piggyback_bytes;  // the most of a chunk that travels in a header; at most one packet
  char* spare;          // room for any header
};

class Leaders {
 public:
  Leaders(LeadersLayout layout, const Messages& messages, Waiter& waiter)
      : layout_(std::move(layout)), messages_(messages), waiter_(waiter) {}

  int count() const { return layout_.ranks.size(); }

  // Whether every leader posted this digest. The start of one chunk each way may travel behind the digest, and is
  // then cut off the chunk.
  bool agree(uint64_t digest, std::vector<Outgoing>& sends, std::vector<Incoming>& receives);
  bool agree(uint64_t digest);
  int piggyback_length(int chunk_bytes) const;

  void abandon_messages();

 private:
  bool paired() const { return count() == 2; }
  int at(int distance) const { return layout_.ranks[(layout_.own + count() + distance) % count()]; }
  template <class Chunk>
  Chunk cut_piggyback(std::vector<Chunk>& chunks, int peer) const;
  int longest_header() const { return layout_.piggyback_bytes + Messages::kCrumb; }
  bool disseminate(uint64_t digest, Outgoing piggyback);

  LeadersLayout layout_;
  const Messages& messages_;
  Waiter& waiter_;
  Requests sent_, received_;
  std::vector<char> header_;
};

}  // namespace distcomm
