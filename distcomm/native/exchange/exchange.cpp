#include "exchange/exchange.h"

#include <algorithm>
#include <utility>

#include "copy/pages.h"
#include "copy/task.h"
#include "loops/instruction_set.h"

namespace distcomm {
namespace {

constexpr int64_t kLongChunk =
    16 << 10;  // below this, a chunk's time is latency, which non-temporal stores only add to

enum Walked { kInput, kOutput, kFresh, kOwnShard, kWalked };

struct Workspace {
  Segments rows[kWalked];
  std::vector<const char*> sources;
  std::vector<char*> landings;       // where each numbered receive puts its bytes; null if they need no more work
  std::vector<Outgoing> held_sends;  // until the header round has succeeded
  std::vector<Incoming> held_receives;
};

}  // namespace

Exchange::Exchange(std::shared_ptr<const Route> route, Slots slots, std::vector<Batch> batches, uint64_t digest,
                   int64_t touched_bytes)
    : route_(std::move(route)),
      slots_(slots),
      batches_(std::move(batches)),
      digest_(digest),
      touched_bytes_(touched_bytes) {
  for (Batch& batch : batches_) {
    batch.cut(slots.swapped, slots.lone_bytes);
    rounds_ += batch.rounds;
    for (int64_t length : batch.lengths) long_chunks_ |= length * batch.elements[kInputForm].size() >= kLongChunk;
  }
}

Chunk Exchange::chunk(int64_t round, int lane) const {
  if (round >= 0)
    for (const Batch& batch : batches_) {
      if (round < batch.rounds) return batch.chunk(round, lane);
      round -= batch.rounds;
    }
  return {nullptr, 0, 0};
}

const char* Exchange::output_at(int64_t round, int lane, Addresses addresses) const {
  const auto [batch, begin, count] = chunk(round, lane);
  return count ? Stream::Cursor(batch->outputs[lane], begin * batch->elements[kResultForm].size(), addresses).dense()
               : nullptr;
}

// Most of them, to judge by a few places.
bool Exchange::outputs_are_unmapped(Addresses addresses) const {
  constexpr int kPlaces = 5;
  const auto keeper =
      std::find_if(route_->steps.begin(), route_->steps.end(), [](const Step& step) { return step.keep; });
  int votes = 0;
  for (int place = 0; keeper != route_->steps.end() && place < kPlaces; ++place)
    if (const char* address = output_at(rounds_ * (2 * place + 1) / (2 * kPlaces), keeper->lane, addresses))
      votes += is_mapped(address) ? -1 : 1;
  return votes > 0;
}

void Exchange::map_outputs(int64_t round, Addresses addresses) const {
  for (const Step& step : route_->steps)
    if (const char* address = step.keep ? output_at(round, step.lane, addresses) : nullptr) map_page(address);
}

// One run of an exchange.
class Exchange::Execution {
 public:
  Execution(const Exchange& exchange, Wire& wire, Addresses addresses, bool in_place, bool large, Workspace& workspace)
      : exchange_(exchange),
        wire_(wire),
        addresses_(addresses),
        in_place_(in_place),
        overwrites_(in_place && !exchange.route_->preserves_inputs),
        workspace_(workspace),
        large_(large),
        long_chunks_(exchange.long_chunks_),
        first_tick_(wire.tick()),
        ticks_(exchange.rounds_ + exchange.route_->stages - 1) {
    workspace.landings.resize(2 * exchange.route_->receives.size());
  }

  // The first chunk may ride with the header: it is only packed, so a refusal leaves nothing to undo.
  bool run(bool with_header) {
    holding_ = with_header && !wire_.one_island();
    workspace_.held_sends.clear(), workspace_.held_receives.clear();
    for (int64_t tick = 0; tick < ticks_; ++tick) {
      post_receives(tick);
      if (tick > 0) wire_.await_local_peers();
      if (tick == 1 && with_header && !wire_.local_peers_posted(exchange_.digest_)) return false;
      if (tick > 0 && long_chunks_) wire_.sample_distance();
      const bool swaps = wire_.swaps_banks();
      refilled_ = 0;
      if (swaps) take_all(kKeeping, tick);
      take_all(kSending, tick);
      if (holding_ && !agree_and_send()) return false;
      if (long_chunks_) fence_non_temporal_stores();
      if (tick < ticks_ - 1) wire_.publish(exchange_.digest_);
      // This frees their bank. Also, a send advances only inside MPI, so its receiver would sit out the steps below.
      wire_.await_sends_before(first_tick_ + tick);
      if (!swaps) take_all(kKeeping, tick);
    }
    wire_.await_sends_before(UINT64_MAX);
    return true;
  }

 private:
  enum Role { kSending, kKeeping };

  size_t receive_number(size_t index, int64_t tick) const { return 2 * index + tick % 2; }

  char* slot_of(int local_rank, int slot, int64_t tick) const {
    return wire_.bank(local_rank, first_tick_ + tick) + slot * exchange_.slots_.bytes;
  }
  const char* local_peers_slot(Source source, int64_t tick) const {
    return slot_of(source.local_rank, source.slot, tick - 1);
  }

  Stream::Cursor cursor(const Stream& stream, Chunk chunk, int form) const {
    return {stream, chunk.begin * chunk.batch->elements[form].size(), addresses_};
  }

  Stream::Cursor walk(Walked which, const Stream& stream, Chunk chunk, int form) const {
    const Stream::Cursor at = cursor(stream, chunk, form);
    return stream.has_long_rows() ? at.by_rows(chunk.count * chunk.batch->elements[form].size(), workspace_.rows[which])
                                  : at;
  }

  // The chunk's address in the caller's tensor, if it lies there in one piece.
  char* whole(const Stream& stream, Chunk chunk, int form) const {
    return cursor(stream, chunk, form).dense(chunk.count * chunk.batch->elements[form].size());
  }

  // The same, if MPI may use it there.
  char* lend(const Stream& stream, Chunk chunk, int form) const {
    return overwrites_ ? nullptr : whole(stream, chunk, form);
  }

  // A scattered input is read only once. In place, though, an input that is only kept need not be read at all.
  bool reads_packed(const Step& step, Chunk chunk) const {
    return step.packed >= 0 && !(in_place_ && step.passes_input_on()) &&
           !whole(chunk.batch->inputs[step.lane], chunk, step.reads);
  }

  // A swapped slot cannot be read back, so a pair keeps a copy of a strided chunk in the inbox, which it has no other
  // use for.
  bool keeps_packed(const Step& step, Chunk chunk) const {
    if (!step.rereads || !wire_.swaps_banks() || chunk.batch->inputs[step.lane].has_long_rows()) return false;
    const Stream::Cursor at = cursor(chunk.batch->inputs[step.lane], chunk, step.reads);
    return !at.dense() && at.available() >= chunk.count * chunk.batch->elements[step.reads].size();
  }

  void post_receives(int64_t tick) {
    for (size_t index = 0; index < exchange_.route_->receives.size(); ++index) {
      const Receive& receive = exchange_.route_->receives[index];
      Chunk chunk = exchange_.chunk(tick - receive.stage, receive.lane);
      if (!chunk.count) continue;
      const auto& elements = chunk.batch->elements;
      // A term that is folded where it lands leaves more of the cache to the rest.
      const bool fits = receive.folded_into_output && !large_ && elements[receive.form] == elements[kResultForm];
      char* lent = receive.only_kept || fits ? lend(chunk.batch->outputs[receive.lane], chunk, receive.form) : nullptr;
      char* landing = lent ? lent : wire_.inbox(tick) + index * exchange_.slots_.bytes;
      workspace_.landings[receive_number(index, tick)] = lent && receive.only_kept ? nullptr : landing;
      const Incoming incoming{landing, int(chunk.count * elements[receive.form].size()), receive.peer,
                              receive_number(index, tick)};
      holding_ ? workspace_.held_receives.push_back(incoming) : wire_.receive(incoming);
    }
  }

  bool agree_and_send() {
    if (!wire_.leaders().agree(exchange_.digest_, workspace_.held_sends, workspace_.held_receives)) return false;
    holding_ = false;
    for (Incoming chunk : workspace_.held_receives) wire_.receive(chunk);
    if (begun_.step) finish_packing();
    for (Outgoing chunk : workspace_.held_sends) send(chunk, 0);
    return true;
  }

  // A scattered input that is also kept is best packed into the output, which must wait for the agreement. So only
  // what rides with the header goes through the slot. Gives that much of the chunk, or else all of it.
  Chunk begin_packing(const Step& step, Chunk chunk) {
    const int size = chunk.batch->elements[step.writes].size();
    const int64_t head = wire_.leaders().piggyback_length(chunk.count * size) / size;
    if (head == chunk.count || large_ || in_place_ || !lend(chunk.batch->outputs[step.lane], chunk, step.writes))
      return chunk;
    begun_ = {&step, head};
    return {chunk.batch, chunk.begin, head};
  }

  void finish_packing() {
    const auto [step, head] = begun_;
    const Chunk chunk = exchange_.chunk(0, step->lane);
    char *slot = slot_of(wire_.local_rank(), step->slot, 0),
         *kept = whole(chunk.batch->outputs[step->lane], chunk, step->writes);
    loops.move_bytes(kept, slot, head * chunk.batch->elements[step->writes].size(), false);
    workspace_.sources.assign(1, nullptr);
    compute(*step, 0, {chunk.batch, head, chunk.count - head}, 0, nullptr, true);
    for (Outgoing& held : workspace_.held_sends) held.data = kept + (held.data - slot);  // no other step sends so early
  }

  void send(Outgoing chunk, int64_t tick) {
    if (holding_) return workspace_.held_sends.push_back(chunk);
    // MPI buffers what comes before its receive is posted. The next call's header round paces the last ticks.
    wire_.send(chunk, tick % 2 && tick + 2 < ticks_);
  }

  void take_all(Role role, int64_t tick) {
    for (const Step& step : exchange_.route_->steps)
      if (step.sends() == (role == kSending)) take(step, tick, role == kSending ? refilled_ : 0);
  }

  // A chunk that is both sent and kept is copied to both places in one pass, unless the round may yet be refused.
  bool joined(const Step& step, int64_t tick) const {
    return step.sent_and_kept && (tick > step.stage || begun_.step) && !in_place_;
  }

  // The first `done` elements of the chunk are left out.
  void take(const Step& step, int64_t tick, int64_t done) {
    Chunk chunk = exchange_.chunk(tick - step.stage, step.lane);
    chunk.begin += done, chunk.count -= done;
    const bool keep = step.keep != joined(step, tick);
    if (!chunk.count || (step.keep && !keep)) return;
    std::vector<const char*>& sources = workspace_.sources;
    sources.clear();
    int input = -1;
    const bool copied = !done && keeps_packed(step, chunk);
    for (const Source& source : step.sources) {
      if (source.local_rank == kFromInput && reads_packed(step, chunk)) {
        sources.push_back(local_peers_slot({wire_.local_rank(), step.packed}, tick));
      } else if (source.local_rank == kFromInput && copied && !step.sends()) {
        sources.push_back(wire_.inbox(tick - 1));
      } else if (source.local_rank == kFromInput) {
        input = sources.size();
        sources.push_back(nullptr);
      } else if (source.local_rank == kFromInbox) {
        wire_.await_receive(receive_number(source.slot, tick - 1));
        sources.push_back(workspace_.landings[receive_number(source.slot, tick - 1)]);
        if (!sources.back()) return;
      } else {
        sources.push_back(local_peers_slot(source, tick));
      }
    }
    const int size = chunk.batch->elements[step.writes].size();
    char* slot = step.sends() ? slot_of(wire_.local_rank(), step.slot, tick) + done * size : nullptr;
    if (copied && slot) {
      compute(step, tick, chunk, input, wire_.inbox(tick), false);
      return loops.move_bytes(slot, wire_.inbox(tick), chunk.count * size, false);
    }
    char* lent = slot && step.passes_input_on() && !step.shared && !step.keep
                     ? lend(chunk.batch->inputs[step.lane], chunk, step.reads)
                     : nullptr;
    // What is kept anyway is sent from there, unless that is past the cache.
    char* kept = slot && keep && !lent && !step.shared && !large_
                     ? lend(chunk.batch->outputs[step.lane], chunk, step.writes)
                     : nullptr;
    if (!lent)
      compute(step, tick, holding_ && step.sent_and_kept ? begin_packing(step, chunk) : chunk, input,
              kept ? nullptr : slot, keep);
    for (int peer : step.remote) send({lent ? lent : kept ? kept : slot, int(chunk.count * size), peer}, tick);
    if (lent && keep) compute(step, tick, chunk, input, nullptr, keep);
  }

  void compute(const Step& step, int64_t tick, Chunk chunk, int input, char* slot, bool keep) {
    const Batch& batch = *chunk.batch;
    const Element reads = batch.elements[step.reads], writes = batch.elements[step.writes];
    const int sources = workspace_.sources.size();
    const bool folds = sources > 1 || step.reads != step.writes;
    // In a large call main memory is busy enough, except while a chunk that was just sent is also kept.
    const bool fetches = step.fetches && tick > 0 && (!large_ || keep);
    Task task{.count = chunk.count,
              .last = chunk.begin + chunk.count == batch.lengths[step.lane],
              .reads = reads,
              .writes = writes,
              .sources = workspace_.sources.data(),
              .source_count = sources,
              .own = input,
              .input = input >= 0 ? walk(kInput, batch.inputs[step.lane], chunk, step.reads) : Stream::Cursor(),
              .output = keep ? walk(kOutput, batch.outputs[step.lane], chunk, step.writes) : Stream::Cursor(),
              .slot = slot,
              .folds = folds ? loops.find_fold(batch.op, reads.number(), writes.number()) : Folds{},
              .divisor = step.writes == kResultForm ? batch.divisor : 1,
              .non_temporal_output = large_ && !overwrites_,
              // A swapped line changes its owner, which is quick even between chiplets. Sharing it there is not.
              .non_temporal_slot = long_chunks_ && step.shared && step.remote.empty() && wire_.local_peers_are_far() &&
                                   !exchange_.slots_.swapped,
              .writes_both = wire_.slots_are_quick_to_claim(),
              .claims = input < 0 && exchange_.slots_.swapped,
              .wanted = fetches ? local_peers_slot(*step.fetches, tick) : nullptr};
    if (step.refiller >= 0 && wire_.swaps_banks() && (!folds || (sources == 2 && input >= 0 && task.folds.refilling)))
      offer_refill(exchange_.route_->steps[step.refiller], tick, batch, task);
    refilled_ += perform(task);
  }

  void offer_refill(const Step& sender, int64_t tick, const Batch& batch, Task& task) const {
    const Chunk sent = exchange_.chunk(tick - sender.stage, sender.lane);
    if (!sent.count || sent.batch != &batch) return;
    task.refillable = sent.count;
    task.fresh = walk(kFresh, batch.inputs[sender.lane], sent, sender.reads);
    if (joined(sender, tick)) task.own_shard = walk(kOwnShard, batch.outputs[sender.lane], sent, sender.writes);
  }

  const Exchange& exchange_;
  Wire& wire_;
  Addresses addresses_;
  const bool in_place_, overwrites_;
  Workspace& workspace_;
  const bool large_, long_chunks_;
  const uint64_t first_tick_;
  const int64_t ticks_;
  bool holding_ = false;
  struct {
    const Step* step = nullptr;
    int64_t elements = 0;
  } begun_;               // by `begin_packing`
  int64_t refilled_ = 0;  // elements that the sending step need no longer handle in this tick
};

bool Exchange::run(Wire& wire, Addresses addresses, bool in_place) const {
  const bool header_rides = wire.flat() && rounds_ > 0;
  if (!header_rides && !wire.agree(digest_)) return false;
  if (!rounds_) return true;
  thread_local Workspace workspace;
  const bool near = !wire.alone() && !wire.local_peers_are_far();
  // In place, inputs and outputs were counted twice, and the outputs that stay are not written.
  const bool outgrows_cache = worth_non_temporal(touched_bytes_ >> in_place, near);
  // A page is in the cache when its fault has zeroed it, so non-temporal stores would write it to memory twice. Ranks
  // that take turns on a core would evict each other's pages, though, so they map them all first.
  bool unmapped = outgrows_cache && outputs_are_unmapped(addresses);
  if (wire.oversubscribed() && std::exchange(unmapped, false))
    for (int64_t round = 0; round < rounds_; ++round) map_outputs(round, addresses);
  const bool large = outgrows_cache && !unmapped;
  LoopScope scope(large);
  return Execution(*this, wire, addresses, in_place, large, workspace).run(header_rides);
}

}  // namespace distcomm
