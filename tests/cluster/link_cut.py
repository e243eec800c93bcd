"""Takes the link down in the middle of an all_reduce. Each rank writes what it raised, and how long after the cut."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import distcomm as dc

folder = Path(sys.argv[1])
SENT = Path("/sys/class/net/eth0/statistics/tx_bytes")


def cut_once_data_flows():
    while int(SENT.read_text()) < 4 << 20:
        time.sleep(0.01)
    subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
    (folder / "cut").write_text(str(time.monotonic()))


world = dc.init()
if world.rank == 0:
    # Slow enough that the call is far from over at the cut.
    subprocess.run("tc qdisc add dev eth0 root tbf rate 100mbit burst 256kb latency 50ms", shell=True, check=True)
    threading.Thread(target=cut_once_data_flows, daemon=True).start()
try:
    world.all_reduce(np.ones(32 << 20, np.float32))
except dc.DistcommError as error:
    seconds = time.monotonic() - float((folder / "cut").read_text())
    (folder / f"rank{world.rank}.json").write_text(json.dumps({"error": type(error).__name__, "seconds": seconds}))
    time.sleep(2)  # the first rank to leave ends the job, perhaps before the others have written
    raise
