"""Starves ordinary jobs of RAM or disk, prints each verdict, applies its first fix, and runs each job with just enough.

A roomy run measures what a job needs. It then dies with 50 to 85% of that, and must stay silent at 90% or 60% of a
limit. A verdict is right if it has the cause and one of the patterns in live_jobs.toml; its sentences are for a reader
to check. This needs Python 3.11, private mounts, a cgroup v1 memory cap, and what live_jobs.toml lists.

python benchmarks/live_verdicts.py FOLDER [--only WORD] [--phase measure|die|healthy]
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import tomllib

HERE = Path(__file__).absolute().parent
sys.path[0] = str(HERE.parent / "tests")

from elbowroom.units import GIB, parse_size  # noqa: E402
from support import cramped  # noqa: E402
from support.jobs import Elbowroom  # noqa: E402

ROOMY = 3 * GIB
UNAIDED = ["--observe"]
HUNG_S, LONGEST_S = 10, 90  # near its limit a job can page its own code in and out for ever
SETTINGS = {  # the variable by which a job follows a fix, and where the fix has its value
    "WORKERS": r"(?:num_workers=|^run only |^use at most )(\d+)",
    "PREFETCH": r"prefetch_factor=(\d+)",
    "BATCH": r"batch size of (\d+)",
    "KEEP": r"^keep fewer checkpoints: with at most (\d+)",
    "ARRAYS": r"(numpy) or Arrow",
    "NO_LEAK": r"^(look) for what the job keeps",
}


def run(job, folder, limit, flags, variables=None):
    """Returns the exit status, the most that was in use, what elbowroom printed, and the verdict."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "roomy").mkdir(parents=True)
    os.environ["ELBOWROOM_HOME"] = str(folder / "records")
    is_memory = job["cause"] == "memory"
    with contextlib.ExitStack() as stack:
        mounts = stack.enter_context(contextlib.closing(cramped.Mounts(folder)))
        cap = stack.enter_context(contextlib.closing(cramped.MemoryCap(int(limit) if is_memory else ROOMY)))
        elbowroom = stack.enter_context(contextlib.closing(Elbowroom(folder)))
        mounts.shm("2g")
        disk = folder / "roomy" if is_memory else mounts.tmpfs(int(limit), at=folder / "disk")
        (disk / "tmp").mkdir()
        env = {"DATA": folder.parent / "data", "HOME": disk, "TMPDIR": disk / "tmp", "OMP_NUM_THREADS": 1}
        env |= {"MPLBACKEND": "agg", "HF_HUB_OFFLINE": 1} | (variables or {})
        command = ["run", *flags, "--", "bash", "-eo", "pipefail", "-c", job["run"]]
        guard = elbowroom.start(*command, prefix=cap.prefix, env=env, cwd=disk)
        peak, deadline = 0, time.monotonic() + LONGEST_S
        while guard.returncode is None:
            peak = max(peak, memory_in_use(cap) if is_memory else shutil.disk_usage(disk).used)
            if "may now hang" in guard.stderr:
                deadline = min(deadline, time.monotonic() + HUNG_S)
            if time.monotonic() > deadline:
                os.killpg(guard.pid, signal.SIGTERM)
                guard.wait()
            time.sleep(0.02)
        said = [line for line in guard.stderr.splitlines() if "elbowroom: " in line]
        return guard.returncode, peak, said, elbowroom.verdict()


def memory_in_use(cap):
    stat = dict(line.split() for line in (cap.path / "memory.stat").read_text().splitlines())
    return int(stat["total_rss"]) + int(stat["total_shmem"])


def cure(job, folder, limit, fix):
    """How the job fares once it has followed `fix`: cured, cured only thanks to the rounding up to a GiB, or not."""

    def succeeds(size, variables=None):
        return run(job, folder, size, UNAIDED, variables)[0] == 0

    settings = {name: match[1] for name, pattern in SETTINGS.items() if (match := re.search(pattern, fix))}
    if moved := re.search(r"export (\w+)=|^point (\w+)", fix):
        settings[moved[1] or moved[2]] = folder / "roomy"
    if settings:
        return "cured" if succeeds(limit, settings) else "NOT cured"
    if at_least := re.search(r"needs at least ([\d.]+ \w+)", fix):  # a reader leaves a margin
        return "cured" if succeeds(2 * max(limit, parse_size(at_least[1]))) else "NOT cured"
    if size := re.search(r"(\d+) ?(?:GiB|Gi|G|g|gb|GB)\b", fix):
        printed = int(size[1]) * GIB
        if succeeds(min(printed, 2 * limit)):
            return "cured"
        return "cured by the rounded size" if printed > 2 * limit and succeeds(printed) else "NOT cured"
    return "NOT cured"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the input data, the measured needs and the jobs' output")
    parser.add_argument("--only", action="append", help="the jobs with this in their name")
    parser.add_argument("--phase", action="append", choices=["measure", "die", "healthy"], help="default: all")
    args = parser.parse_args()
    if reason := cramped.enter_private_namespace():
        sys.exit(reason)
    top, listed = args.folder.absolute(), tomllib.loads((HERE / "live_jobs.toml").read_text())
    phases, counts = args.phase or ["measure", "die", "healthy"], Counter()
    if not (top / "data").exists():
        (top / "data").mkdir(parents=True)
        subprocess.run(["bash", "-ec", listed["prepare"]], cwd=top / "data", check=True)
    for number, (name, job) in enumerate(listed["jobs"].items()):
        if args.only and not any(word in name for word in args.only):
            continue
        need_file = top / f"{name}.need"
        if "measure" in phases:
            status, peak, _, _ = run(job, top / f"{name}.roomy", ROOMY, UNAIDED)
            print(f"== {name} needs {peak / 1e6:.0f} MB, and exits with {status}", flush=True)
            need_file.write_text(json.dumps(peak))
        need = json.loads(need_file.read_text())
        if "die" in phases:
            limit = need * random.Random(name).uniform(0.5, 0.85)
            status, _, said, verdict = run(job, top / f"{name}.starved", limit, UNAIDED)
            is_right = verdict["cause"] == job["cause"] and (verdict["pattern"] or "none") in job["patterns"]
            outcome = ["crawled" if status else "did not die"]
            if status and not (status == -signal.SIGTERM and verdict["cause"] == "none"):
                cured = cure(job, top / f"{name}.fixed", limit, "".join(verdict["fixes"][:1]))
                outcome = ["died", "right" if is_right else "WRONG", cured]
            counts.update(outcome)
            print(f"== {name} with {limit / 1e6:.0f} of {need / 1e6:.0f} MB: {outcome}", *said, sep="\n", flush=True)
        if "healthy" in phases:
            share = 0.6 if number % 3 == 2 else 0.9
            status, _, said, _ = run(job, top / f"{name}.healthy", need / share, [])
            counts["silent" if status == 0 and not said else "NOT silent"] += 1
            print(f"== {name} at {share:.0%} exits with {status}", *said, sep="\n", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
