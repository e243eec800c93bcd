#include "leaders.h"

#include "instruction_set.h"

namespace distcomm {

bool Leaders::agree(uint64_t digest) { return disseminate(digest, tags_.of(digest), {}, {}); }

bool Leaders::agree(uint64_t digest, std::vector<Outgoing>& sends, std::vector<Incoming>& receives) {
  const int tag = tags_.of(digest);
  if (tag == tags_.plain()) return disseminate(digest, tag, {}, {});
  const Outgoing rider = cut_rider(sends, at(1));
  const Incoming wanted = cut_rider(receives, at(-1));
  // It may be bound for an output. Between two ranks its arrival is the agreement; among more, another may yet refuse.
  Incoming awaited = wanted;
  if (!paired()) awaited.data = layout_.spare;
  if (!disseminate(digest, tag, rider, awaited)) return false;
  if (wanted.bytes && !paired()) loops.move_bytes(wanted.data, awaited.data, wanted.bytes, false);
  return true;
}

int Leaders::rider_length(int chunk_bytes) const {
  const bool whole = chunk_bytes <= layout_.rider_bytes + Messages::kCrumb || (paired() && !messages_.cuts_chunks());
  return whole ? chunk_bytes : layout_.rider_bytes;
}

template <class Chunk>
Chunk Leaders::cut_rider(std::vector<Chunk>& chunks, int peer) const {
  const auto chunk = std::find_if(chunks.begin(), chunks.end(), [&](Chunk each) { return each.peer == peer; });
  if (chunk == chunks.end()) return {};
  Chunk rider = *chunk;
  rider.bytes = rider_length(chunk->bytes);
  chunk->data += rider.bytes, chunk->bytes -= rider.bytes;
  return rider;
}

// After log2(islands) turns every leader has heard, at first or second hand, from every other.
bool Leaders::disseminate(uint64_t digest, int tag, Outgoing rider, Incoming awaited) {
  for (int distance = 1; distance < count(); distance *= 2, rider = {}, awaited = {}) {
    told_ = heard_ = digest;
    if (!rider.bytes) rider.data = (const char*)&told_, rider.bytes = sizeof told_;
    if (!awaited.bytes) awaited.data = (char*)&heard_, awaited.bytes = sizeof heard_;
    messages_.receive(awaited.data, awaited.bytes, at(-distance), tag, received_);
    messages_.send(rider.data, rider.bytes, at(distance), tag, false, sent_);
    if (!await_header(at(-distance)) || heard_ != digest) digest = kRefusal, tag = tags_.plain();
    waiter_.until_done(sent_);
  }
  if (digest != kRefusal && tag == tags_.plain()) tags_.learn(digest);
  tags_.end_round();
  return digest != kRefusal;
}

// False if the header has another tag than the receive that was posted for it. It is then discarded.
bool Leaders::await_header(int peer) {
  const uint64_t earlier_waits = waiter_.long_waits();
  std::optional<int> other;
  const auto arrived = [&] {
    if (messages_.done(received_)) return true;
    if (waiter_.long_waits() == earlier_waits || !messages_.any_pending(peer)) return false;  // too slow for the spin
    if (messages_.done(received_)) return true;
    other = tags_.find([&](int tag) { return messages_.pending(peer, tag); });
    return other.has_value();
  };
  waiter_.until(arrived, Waiter::kRequestSpins);
  if (!other) return true;
  messages_.cancel(received_);
  waiter_.until_done(received_);
  messages_.receive(layout_.spare, layout_.spare_bytes, peer, *other, received_);
  waiter_.until_done(received_);
  return false;
}

void Leaders::abandon_messages() {
  messages_.abandon(received_, true);
  messages_.abandon(sent_, false);
}

}  // namespace distcomm
