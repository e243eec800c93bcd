// A group's point-to-point messages: their order, and the wait for them.
//
// A transfer is advanced by the one thread that waits for it, so none takes a lock. All else here needs the GIL.
#pragma once

#include <map>
#include <tuple>

#include "p2p/transfer.h"
#include "wire/wire.h"

namespace distcomm {

// As in distcomm/host/transport.py.
struct PostLayout {
  int rank;
  std::vector<int> local_peers;  // the ranks of the island
  uintptr_t pipes;               // theirs, in that order
  int chunk_bytes, note_tag, first_tag;
};

class Post {
 public:
  Post(PostLayout layout, const Wire& wire);
  Post(const Post&) = delete;

  // Each waits for those begun before it with the same peer and tag to be ended.
  std::shared_ptr<Transfer> send(int to, int tag, bool duplex, const std::string& description, int64_t bytes,
                                 int64_t offer);
  std::shared_ptr<Transfer> receive(int source, int tag, bool duplex);
  // One that is under way is abandoned: it strands those behind it, and is kept, since MPI may still use its memory.
  void end(Transfer& transfer);
  bool stranded(const Transfer& transfer) const;
  std::optional<double> waited(
      const Transfer& transfer) const;  // seconds since it last advanced, once its turn has come
  bool wants_attention(const Transfer& transfer) const {
    return !transfer.busy() || transfer.stalled() || stranded(transfer);
  }
  bool idle() const { return !open_; }

  // Advances these without the GIL, until one wants attention, but not beyond `seconds`.
  // The background's wait also ends on `wake`.
  void wait(Transfer* const* transfers, size_t count, double seconds, bool background);
  void wake() { woken_ = true; }

  void close();  // once no rank sends any more

 private:
  using Key = std::tuple<bool, int, int>;
  static Key key_of(const Transfer& transfer) { return {transfer.sends_, transfer.line_.peer, transfer.line_.tag}; }
  Line line(int peer, int tag, int sender) const;
  std::shared_ptr<Transfer> enqueue(std::shared_ptr<Transfer> transfer, bool sends);

  PostLayout layout_;
  const Messages& messages_;
  bool oversubscribed_, closed_ = false;
  std::vector<int> local_rank_of_;  // by rank; -1 on another island
  std::map<Key, std::shared_ptr<Transfer>> last_;
  std::vector<std::shared_ptr<Transfer>> abandoned_;
  int64_t open_ = 0;
  std::atomic<bool> woken_ = false;
};

}  // namespace distcomm
