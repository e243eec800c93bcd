#include "exchange.h"

#include <algorithm>

#include "instruction_set.h"

namespace distcomm {
namespace {

constexpr int64_t kBounceBytes = 64 << 10;  // strided data passes through buffers of this size on its way to or from a fold
constexpr int64_t kLongChunk = 16 << 10;    // below this, a chunk's time is latency, which streaming only adds to

bool passes_input_on(const Step& step) {
  return step.sources.size() == 1 && step.sources[0].mate == kFromInput && step.reads == step.writes;
}

void find_twins(std::vector<Step>& steps) {
  for (Step& keeper : steps)
    if (passes_input_on(keeper) && keeper.slot < 0)
      for (Step& sender : steps)
        if (passes_input_on(sender) && !sender.keep && sender.lane == keeper.lane) sender.twinned = keeper.twinned = true;
}

// A far mate's slot comes from main memory, and so is best fetched while this rank streams into its own.
void assign_fetches(std::vector<Step>& steps) {
  auto packer = steps.begin();
  for (const Step& reader : steps)
    for (Source source : reader.sources) {
      if (reader.slot >= 0 || source.mate < 0) continue;
      packer = std::find_if(packer, steps.end(), [](const Step& step) { return step.shared && passes_input_on(step); });
      if (packer == steps.end()) return;
      packer++->fetches = source;
    }
}

struct Workspace {
  std::vector<const char*> sources;
  std::vector<char*> landings;  // where each numbered receive puts its bytes; null if straight in the output
  std::vector<char> packed, folded;
};

}  // namespace

Exchange::Exchange(std::vector<Step> steps, std::vector<Receive> receives, int stages, int64_t slot_bytes,
                   std::vector<Batch> batches, uint64_t digest, int64_t touched_bytes)
    : steps_(std::move(steps)), receives_(std::move(receives)), stages_(stages), slot_bytes_(slot_bytes),
      batches_(std::move(batches)), digest_(digest), streaming_(worth_streaming(touched_bytes)) {
  find_twins(steps_);
  if (!streaming_) assign_fetches(steps_);  // otherwise main memory is busy enough
  for (const Batch& batch : batches_) {
    rounds_ += batch.rounds;
    for (int64_t length : batch.lengths) long_chunks_ |= length * batch.elements[kInputForm].size() >= kLongChunk;
  }
}

Exchange::Chunk Exchange::chunk(int64_t round, int lane) const {
  if (round >= 0)
    for (const Batch& batch : batches_) {
      int64_t begin = round * batch.chunk;
      if (round < batch.rounds) return {&batch, begin, std::clamp<int64_t>(batch.lengths[lane] - begin, 0, batch.chunk)};
      round -= batch.rounds;
    }
  return {nullptr, 0, 0};
}

// One run of an exchange.
class Exchange::Pass {
 public:
  Pass(const Exchange& exchange, Wire& wire, Addresses addresses, bool in_place, Workspace& workspace)
      : exchange_(exchange), wire_(wire), addresses_(addresses), in_place_(in_place), workspace_(workspace),
        streaming_(exchange.streaming_ && !in_place), long_chunks_(exchange.long_chunks_), first_tick_(wire.tick()) {
    workspace.landings.resize(2 * exchange.receives_.size());
  }

  // Within one island the first chunk rides with the header: it is only packed, so a refusal leaves nothing to undo.
  bool run(bool with_header) {
    const int64_t ticks = exchange_.rounds_ + exchange_.stages_ - 1;
    for (int64_t tick = 0; tick < ticks; ++tick) {
      post_receives(tick);
      if (tick > 0) wire_.await_mates();
      if (tick == 1 && with_header && !wire_.mates_posted(exchange_.digest_)) return false;
      if (tick > 0 && long_chunks_) wire_.sample_distance();
      const bool swaps = wire_.swaps_banks();
      const int64_t refilled = swaps ? fold_and_refill(tick) : 0;
      if (swaps) take_all(kKeeping, tick, refilled);
      take_all(kSending, tick, refilled);
      if (long_chunks_) fence_streamed_stores();
      if (tick < ticks - 1) wire_.publish(exchange_.digest_);
      // This frees their bank. Also, a send advances only inside MPI, so its receiver would sit out the steps below.
      wire_.await_sends_before(first_tick_ + tick);
      if (!swaps) take_all(kKeeping, tick, 0);
    }
    wire_.await_sends_before(UINT64_MAX);
    return true;
  }

 private:
  enum Role { kSending, kKeeping };

  size_t receive_number(size_t index, int64_t tick) const { return 2 * index + tick % 2; }

  const char* mates_slot(Source source, int64_t tick) const {
    return wire_.bank(source.mate, first_tick_ + tick - 1) + source.slot * exchange_.slot_bytes_;
  }

  Stream::Cursor cursor(const std::optional<Stream>& stream, Chunk chunk, int form) const {
    return {stream.value(), chunk.begin * chunk.batch->elements[form].size(), addresses_};
  }

  // The chunk's address in the caller's tensor, if MPI may use it there.
  char* lend(const std::optional<Stream>& stream, Chunk chunk, int form) const {
    if (in_place_) return nullptr;
    Stream::Cursor at = cursor(stream, chunk, form);
    return at.available() >= chunk.count * chunk.batch->elements[form].size() ? at.dense() : nullptr;
  }

  void post_receives(int64_t tick) {
    for (size_t index = 0; index < exchange_.receives_.size(); ++index) {
      const Receive& receive = exchange_.receives_[index];
      Chunk chunk = exchange_.chunk(tick - receive.stage, receive.lane);
      if (!chunk.count) continue;
      char* lent = receive.only_kept ? lend(chunk.batch->outputs[receive.lane], chunk, receive.form) : nullptr;
      char* landing = lent ? nullptr : wire_.inbox(tick) + index * exchange_.slot_bytes_;
      workspace_.landings[receive_number(index, tick)] = landing;
      wire_.receive(receive_number(index, tick), lent ? lent : landing,
                    chunk.count * chunk.batch->elements[receive.form].size(), receive.peer, kDataTag);
    }
  }

  // Where a pair swaps banks and both fold, one loop folds the mate's chunk and leaves this rank's next in its place.
  // It goes as far as the inputs are dense, and returns the number of elements that both steps have so done.
  int64_t fold_and_refill(int64_t tick) {
    const std::vector<Step>& steps = exchange_.steps_;
    if (steps.size() != 2 || steps[0].slot < 0 || steps[1].sources.size() != 2) return 0;
    const Step &sender = steps[0], &folder = steps[1];
    const Chunk sent = exchange_.chunk(tick, sender.lane), folded = exchange_.chunk(tick - 1, folder.lane);
    const int64_t both = std::min(sent.count, folded.count);
    if (!both || sent.batch != folded.batch) return 0;
    const Batch& batch = *sent.batch;
    const Element reads = batch.elements[kInputForm], writes = batch.elements[kResultForm];
    FoldAndRefill* fold = loops.find_fold(batch.op, reads.number(), writes.number()).refilling;
    if (!fold) return 0;
    const int in_shift = __builtin_ctz(reads.size()), out_shift = __builtin_ctz(writes.size());
    const int input = folder.sources[1].mate == kFromInput;
    Stream::Cursor next = cursor(batch.inputs[sender.lane], sent, kInputForm);
    Stream::Cursor from = cursor(batch.inputs[folder.lane], folded, kInputForm);
    Stream::Cursor to = cursor(batch.outputs[folder.lane], folded, kResultForm);
    char *slot = wire_.own_bank(first_tick_ + tick), *fresh = next.dense(), *own = from.dense(), *target = to.dense();
    int64_t done = 0;
    while (done < both && fresh && own) {
      int64_t count = std::min({both - done, std::min(next.available(), from.available()) >> in_shift, to.available() >> out_shift});
      if (!target) count = std::min(count, kBounceBytes >> out_shift);
      const int64_t read = count << in_shift, written = count << out_shift;
      const char* pair[2] = {input ? slot : own, input ? own : slot};
      const Stream::Cursor kept = to;
      next.advance(read), from.advance(read), to.advance(written);
      char *const then_fresh = next.dense(), *const then_own = from.dense(), *const then_target = to.dense();
      char* result = target ? target : bounce(workspace_.folded);
      const Gaps gaps{gap(own + read, then_own), target ? gap(target + written, then_target) : 0};
      fold(result, pair, count, batch.divisor, streaming_ && target, gaps, {slot, fresh, gap(fresh + read, then_fresh)});
      if (!target) kept.transfer(result, written, streaming_);
      fresh = then_fresh, own = then_own, target = then_target, slot += read, done += count;
    }
    return done;
  }

  void take_all(Role role, int64_t tick, int64_t done) {
    for (const Step& step : exchange_.steps_)
      if ((step.slot >= 0) == (role == kSending)) take(step, tick, done);
  }

  // The first `done` elements of the chunk are left out. They lie in slots in the input's form.
  void take(const Step& step, int64_t tick, int64_t done) {
    Chunk chunk = exchange_.chunk(tick - step.stage, step.lane);
    chunk.begin += done, chunk.count -= done;
    // The sender does its twin's work, and so reads the input once. Not in the first round, which may yet be refused.
    const bool joined = step.twinned && tick > step.stage && !in_place_, keep = step.keep != joined;
    if (!chunk.count || (joined && !keep)) return;
    const int64_t skipped = done * chunk.batch->elements[kInputForm].size();
    std::vector<const char*>& sources = workspace_.sources;
    sources.clear();
    int input = -1;
    for (const Source& source : step.sources) {
      if (source.mate == kFromInput) {
        input = sources.size();
        sources.push_back(nullptr);
      } else if (source.mate == kFromInbox) {
        wire_.await_receive(receive_number(source.slot, tick - 1));
        sources.push_back(workspace_.landings[receive_number(source.slot, tick - 1)]);
        if (!sources.back()) return;
      } else {
        sources.push_back(mates_slot(source, tick) + skipped);
      }
    }
    const bool folds = sources.size() > 1 || step.reads != step.writes;
    char* slot = step.slot < 0 ? nullptr : wire_.own_bank(first_tick_ + tick) + step.slot * exchange_.slot_bytes_ + skipped;
    char* lent = slot && input >= 0 && !folds && !step.shared && !step.keep
                     ? lend(chunk.batch->inputs[step.lane], chunk, step.reads) : nullptr;
    const int64_t wanted = step.fetches && tick > 0 ? gap(slot, mates_slot(*step.fetches, tick)) : 0;
    if (!lent) compute(step, chunk, input, folds, slot, keep, wanted);
    for (int peer : step.remote)
      wire_.send(lent ? lent : slot, chunk.count * chunk.batch->elements[step.writes].size(), peer, kDataTag);
    if (lent && keep) compute(step, chunk, input, folds, nullptr, keep, 0);
  }

  // Walks the chunk in pieces that each lie within one segment of the input and one of the output.
  void compute(const Step& step, Chunk chunk, int input, bool folds, char* slot, bool keep, int64_t wanted) {
    const Batch& batch = *chunk.batch;
    const Element reads = batch.elements[step.reads], writes = batch.elements[step.writes];
    Fold* fold = folds ? loops.find_fold(batch.op, reads.number(), writes.number()).plain : nullptr;
    const int divisor = step.writes == kResultForm ? batch.divisor : 1;
    const int in_shift = __builtin_ctz(reads.size()), out_shift = __builtin_ctz(writes.size());
    std::vector<const char*>& sources = workspace_.sources;
    const bool far = long_chunks_ && step.shared && step.remote.empty() && wire_.mates_are_far();
    const bool echoes = !folds && !far && !streaming_;
    Stream::Cursor from, to;
    if (input >= 0) from = cursor(batch.inputs[step.lane], chunk, step.reads);
    if (keep) to = cursor(batch.outputs[step.lane], chunk, step.writes);

    for (int64_t left = chunk.count, count; left > 0; left -= count) {
      count = left;
      if (input >= 0) count = std::min(count, from.available() >> in_shift);
      if (keep) count = std::min(count, to.available() >> out_shift);
      char* target = keep ? to.dense() : nullptr;
      char* own = input >= 0 ? from.dense() : nullptr;
      char* echo = echoes && target && (input < 0 || (own && own != target)) ? slot : nullptr;
      char* result = far && keep ? nullptr : slot && !echo ? slot : target;  // what is streamed is not read back
      const bool bounce_in = input >= 0 && !own && (folds || !result), bounce_out = folds && !result;
      if (bounce_in || bounce_out) count = std::min(count, kBounceBytes >> std::max(in_shift, out_shift));

      Gaps gaps{0, 0, input, wanted, input < 0 && wire_.swaps_banks()};
      if (input >= 0) {
        const bool dense = own;
        if (!dense) from.transfer(own = bounce_in ? bounce(workspace_.packed) : result, count << in_shift, far && !bounce_in);
        sources[input] = own;
        from.advance(count << in_shift);
        if (dense) gaps.src = gap(own + (count << in_shift), from.dense());
      }
      const Stream::Cursor kept = to;
      if (keep) to.advance(count << out_shift);
      const Gaps to_target{0, target ? gap(target + (count << out_shift), to.dense()) : 0};
      if (result == target) gaps.dst = to_target.dst;
      if (bounce_out) result = bounce(workspace_.folded);
      const bool streaming = slot ? far && result == slot : streaming_ && result == target;
      if (folds)
        fold(result, sources.data(), sources.size(), count, divisor, streaming, gaps);
      else if (echo)
        loops.move_twice(result, echo, sources[0], count << out_shift, gaps);
      else if (!result)
        result = const_cast<char*>(sources[0]);
      else if (result != sources[0])
        loops.move_bytes(result, sources[0], count << out_shift, streaming, gaps);

      if (slot && !echo && result != slot) loops.move_bytes(slot, result, count << out_shift, true, gaps);
      if (keep && !target)
        kept.transfer(result, count << out_shift, streaming_);
      else if (keep && target != result)
        loops.move_bytes(target, result, count << out_shift, streaming_, to_target);
      if (slot) slot += count << out_shift;
      for (const char*& source : sources) source += count << in_shift;
    }
  }

  static char* bounce(std::vector<char>& buffer) {
    buffer.resize(kBounceBytes);
    return buffer.data();
  }

  const Exchange& exchange_;
  Wire& wire_;
  Addresses addresses_;
  const bool in_place_;
  Workspace& workspace_;
  const bool streaming_, long_chunks_;
  const uint64_t first_tick_;
};

bool Exchange::run(Wire& wire, Addresses addresses, bool in_place) const {
  const bool header_rides = wire.one_island() && rounds_ > 0;
  if (!header_rides && !wire.agree(digest_)) return false;
  if (!rounds_) return true;
  thread_local Workspace workspace;
  LoopScope scope(streaming_);
  return Pass(*this, wire, addresses, in_place, workspace).run(header_rides);
}

}  // namespace distcomm
