"""The tunings that `--tuning` names. Between them they take every branch that a tuning decides."""

from distcomm.host.tuning import Tuning, choose

MIB = 1 << 20
_AMD = choose("AuthenticAMD", MIB // 2, 32 * MIB)

TUNINGS = {
    "default": Tuning(),
    "intel-server": choose("GenuineIntel", MIB, 32 * MIB),
    "amd": _AMD,
    "amd-large-cache": choose("AuthenticAMD", MIB, 32 * MIB),
    # What large calls do, at the sizes of tests, and as if every other rank were on another chiplet.
    "non-temporal": _AMD._replace(non_temporal_from=0, non_temporal_from_nearby=0, far_cache_ns=-(1 << 62)),
}
