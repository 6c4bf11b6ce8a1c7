"""Loader throughput under the guard with a small /dev/shm, against the bare job with a large one. Needs torch.

    python benchmarks/shm.py

Both jobs stay alive and take turns at one epoch, so that they meet the same noise. Ratios are medians over the turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.cramped import enter_private_namespace
from support.jobs import ELBOWROOM, python

TURNS = 61
JOB = """
    import sys, time, torch
    torch.set_num_threads(1)
    batch_bytes, batches = map(int, sys.argv[1:])
    samples = [torch.ones(batch_bytes // 32)] * (8 * batches)
    loader = torch.utils.data.DataLoader(samples, 8, num_workers=2, persistent_workers=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        assert sum(float(batch[-1, -1]) for batch in loader) == batches
        print(batches / (time.perf_counter() - began), flush=True)
"""
CASES = [
    ("40 MB batches, 64 MB /dev/shm", 40_000_000, 20, "64m", "target 0.95x"),
    ("2 kB batches, 64 MB /dev/shm", 2048, 750, "64m", "target 0.9x"),
    ("2 kB batches, full /dev/shm", 2048, 750, "full", "target 0.9x"),
]


def start(shm_size, command):
    setup = "size=1m shm /dev/shm && fallocate -l 1m /dev/shm/neighbour"
    if shm_size != "full":
        setup = f"size={shm_size} shm /dev/shm"
    prefix = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o {setup} && exec "$@"', "sh"]
    return subprocess.Popen([*prefix, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def epoch(job):
    print(file=job.stdin, flush=True)
    return float(job.stdout.readline())


if __name__ == "__main__":
    if reason := enter_private_namespace():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as os.environ["ELBOWROOM_HOME"]:
        for title, batch_bytes, batches, size, target in CASES:
            command = python(JOB, batch_bytes, batches)
            with start("4g", command) as bare, start(size, [*ELBOWROOM, "run", "--", *command]) as guarded:
                orders = [(bare, guarded) if turn % 2 else (guarded, bare) for turn in range(TURNS + 1)]
                turns = [{job: epoch(job) for job in order} for order in orders][1:]
            ratio = statistics.median(turn[guarded] / turn[bare] for turn in turns)
            print(f"{title}: {ratio:.2f}x of {statistics.median(t[bare] for t in turns):.0f} batches/s; {target}")
