"""A real local Ray cluster, on a network that is only loopback."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from cluster.nodes import BIN, run_ids
from support.cramped import fill

pytestmark = pytest.mark.slow


def test_one_line_guards_the_workers_of_train_and_core(elbowroom, on, network, mounts, home, tmp_path):
    disk = mounts.tmpfs("8m")
    filler = fill(disk, leave=1 << 20)
    environment = {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "HOME": tmp_path,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_memory_monitor_refresh_ms": 0,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as short:  # its sockets' paths must be short
        command = [BIN / "python", Path(__file__).with_name("ray_job.py"), disk, tmp_path / "results", short]
        job = elbowroom.spawn([*network, *on("localhost"), *command], env=environment, stdin=subprocess.PIPE)
        job.expect("the job is waiting, not dead", timeout=240)
        job.expect("their collective timeout is 30m")
        assert json.loads(elbowroom("status", "--json").stdout)["run"]["state"] == "held"
        filler.unlink()
        job.expect("wrote 1000")
        assert json.loads(elbowroom("status", "--json").stdout)["run"]["verdict"] is None
        job.process.stdin.close()
        assert job.wait().returncode == 1  # the last task writes more than the disk could ever take
    assert (disk / "model.pt").stat().st_size > 2_000_000
    assert len(run_ids(home)) == 1
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["path"]) == ("disk", str(disk / "large"))
