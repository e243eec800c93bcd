"""The one record of how memory is best moved. No other code asks what the processor is, and no result depends on it."""

import re
from pathlib import Path
from typing import NamedTuple

import distcomm._native as _native

_KIB, _MIB = 1 << 10, 1 << 20
NEVER = 1 << 62


class Chunking(NamedTuple):
    """Sizes in bytes. Every rank of a group must use the same, so they take rank 0's."""

    # The longest chunk of an exchange within a host.
    one_host_chunk: int = 512 * _KIB
    # Two ranks alone on a host swap slots: each reads the chunk that the other left, and writes its own next chunk in
    # that place. A cache line then crosses between the cores once for each use, not twice.
    # Those slots have this size, or there are none if it is 0. A slot shares the second-level cache with the input that
    # is folded a tick later. It is no power of two: AMD's first-level cache seems to confuse addresses that lie 32 such
    # slots apart, give or take one, as the two streams of a lane of that length do.
    swapped_slot: int = 140 * _KIB
    # Where ranks outnumber cores, each chunk costs a change of process. If it is not 0, slots are then this long.
    oversubscribed_slot: int = 0
    # The longest chunk over TCP, and the same where a rank keeps its sent chunk in the cache until it has folded it.
    tcp_chunk: int = 512 * _KIB
    tcp_one_shot_chunk: int = 512 * _KIB
    # Over TCP, a chunk shorter than this is cut into messages that each fit a packet.
    tcp_whole_from: int = 384 * _KIB


class Tuning(NamedTuple):
    """The defaults suit Intel's recent processors, and serve any that is unknown."""

    chunking: Chunking = Chunking()
    # A call that touches more bytes would only flush the cache, so it writes with non-temporal stores. The second
    # figure is for ranks whose caches are near each other.
    non_temporal_from: int = 26 * _MIB
    non_temporal_from_nearby: int = 26 * _MIB
    # Another rank's cache counts as far if fetching a line from it takes longer. Slots then go through main memory.
    far_cache_ns: int = NEVER
    # Whether long runs, and rows that lie far apart, need prefetch instructions.
    software_prefetch: bool = True
    # glibc copies with `rep movsb`, which does not read the lines that it overwrites. These say whether that beats the
    # loops for rows within the cache, and for long dense runs.
    memcpy_in_cache: bool = True
    memcpy_long_runs: bool = True
    # Whether words of 8 bytes or more are transposed faster through a tile than one by one.
    tiles_wide_words: bool = True
    # Whether a copy reads several lines before it writes any, where 4K aliasing would stall each load behind a store.
    batches_loads: bool = False
    # Whether one loop with two streams of non-temporal stores keeps the link to memory fuller than two loops do.
    two_non_temporal_streams: bool = False
    # Whether a line that several ranks have read is so slow to overwrite that its loop should write nothing else.
    shared_lines_are_slow: bool = False


def choose(vendor: str, second_level: int, last_level: int) -> Tuning:
    """Takes the sizes of a core's caches, in bytes."""
    if vendor == "AuthenticAMD":
        return _for_amd(second_level, last_level)
    if vendor == "GenuineIntel" and _MIB <= second_level < 2 * _MIB:
        # These servers keep too few lines in flight without prefetches. In those with the smallest cache, non-temporal
        # stores run at half the rate of prefetched ones.
        non_temporal_from = NEVER if second_level == _MIB else Tuning().non_temporal_from
        return Tuning(
            memcpy_long_runs=False, non_temporal_from=non_temporal_from, non_temporal_from_nearby=non_temporal_from
        )
    return Tuning()


def _for_amd(second_level: int, last_level: int) -> Tuning:
    """AMD's processors prefetch well by themselves, and are slow to overwrite a line that another core holds."""
    scale = 2 if second_level >= _MIB else 1
    last_level = min(last_level, 32 * _MIB)  # A virtual machine may report the sum of all chiplets' caches.
    chunking = Chunking(scale * 512 * _KIB, scale * 140 * _KIB, oversubscribed_slot=512 * _KIB)
    if last_level >= 16 * _MIB:  # Such a cache suits longer chunks, and packets then beat long messages at any length.
        chunk = 16 * 63 * _KIB
        chunking = chunking._replace(tcp_chunk=chunk, tcp_one_shot_chunk=chunk // scale, tcp_whole_from=2 * _MIB)
    return Tuning(
        chunking,
        # The processors with the larger second-level cache have quick non-temporal stores, which pay sooner.
        non_temporal_from=last_level * (15 if scale == 1 else 10) // 16,
        # Ranks on one chiplet share its link to memory, which two of them fill.
        non_temporal_from_nearby=last_level * 3 // 2,
        # A shared cache takes about 20 ns; another chiplet's, or memory, over 100.
        far_cache_ns=65,
        software_prefetch=False,
        # Their `rep movsb` is up to 20 times slower at some distances between source and target.
        memcpy_in_cache=False,
        memcpy_long_runs=False,
        tiles_wide_words=False,
        batches_loads=True,
        two_non_temporal_streams=True,
        shared_lines_are_slow=True,
    )


def _detect() -> Tuning:
    """A sandbox may not list the caches."""
    with open("/proc/cpuinfo", errors="replace") as file:
        vendor = re.search(r"vendor_id\s*: (\S+)", file.read(256))
    sizes = {
        int(path.with_name("level").read_text()): int(path.read_text().strip().removesuffix("K")) * _KIB
        for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    }
    return choose(vendor[1] if vendor else "", sizes.get(2, 512 * _KIB), sizes.get(3, 32 * _MIB))


def use(tuning: Tuning) -> None:
    """Groups that are open keep their chunking."""
    global current
    current = tuning
    _native.set_tuning(tuning)


current = _detect()
use(current)
