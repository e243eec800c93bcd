#include "wire/leaders.h"

#include <cstring>

#include "loops/instruction_set.h"

namespace distcomm {

bool Leaders::agree(uint64_t digest) { return disseminate(digest, {}); }

bool Leaders::agree(uint64_t digest, std::vector<Outgoing>& sends, std::vector<Incoming>& receives) {
  const Incoming wanted = cut_piggyback(receives, at(-1));
  if (!disseminate(digest, cut_piggyback(sends, at(1)))) return false;
  // It may be bound for an output, so it has waited for the agreement.
  if (wanted.bytes) loops.move_bytes(wanted.data, layout_.spare + sizeof digest, wanted.bytes, false);
  return true;
}

int Leaders::piggyback_length(int chunk_bytes) const {
  const bool whole =
      chunk_bytes <= layout_.piggyback_bytes + Messages::kCrumb || (paired() && !messages_.cuts_chunks());
  return whole ? chunk_bytes : layout_.piggyback_bytes;
}

template <class Chunk>
Chunk Leaders::cut_piggyback(std::vector<Chunk>& chunks, int peer) const {
  const auto chunk = std::find_if(chunks.begin(), chunks.end(), [&](Chunk each) { return each.peer == peer; });
  if (chunk == chunks.end() || piggyback_length(chunk->bytes) + (int)sizeof(uint64_t) > longest_header()) return {};
  Chunk piggyback = *chunk;
  piggyback.bytes = piggyback_length(chunk->bytes);
  chunk->data += piggyback.bytes, chunk->bytes -= piggyback.bytes;
  return piggyback;
}

// After log2(islands) turns every leader has heard, at first or second hand, from every other.
bool Leaders::disseminate(uint64_t digest, Outgoing piggyback) {
  for (int distance = 1; distance < count(); distance *= 2, piggyback = {}) {
    header_.assign((const char*)&digest, (const char*)(&digest + 1));
    header_.insert(header_.end(), piggyback.data, piggyback.data + piggyback.bytes);
    // Only the first turn's headers carry data, and later ones leave that where it is.
    messages_.receive(layout_.spare, distance == 1 ? longest_header() : sizeof digest, at(-distance), kHeaderTag,
                      received_);
    messages_.send(header_.data(), header_.size(), at(distance), kHeaderTag, false, sent_);
    waiter_.until_done(received_);
    if (memcmp(layout_.spare, &digest, sizeof digest)) digest = kRefusal;
    waiter_.until_done(sent_);
  }
  return digest != kRefusal;
}

void Leaders::abandon_messages() {
  messages_.abandon(received_, true);
  messages_.abandon(sent_, false);
}

}  // namespace distcomm
