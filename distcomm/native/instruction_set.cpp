#include "instruction_set.h"

#include <stdexcept>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "processor.h"

namespace distcomm {

#define DECLARE_LOOPS(set)                                                      \
  namespace set {                                                               \
  FindFold find_fold;                                                           \
  FindSums find_sums;                                                \
  MoveBytes move_bytes;                                                         \
  Move move;                                                                    \
  MoveRows move_rows;                                                           \
  MoveColumns move_columns;                                                     \
  MovePieces move_pieces;                                                       \
  Transpose transpose;                                                          \
  Weave weave;                                                                  \
  Unweave unweave;                                                              \
  constexpr Loops all{#set, find_fold, find_sums, move_bytes, move,       \
                      move_rows, move_columns, move_pieces, transpose, weave,   \
                      unweave};                                                 \
  }

DECLARE_LOOPS(portable)

#ifdef __x86_64__
DECLARE_LOOPS(avx2)

static Loops best_loops() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") ? avx2::all : portable::all;  // every processor with AVX2 has F16C
}
constexpr uint64_t kUnusualModes = 0xe040;  // flush to zero, rounding direction, subnormals are zero
static uint64_t read_control() { return _mm_getcsr(); }
static void write_control(uint64_t control) { _mm_setcsr(control); }
void fence_streamed_stores() { _mm_sfence(); }

#else

static Loops best_loops() { return portable::all; }
void fence_streamed_stores() {}  // only the x86 loops stream
#ifdef __aarch64__
constexpr uint64_t kUnusualModes = 0x1c80000;  // flush to zero (both widths), rounding direction
static uint64_t read_control() {
  uint64_t control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  return control;
}
static void write_control(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
#else
constexpr uint64_t kUnusualModes = 0;
static uint64_t read_control() { return 0; }
static void write_control(uint64_t) {}
#endif

#endif

Loops loops = best_loops();

void use_instruction_set(const std::string& name) {
  for (const Loops& usable : {best_loops(), portable::all})
    if (name == usable.name) {
      loops = usable;
      return;
    }
  throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
}

// Most of a typical last-level cache, which on Zen 1 has only 8 MiB. Zen 5's streaming stores are quick, and pay sooner,
// as Zen 4's do in local kernels. Ranks on one of AMD's later chiplets share its link to memory, which two of them fill.
static int64_t most_cached_mebibytes(Work work) {
  const bool beside_a_mate = work == Work::kExchangeOnOneChiplet;
  if (!is_amd()) return 26;
  if (is_zen1()) return beside_a_mate ? 4 : 6;
  if (beside_a_mate) return 48;
  return (work == Work::kLocal ? is_zen4_or_later() : is_zen5_or_later()) ? 20 : 30;
}

// A Skylake server's streaming stores run at half the rate of its prefetched ones.
bool worth_streaming(int64_t bytes, Work work) {
#ifdef __SANITIZE_ADDRESS__
  if (__builtin_parityll(bytes)) return true;  // so that half of all tests check those loops, on any processor
#endif
  return bytes > most_cached_mebibytes(work) << 20 && !is_skylake_server();
}

LoopScope::LoopScope(bool streaming) : streaming_(streaming), control_(read_control()) {
  if (control_ & kUnusualModes) write_control(control_ & ~kUnusualModes);
}

LoopScope::~LoopScope() {
  if (control_ & kUnusualModes) write_control(control_);
  if (streaming_) fence_streamed_stores();
}

}  // namespace distcomm
