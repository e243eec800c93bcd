#include "copy/task.h"

#include "copy/walk.h"
#include "loops/instruction_set.h"
#include "loops/tuning.h"

namespace distcomm {
namespace {

// Strided data passes through buffers of this size on its way to or from a fold.
constexpr int64_t kBounceBytes = 64 << 10;
enum Bounce { kPacked, kFolded };

char* bounce(Bounce which) {
  thread_local std::vector<char> buffers(2 * kBounceBytes);
  return buffers.data() + which * kBounceBytes;
}

}  // namespace

int64_t perform(const Task& task) {
  const int in_shift = __builtin_ctz(task.reads.size()), out_shift = __builtin_ctz(task.writes.size());
  const bool folds = task.folds.plain;
  Walk from(task.input, in_shift), to(task.output, out_shift), fresh(task.fresh, in_shift),
      own_shard(task.own_shard, in_shift);
  char* slot = task.slot;
  int64_t refilled = 0;

  for (int64_t done = 0; done < task.count;) {
    const bool packs = from.strided(), unpacks = to.strided();
    // A refill is read from dense memory: the input, or the own shard's output once a strided input is packed there.
    const bool packs_own_shard = fresh.strided() && own_shard && !task.non_temporal_output;
    const bool refill_is_dense = (!fresh.strided() || packs_own_shard) && !own_shard.strided();
    if (fresh && (refilled == task.refillable || !refill_is_dense || (unpacks && !folds))) fresh.end(), own_shard.end();

    // The result goes first to the slot, to the output, or to both at once. What bypasses the cache is not read back.
    const bool bypasses_cache = task.non_temporal_slot || task.non_temporal_output;
    const bool into_both = task.writes_both && slot && to && !folds && !packs && !unpacks && !bypasses_cache;
    const bool into_slot = slot && !into_both && !(to && task.non_temporal_slot);
    const bool into_output = to && !unpacks && (!slot || into_both);
    const bool into_neither = !into_slot && !into_output;
    // Short rows cannot bypass the cache, so a slot that must gets them from a buffer.
    const bool bounces_in = packs && (folds || into_neither || task.non_temporal_slot);
    const bool bounces_out = folds && into_neither;
    const bool non_temporal = into_slot ? task.non_temporal_slot : into_output && task.non_temporal_output;

    int64_t most = fresh ? std::min(task.count, task.refillable) - done : task.count - done;
    if (bounces_in || bounces_out) most = std::min(most, kBounceBytes >> std::max(in_shift, out_shift));
    const Cut cut({&from, &to, &fresh, &own_shard}, most);
    const int64_t read = cut.elements << in_shift, written = cut.elements << out_shift;
    const bool last = task.last && done + cut.elements == task.count;
    const Stretches bytes = cut.stretches(out_shift, last);
    const char* wanted = task.wanted ? task.wanted + (done << out_shift) : nullptr;

    Places result = into_output ? to.places : Places{into_slot ? slot : bounces_out ? bounce(kFolded) : nullptr};
    Places source = from ? from.places : Places{const_cast<char*>(task.sources[0])};
    if (packs) {
      source.first = bounces_in ? bounce(kPacked) : result.first;
      from.transfer(source.first, read, non_temporal && !bounces_in);
    }
    if (fresh && packs_own_shard) fresh.transfer(fresh.places.first = own_shard.places.first, read, false);
    const bool copies_own_shard =
        own_shard && !folds && (!non_temporal || tuning.two_non_temporal_streams) && !packs_own_shard;
    if (folds) {
      if (from) task.sources[task.own] = source.first;
      (fresh ? task.folds.refilling : task.folds.plain)(
          cut.stretches(0, last), {result, task.sources, task.source_count, task.divisor, non_temporal,
                                   std::max(task.own, 0), source.starts, fresh.places});
    } else if (into_neither) {
      result = source;
    } else if (!packs || bounces_in) {
      const Places echo = into_both ? Places{slot} : copies_own_shard ? own_shard.places : Places{};
      loops.move(bytes, {result, source, non_temporal, fresh.places, echo, task.claims, wanted});
    }

    if (own_shard && !copies_own_shard && !packs_own_shard)
      loops.move(cut.stretches(in_shift, last),
                 {own_shard.places, {const_cast<char*>(task.sources[task.own == 0])}, task.non_temporal_output});
    // Of two non-temporal copies, the second finds its source cached, and so has the time to fetch.
    const bool streams_twice = task.non_temporal_slot && task.non_temporal_output;
    if (slot && !into_slot && !into_both)
      loops.move(bytes, {{slot}, result, true, {}, {}, false, streams_twice ? nullptr : wanted});
    if (unpacks)
      to.transfer(result.first, written, task.non_temporal_output);
    else if (to && !into_output)
      loops.move(bytes, {to.places, result, task.non_temporal_output, {}, {}, false, streams_twice ? wanted : nullptr});

    done += cut.elements;
    if (fresh) refilled = done;
    if (slot) slot += written;
    for (int index = 0; index < task.source_count; ++index)
      if (index != task.own) task.sources[index] += read;
  }
  return refilled;
}

}  // namespace distcomm
