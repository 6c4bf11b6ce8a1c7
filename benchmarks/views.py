"""How `status`, `report` and `plan` scale with what is recorded.

    python benchmarks/views.py [FOLDER]

A real short run is recorded, and then stretched to a week, copied to 1,000 nodes, and copied to 3,000 runs. Each figure
is the least CPU time of three, and its ratio to that on the short run. With FOLDER, the records are left there.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.jobs import ELBOWROOM, python

JOB = """
    import time
    for epoch in range(1, 7):
        open(f"model.{epoch}.pt", "wb").write(bytes(1 << 20))
        time.sleep(1)
"""
COMMANDS = [["status"], ["report", "-o", os.devnull], ["plan", "--saves", "5000"]]
WEEK_S = 7 * 86400
# About what the journal's budgets allow in a week.
WEEK_BYTES = {"disk": 1.5e6, "memory": 1.3e6, "save": 1.3e6, "files": 0.8e6, "processes": 0.6e6, "shm": 0.4e6}


def record_short_run(home):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"ELBOWROOM_HOME": str(home)}
        subprocess.run([*ELBOWROOM, "run", "--", *python(JOB)], cwd=folder, env=environment, check=True)
    (path,) = home.glob("runs/*/*.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def write(home, run, node, records):
    path = home / "runs" / run / f"{node}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    start = records[0] | {"run": run, "node": node}
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in [start, *records[1:]]))


def stretched(records, duration_s):
    """Repeats the last sample of each kind, as often as its budget allows."""
    *kept, end = records
    added = []
    for kind, week_bytes in WEEK_BYTES.items():
        last = [record for record in kept if record["k"] == kind][-1]
        count = int(week_bytes * duration_s / WEEK_S / len(json.dumps(last)))
        for number in range(1, count + 1):
            added.append(last | {"t": end["t"] + duration_s * number / (count + 1)})
            if kind == "save":
                epoch = last["number"] + number
                path = last["path"].replace(f".{last['number']}.pt", f".{epoch}.pt")
                added[-1] |= {"saved_at": added[-1]["t"], "number": epoch, "kept": epoch, "step": [epoch], "path": path}
    return [*kept, *sorted(added, key=lambda record: record["t"]), end | {"t": end["t"] + duration_s}]


def make_homes(folder):
    records = record_short_run(folder / "a short run")
    write(folder / "a week", "week", "node", stretched(records, WEEK_S))
    hours = stretched(records, 2 * 3600)
    for number in range(1000):
        write(folder / "1,000 nodes for 2 hours", "wide", f"node{number}", hours)
    for number in range(3000):
        write(folder / "3,000 runs", f"{number:06x}", "node", records)
    return [folder / name for name in ("a short run", "a week", "1,000 nodes for 2 hours", "3,000 runs")]


def cpu_s(command, home):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([*ELBOWROOM, *command], env=os.environ | {"ELBOWROOM_HOME": str(home)}, capture_output=True)
    if done.stderr:
        sys.exit(done.stderr.decode())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        homes = make_homes(Path(sys.argv[1] if sys.argv[1:] else scratch))
        for command in COMMANDS:
            times = [min(cpu_s(command, home) for _ in range(3)) for home in homes]
            for home, seconds in zip(homes, times, strict=True):
                print(f"{command[0]}, {home.name}: {seconds:.2f} s, {seconds / times[0]:.1f}x", flush=True)
