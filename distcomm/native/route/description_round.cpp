#include "route/description_round.h"

#include <unordered_map>

#include "exchange/rounds.h"

namespace distcomm {
namespace {

// Every rank sends one of these. A longer description takes a second exchange, in which equal ones travel only once.
struct Summary {
  Hash hash;
  int64_t bytes, notes;
  char start[224];

  bool is_whole() const { return bytes <= (int64_t)sizeof start; }
  std::string_view text() const { return {start, std::min<size_t>(bytes, sizeof start)}; }
};

constexpr uint64_t kDescribing = 2;  // No call has an even digest.

}  // namespace

DescriptionRound::DescriptionRound(Wire& wire, int rank, int size, std::shared_ptr<Schedules> schedules)
    : wire_(wire),
      rank_(rank),
      size_(size),
      schedules_(std::move(schedules)),
      summaries_(all_gather(std::vector<int64_t>(size, sizeof(Summary)))) {}

// From slot 0 of each rank to slot 1 of all. The lengths are in bytes.
Exchange DescriptionRound::all_gather(const std::vector<int64_t>& lengths) const {
  Lanes lanes{{false, {{{1}, {1}, {1}}}}, 0, std::vector<Segments>(size_), std::vector<Segments>(size_)};
  AllLanes all;
  for (int rank = 0; rank < size_; all.kept_bytes += lengths[rank++]) {
    if (!lengths[rank]) continue;
    if (rank == rank_) lanes.sent[rank].push_back({0, lengths[rank], 0, 0, false, nullptr});
    lanes.kept[rank].push_back({0, lengths[rank], all.kept_bytes, 1, false, nullptr});
    lanes.longest = std::max(lanes.longest, lengths[rank]);
  }
  all.host.push_back(std::move(lanes));
  return make_exchange(all, *schedules_, Op::sum, 1, kDescribing);
}

// Sets the lengths of the descriptions that have yet to travel.
void DescriptionRound::read_summaries(Heard& heard, std::vector<int64_t>& lengths) const {
  const auto* summaries = (const Summary*)heard.summaries.data();
  Descriptions& all = heard.descriptions;
  std::unordered_map<Hash, int, Hash::ForMaps> indices;
  Digest digest;
  for (int rank = 0; rank < size_; ++rank) {
    const Summary& summary = summaries[rank];
    const auto [place, is_new] = indices.try_emplace(summary.hash, all.distinct.size());
    if (is_new) all.distinct.push_back({rank, summary.text()});
    all.index_of.push_back(place->second);
    digest.add(summary.hash);
    heard.notes.push_back(summary.notes);
    if (flags_of(summary.text()) & kFailed) heard.failed.push_back(rank);
    heard.has_gpu_tensors |= bool(flags_of(summary.text()) & kHasGpuTensors);
  }
  all.digest = digest.value();
  if (!heard.failed.empty()) all.distinct = {all.distinct[all.index_of[heard.failed[0]]]};
  const bool needs_texts = all.distinct.size() > 1 || !heard.failed.empty();
  for (const auto& [rank, text] : all.distinct)
    if (needs_texts && !summaries[rank].is_whole()) lengths[rank] = summaries[rank].bytes;
}

// Gives false if some rank had no room for the texts. That rank then reports this as its failure.
bool DescriptionRound::attempt(std::string& description, int64_t notes, Heard& heard) {
  heard.summaries.resize((size_ + 1) * sizeof(Summary) / sizeof(int64_t));
  Summary* own = new ((Summary*)heard.summaries.data() + size_)
      Summary{Digest::hash_of(description), (int64_t)description.size(), notes, {}};
  description.copy(own->start, sizeof own->start);
  char* addresses[] = {(char*)own, (char*)heard.summaries.data()};
  if (!exchange(summaries_, wire_, addresses, false)) throw std::runtime_error("the ranks are out of step");
  std::vector<int64_t> lengths(size_);
  read_summaries(heard, lengths);
  int64_t total = 0;
  for (int64_t length : lengths) total += length;
  if (!total) return true;

  try {
    heard.texts.resize(total / sizeof(int64_t));
  } catch (const std::bad_alloc&) {
    description = describe_failure("MemoryError: there is no memory for the ranks' descriptions of the call");
    return agree(wire_, kRefusal);
  }
  addresses[0] = description.data(), addresses[1] = (char*)heard.texts.data();
  if (!exchange(all_gather(lengths), wire_, addresses, false)) return false;
  const char* next = addresses[1];
  for (auto& [rank, text] : heard.descriptions.distinct)
    if (lengths[rank]) text = {std::exchange(next, next + lengths[rank]), (size_t)lengths[rank]};
  return true;
}

Heard DescriptionRound::run(std::string description, int64_t notes) {
  for (;;) {
    Heard heard;
    try {
      if (attempt(description, notes, heard)) return heard;
    } catch (...) {
      // MPI may still use the buffers of the messages that were given up, so they are never freed.
      new std::pair(std::move(description), std::move(heard));
      throw;
    }
  }
}

}  // namespace distcomm
