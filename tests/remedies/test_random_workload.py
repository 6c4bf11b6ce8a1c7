"""Random work on a disk that a neighbour fills and frees. WORKLOAD_SEEDS=50 tries more seeds than the one."""

import contextlib
import hashlib
import json
import os
import random
import stat
import sys
import threading
from pathlib import Path

import pytest

from support.spilling import links, targets

JOB = Path(__file__).with_name("random_job.py")
STEPS, ROOM_BYTES = 120, 12_000_000


def make_disk(mounts, kind):
    if kind != "overlay":
        return mounts.xfs() if kind == "xfs" else getattr(mounts, kind)("128m")
    base = mounts.ext4("128m")
    for layer in ("lower", "upper", "work"):
        (base / layer).mkdir()
    options = f"lowerdir={base}/lower,upperdir={base}/upper,workdir={base}/work"
    return mounts.mount(["-t", "overlay", "-o", options, "cramped"])


@contextlib.contextmanager
def cramped_by_neighbour(disk, seed, has_begun):
    """Leaves ROOM_BYTES, and takes all that is free of it now and then, once the job has begun.

    On an XFS disk that is full at the start there is no reserve, and this job uses all of the next room at once.
    """
    stop, pauses = threading.Event(), random.Random(seed)

    def fill_and_free():
        while not stop.wait(pauses.uniform(0.05, 0.4)):
            if not has_begun():
                continue
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(65536))
            stop.wait(pauses.uniform(0, 0.1))
            file.truncate(ballast_bytes)

    with open(disk / "neighbour", "ab", buffering=0) as file:
        room = os.statvfs(disk)
        os.posix_fallocate(file.fileno(), 0, ballast_bytes := room.f_bavail * room.f_frsize - ROOM_BYTES)
        (neighbour := threading.Thread(target=fill_and_free)).start()
        try:
            yield
        finally:
            stop.set()
            neighbour.join()
    (disk / "neighbour").unlink()


def found(out):
    """In the form of the job's model, as a program sees it that is not guarded."""
    statuses = {str(path.relative_to(out)): path.stat() for path in out.rglob("*") if not path.is_dir()}
    return {
        name: [
            hashlib.sha256((out / name).read_bytes()).hexdigest(),
            stat.S_IMODE(status.st_mode),
            sorted(twin for twin, other in statuses.items() if os.path.samestat(status, other)),
        ]
        for name, status in statuses.items()
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("WORKLOAD_SEEDS", "1"))))
@pytest.mark.parametrize("kind", ["tmpfs", "ext4", "xfs", "overlay"])
def test_files_are_as_the_model_says(elbowroom, mounts, away, tmp_path, kind, seed):
    disk = make_disk(mounts, kind)
    (out := disk / "out").mkdir()
    (reports := tmp_path / "reports").mkdir()
    with cramped_by_neighbour(disk, seed, has_begun=lambda: any(out.iterdir())):
        job = [sys.executable, JOB, f"{kind}{seed}", STEPS, reports]
        run = elbowroom("run", "--wait", "30s", "--spill", away, "--", *job, cwd=out)
    assert run.returncode == 0 and len(links(out)) > 20, run
    model = {name: facts for report in reports.iterdir() for name, facts in json.loads(report.read_text()).items()}
    assert found(out) == model, run
    restored = elbowroom("restore")
    assert restored.returncode == 0 and not links(out) and found(out) == model, restored
    assert targets(away) == [], (run, restored)
