"""Which tuning a machine gets. CI runs the suites under each one of support/tunings.py."""

import pytest
from support.tunings import MIB, TUNINGS

from distcomm.host.tuning import NEVER, Tuning, choose


@pytest.mark.parametrize("vendor", ["", "GenuineIntel", "CentaurHauls"])
def test_an_unknown_processor_gets_the_defaults(vendor):
    assert choose(vendor, 2 * MIB, 100 * MIB) == choose(vendor, MIB // 4, 8 * MIB) == Tuning()


def test_amds_threshold_follows_one_chiplets_cache():
    thresholds = [choose("AuthenticAMD", MIB // 2, size * MIB).non_temporal_from / MIB for size in (8, 32, 256)]
    assert thresholds == [7.5, 30, 30]


def test_only_intels_servers_with_the_smallest_cache_never_use_non_temporal_stores():
    assert choose("GenuineIntel", MIB, 32 * MIB).non_temporal_from == NEVER
    assert choose("GenuineIntel", 5 * MIB // 4, 48 * MIB).non_temporal_from == Tuning().non_temporal_from


def test_the_tested_tunings_have_each_switch_on_and_off():
    for name, default in Tuning()._asdict().items():
        if isinstance(default, bool):
            assert {getattr(tuning, name) for tuning in TUNINGS.values()} == {False, True}, name
