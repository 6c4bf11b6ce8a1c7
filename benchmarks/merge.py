"""Times the commands on one run of 1,000 simulated nodes: python benchmarks/merge.py [--records N]."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from cluster.journals import END, Node
from elbowroom.diagnosis.own_end import explain_own_end
from elbowroom.journal.reader import read_journal
from elbowroom.supervisor.identity.membership import Membership
from elbowroom.supervisor.identity.run_id import shared_run_id

NODES, CULPRIT = 1000, 617
TARGET_S = 5.0


def simulate(home: Path, records: int) -> list[Path]:
    """One node's disk fills, and all the others lose it."""
    history = Node(0, age_s=30 * records)
    for at in range(-30 * records, 0, 60):
        history.memory(at, 60).disk(at, -at / records)
    samples = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in history.records[1:])
    paths = []
    for rank in range(NODES):
        node = Node(rank, age_s=30 * records)
        path = (node.write_failed(0).exited(1) if rank == CULPRIT else node.lost_peer(2).exited(3)).write(home)
        first, rest = path.read_text().split("\n", 1)
        path.write_text(f"{first}\n{samples}{rest}")
        paths.append(path)
    paths[CULPRIT].with_name(f"{END:.3f}-{paths[CULPRIT].stem}.trouble").touch()
    return paths


def command(*arguments: str) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "elbowroom", *arguments], check=True, capture_output=True, text=True)
    return time.perf_counter() - began, done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=2880, help="in each journal (default: a day's samples)")
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as home:
        os.environ["ELBOWROOM_HOME"] = home
        paths = simulate(Path(home), records)
        print(f"{NODES:,} journals of {records:,} records, {sum(path.stat().st_size for path in paths) / 1e6:.0f} MB")
        times_s = {}
        times_s["explain"], explained = command("explain", "--json")
        times_s["status"], shown = command("status")
        times_s["report"], _ = command("report", "-o", os.path.join(home, "report.html"))
        for name, seconds in times_s.items():
            print(f"{name:8} {seconds:5.2f} s   (target: under {TARGET_S:.0f} s)")

        own, began = read_journal(paths[3]), time.perf_counter()
        own_verdict, _ = explain_own_end(own)
        print(f"one node's own verdict as it ends: {(time.perf_counter() - began) * 1000:.0f} ms")
        member = Membership(key="job", seat=f"rank{NODES}", size=NODES + 1)
        run_id = shared_run_id(member, "late", ["python"])
        paths[0].parent.rename(paths[0].parent.with_name(run_id))
        began = time.perf_counter()
        joined = shared_run_id(member, "late", ["python"])
        print(f"one more node joining: {(time.perf_counter() - began) * 1000:.0f} ms")
    found = {json.loads(explained)["rank"], own_verdict.rank}
    is_right = found == {CULPRIT} and f"rank {CULPRIT} failed first" in shown and joined == run_id
    print("the verdicts name the right node" if is_right else "WRONG VERDICT")
    return 0 if is_right and max(times_s.values()) < TARGET_S else 1


if __name__ == "__main__":
    sys.exit(main())
