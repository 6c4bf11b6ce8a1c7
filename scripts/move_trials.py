"""Long trials of the moving of memory.

    python scripts/move_trials.py moves [COUNT]     tests/memory/stress.c lives through 5,000 moves
    python scripts/move_trials.py kills [COUNT]     and through 500 kills of the supervisor, and 100 of the mover
    python scripts/move_trials.py races [COUNT]     jobs that fill memory at full speed are saved 20 times, under load

The races need the right to make a child cgroup v1 memory group.
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.insert(0, str(TESTS))
from support.cramped import MemoryCap  # noqa: E402
from support.jobs import Elbowroom, python, wait_until  # noqa: E402
from support.moving import FORCED, RACES, build_stress, mover_of  # noqa: E402

WHOLE = "started\nwhole\n"


def moves(elbowroom, count=5000):
    job = elbowroom.spawn([*FORCED, "run", "--", build_stress(elbowroom.folder), "over"], env={"MOVE_EVERY_MS": 5})
    job.expect("go to disk")
    while job.returncode is None and elbowroom.journal().last("overflow")["stops"] < count:
        time.sleep(2)
    (elbowroom.folder / "over").touch()
    print(f"{elbowroom.journal().last('overflow')['stops']} moves: {job.wait().stdout.splitlines()[-1]}")
    return job.stdout == WHOLE


def kill_once(elbowroom, stress, victim, delay_s):
    over = elbowroom.folder / "over"
    environment = {"MOVE_EVERY_MS": 3} | ({"MOVER_MAY_DIE": 1} if victim == "mover" else {})
    job = elbowroom.spawn([*FORCED, "run", "--", stress, over], env=environment).expect("started")
    time.sleep(delay_s)
    os.kill(job.pid if victim == "supervisor" else mover_of(job.pid), signal.SIGKILL)
    time.sleep(0.05)
    over.touch()
    wait_until(lambda: job.stdout != "started\n", describe=job.__repr__)
    over.unlink()
    elbowroom.close()
    elbowroom.jobs.clear()
    return job.stdout


def kills(elbowroom, count=500):
    stress, chance, harmed = build_stress(elbowroom.folder), random.Random(0), []
    for victim, trials in (("supervisor", count), ("mover", count // 5)):
        outputs = [kill_once(elbowroom, stress, victim, chance.uniform(0, 0.15)) for _ in range(trials)]
        harmed += [output for output in outputs if output != WHOLE]
        print(f"{outputs.count(WHOLE)} of {trials} jobs are whole after a kill of the {victim}", flush=True)
    print(*harmed, sep="", end="")
    return not harmed


def races(elbowroom, count=20):
    for _ in os.sched_getaffinity(0):
        elbowroom.spawn(["sh", "-c", "while :; do :; done"])
    lost = 0
    for name, (limit, source) in RACES.items():
        saved = 0
        for _ in range(count):
            with contextlib.closing(MemoryCap(limit)) as cap:
                saved += elbowroom("run", "--", *python(source), prefix=cap.prefix).returncode == 0
        print(f"{name}: saved {saved} of {count} times", flush=True)
        lost += count - saved
    return not lost


if __name__ == "__main__":
    trial = {each.__name__: each for each in (moves, kills, races)}.get("".join(sys.argv[1:2])) or sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Elbowroom(Path(folder))) as runner:
        os.environ["ELBOWROOM_HOME"] = f"{folder}/home"
        has_passed = trial(runner, *map(int, sys.argv[2:]))
    sys.exit(0 if has_passed else 1)
