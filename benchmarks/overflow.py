"""What moving memory to disk costs. Needs numpy, pyarrow and the right to make a child cgroup v1 memory group.

    python benchmarks/overflow.py [--megabytes N] [--turns N]
        [roomy|healthy|leak|predictions|dataset|arrow|creep|objects]...

Each job of tests/jobs/large_memory.py runs bare with room, and guarded under half of what it then took, in turns. It
times its own work, and a ratio is the median. scripts/vm_check.py has the comparison with the kernel's swap.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from elbowroom.journal.runs import find_run
from support.cramped import MemoryCap
from support.jobs import ELBOWROOM, JOBS

ROOMY = 20 << 30
# The job, how much of the limit it needs, and the target.
CASES = {
    "roomy": ("leak", 0.1, 1.01),
    "healthy": ("leak", 0.88, 1.01),
    "leak": ("leak", 2, 1.1),
    **{name: (name, 2, 1.3) for name in ("predictions", "dataset", "arrow", "creep")},
    "objects": ("objects", 2, 2),
}
LONGEST_STOP_S = 1


def measure(command, limit_bytes):
    """The job's seconds and digest, and the most that its cgroup held."""
    with contextlib.closing(MemoryCap(limit_bytes)) as cap:
        done = subprocess.run([*cap.prefix, *command], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"the job died:\n{done.stderr}")
        seconds, digest = done.stdout.split()
        return float(seconds), digest, int((cap.path / "memory.max_usage_in_bytes").read_text())


def compare(name, megabytes, turns):
    job, share_of_limit, target = CASES[name]
    command = [sys.executable, JOBS / "large_memory.py", job, str(megabytes)]
    ratios, records = [], []
    for _ in range(turns):
        bare_s, expected, need_bytes = measure(command, ROOMY)
        guarded_s, digest, _ = measure([*ELBOWROOM, "run", "--", *command], int(need_bytes / share_of_limit))
        if digest != expected:
            sys.exit(f"{name} gave another result")
        ratios.append(guarded_s / bare_s)
        records += find_run(None).journals[0].all("overflow")[-1:]
    ratio, stop_s = statistics.median(ratios), max((record["longest_stop_s"] for record in records), default=0)
    line = f"{name}: {ratio:.2f}x of {bare_s:.1f}s (target {target}x; {min(ratios):.2f} to {max(ratios):.2f})"
    line += f"; needs {need_bytes >> 20} MiB; longest stop {stop_s:.2f}s"
    if records and records[-1]["peak_bytes"]:
        said = records[-1]
        line += (
            f"; said to need {said['enough_bytes'] >> 20} MiB, and to cost {said['cost_s']}s in {said['stops']} stops"
        )
    print(line, flush=True)
    return ratio <= target and stop_s <= LONGEST_STOP_S


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--megabytes", type=int, default=800)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as home:
        os.environ["ELBOWROOM_HOME"] = home
        results = [compare(name, args.megabytes, args.turns) for name in args.cases]
    sys.exit(0 if all(results) else 1)
