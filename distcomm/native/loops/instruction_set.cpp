#include "loops/instruction_set.h"

#include <stdexcept>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "loops/tuning.h"

namespace distcomm {

#define DECLARE_LOOPS(set)                                                                 \
  namespace set {                                                                          \
  FindFold find_fold;                                                                      \
  FindSums find_sums;                                                                      \
  MoveBytes move_bytes;                                                                    \
  Move move;                                                                               \
  MoveRows move_rows;                                                                      \
  MoveColumns move_columns;                                                                \
  MovePieces move_pieces;                                                                  \
  Transpose transpose;                                                                     \
  Weave weave;                                                                             \
  Unweave unweave;                                                                         \
  constexpr Loops all{#set,         find_fold,   find_sums, move_bytes, move,   move_rows, \
                      move_columns, move_pieces, transpose, weave,      unweave};          \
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
void fence_non_temporal_stores() { _mm_sfence(); }

#else

static Loops best_loops() { return portable::all; }
void fence_non_temporal_stores() {}  // only the x86 loops have such stores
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

Tuning tuning{};

bool worth_non_temporal(int64_t bytes, bool peers_are_near) {
  return bytes > (peers_are_near ? tuning.non_temporal_from_nearby : tuning.non_temporal_from);
}

LoopScope::LoopScope(bool non_temporal) : non_temporal_(non_temporal), control_(read_control()) {
  if (control_ & kUnusualModes) write_control(control_ & ~kUnusualModes);
}

LoopScope::~LoopScope() {
  if (control_ & kUnusualModes) write_control(control_);
  if (non_temporal_) fence_non_temporal_stores();
}

}  // namespace distcomm
