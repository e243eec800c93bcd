// The families of processors on which memory is best moved differently.
#pragma once

namespace distcomm {

// Static, so that the linker cannot keep a copy that was compiled for AVX2.
#ifdef __x86_64__
static inline bool is_amd() { return __builtin_cpu_is("amd"); }
static inline bool is_zen1() { return __builtin_cpu_is("znver1"); }
// These two by an instruction that came with each, since older compilers do not know their names.
static inline bool is_zen4_or_later() { return is_amd() && __builtin_cpu_supports("avx512f"); }
static inline bool is_zen5_or_later() { return is_amd() && __builtin_cpu_supports("avx512vp2intersect"); }
static inline bool is_skylake_server() {
  return __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") || __builtin_cpu_is("cooperlake");
}
static inline bool is_ice_lake_server() { return __builtin_cpu_is("icelake-server"); }
#else
static inline bool is_amd() { return false; }
static inline bool is_zen1() { return false; }
static inline bool is_zen4_or_later() { return false; }
static inline bool is_zen5_or_later() { return false; }
static inline bool is_skylake_server() { return false; }
static inline bool is_ice_lake_server() { return false; }
#endif

// `rep movsb`, with which glibc copies, does not read the lines that it overwrites. On Intel's processors no loop beats
// that within the cache.
static inline bool memcpy_is_best_in_cache() { return !is_amd(); }

// AMD's processors follow a long run through the cache by themselves, and prefetch instructions only slow it.
static inline bool long_runs_need_prefetches() { return !is_amd(); }

// They also follow rows that lie far apart, given a long enough run of them.
static inline bool far_rows_need_prefetches() { return !is_amd(); }

// One loop that streams to two places keeps their link to memory fuller than two loops do.
static inline bool two_streams_beat_one() { return is_amd(); }

// They move words of 8 bytes or more about as fast one by one, so a pass through a tile only adds to that.
static inline bool wide_words_gain_from_tiles() { return !is_amd(); }

// From Zen 4 on, mapping a page before its turn costs more than the ranks' waits for each other's faults.
static inline bool faults_gain_from_lockstep() { return !is_zen4_or_later(); }

// Whether a rank that moves all its data through MPI should write past the cache even to a page that was just zeroed.
static inline bool new_pages_gain_from_streaming() { return is_amd() && !is_zen1() && !is_zen4_or_later(); }

}  // namespace distcomm
