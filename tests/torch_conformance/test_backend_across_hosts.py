"""The backend on the two hosts of launch/local-cluster.sh."""

import os
import shutil

import pytest
from support.commands import REPOSITORY, output_of

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")


def test_the_store_and_a_subgroup_span_hosts():
    launch = [REPOSITORY / "launch" / "local-cluster.sh", "distcomm", "run", "-n", 3, "--hosts", "host1:2,host2:1"]
    output = output_of(*launch, REPOSITORY / "tests" / "torch_backend" / "backend_scenarios.py", "share_the_store")
    assert "['host1', 'host1', 'host2'] 3" in output
