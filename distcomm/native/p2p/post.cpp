#include "p2p/post.h"
#include "exchange/gil.h"

namespace distcomm {

Post::Post(PostLayout layout, const Wire& wire)
    : layout_(std::move(layout)),
      messages_(wire.messages()),
      oversubscribed_(wire.oversubscribed()),
      local_rank_of_(layout_.local_peers.back() + 1, -1) {
  for (size_t local_rank = 0; local_rank < layout_.local_peers.size(); ++local_rank)
    local_rank_of_[layout_.local_peers[local_rank]] = local_rank;
}

Line Post::line(int peer, int tag, int sender) const {
  if (closed_) throw std::invalid_argument("this group is closed");
  const bool near = peer < (int)local_rank_of_.size() && local_rank_of_[peer] >= 0;
  const uintptr_t pipes = near ? layout_.pipes + local_rank_of_[sender] * Pipe::kPerRank * Pipe::kBytes : 0;
  return {messages_, peer, layout_.first_tag + tag, layout_.note_tag, layout_.chunk_bytes, pipes};
}

std::shared_ptr<Transfer> Post::send(int to, int tag, bool duplex, const std::string& description, int64_t bytes,
                                     int64_t offer) {
  return enqueue(std::make_shared<Sending>(line(to, tag, layout_.rank), duplex, description, bytes, offer), true);
}

std::shared_ptr<Transfer> Post::receive(int source, int tag, bool duplex) {
  return enqueue(std::make_shared<Receiving>(line(source, tag, source), duplex), false);
}

std::shared_ptr<Transfer> Post::enqueue(std::shared_ptr<Transfer> transfer, bool sends) {
  transfer->sends_ = sends;
  transfer->before_ = std::exchange(last_[key_of(*transfer)], transfer);
  ++open_;
  return transfer;
}

void Post::end(Transfer& ended) {
  const std::shared_ptr<Transfer> transfer = ended.shared_from_this();
  if (transfer->turn_ != Transfer::kOpen) return;
  --open_;
  const std::shared_ptr<Transfer> before = std::move(transfer->before_);
  if (transfer->under_way() || (before && before->turn_ != Transfer::kEnded)) {
    abandoned_.push_back(transfer);
    transfer->turn_ = Transfer::kAbandoned;
    return;
  }
  transfer->turn_ = Transfer::kEnded;
  const auto last = last_.find(key_of(*transfer));
  if (last != last_.end() && last->second == transfer && !transfer->put_back_) last_.erase(last);
  const auto tensors = std::move(transfer->tensors_);  // the next in line would keep them
}

bool Post::stranded(const Transfer& transfer) const {
  return transfer.before_ && transfer.before_->turn_ == Transfer::kAbandoned;
}

std::optional<double> Post::waited(const Transfer& transfer) const {
  return transfer.since_ ? std::optional(Waiter::now() - transfer.since_) : std::nullopt;
}

void Post::wait(Transfer* const* transfers, size_t count, double seconds, bool background) {
  WithoutGil released;
  const int spins = oversubscribed_ || background ? 0 : Waiter::kRequestSpins;
  const double start = Waiter::now();
  double progress_at = start + Waiter::kProgressEvery;
  for (int quiet_turns = 0;;) {
    const double now = Waiter::now();
    double latest = 0;
    bool attention = false, advanced = false;
    for (size_t at = 0; at < count; ++at) {
      Transfer& transfer = *transfers[at];
      const bool has_turn = !transfer.before_ || transfer.before_->turn_ == Transfer::kEnded;
      if (has_turn && (transfer.advance() || !transfer.since_)) transfer.since_ = now, advanced = true;
      attention |= wants_attention(transfer);
      latest = std::max(latest, transfer.since_);
    }
    if (attention || now >= start + seconds || (background && woken_.exchange(false))) return;
    if (now > progress_at)
      messages_.pending(layout_.rank, 0), progress_at = now + Waiter::kProgressEvery;  // as Waiter does
    if (advanced)
      quiet_turns = 0;
    else if (quiet_turns++ < spins)
      Waiter::relax();
    else
      Waiter::pause(now - (latest ? latest : start));
  }
}

void Post::close() {
  closed_ = true;
  const auto last = std::move(last_);  // freeing tensors may run any Python code
  const auto abandoned = std::move(abandoned_);
  // A rank that has left takes what was sent to it, to discard it, whenever it next tidies up.
  static auto& kept_for_good = *new std::vector<std::shared_ptr<Transfer>>;
  std::copy_if(abandoned.begin(), abandoned.end(), std::back_inserter(kept_for_good),
               std::mem_fn(&Transfer::lends_memory));
}

}  // namespace distcomm
