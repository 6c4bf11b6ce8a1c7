"""Without --wait, only a write whose loss is likely to end the job waits for long."""

import re
import subprocess
from types import SimpleNamespace

import pytest

from elbowroom.supervisor.holds import brief
from elbowroom.supervisor.holds.outputs import Outputs
from support.cramped import fill
from support.holding import HELD, rescue
from support.jobs import python

MB = 1 << 20
REFUSED = "and the job gets the error"
OPTIONAL_WRITES = """
    import contextlib, logging, os
    logging.basicConfig(filename="train.log", level=logging.INFO)
    logging.raiseExceptions = False
    for step in range(3000):
        logging.info("step %d", step)
    os.makedirs(".cache/tool")
    for number in range(300):
        with contextlib.suppress(OSError), open(f".cache/tool/{number:x}.json", "wb") as file:
            file.write(bytes(2 << 20 if number % 2 else 20))
    with contextlib.suppress(OSError), open("probe", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 3 << 20)
    print("lived", flush=True)
"""
# The supervisor's share is raised, so that a job of a second has a wait worth announcing.
GENEROUS = """
    import sys
    from elbowroom.cli import main
    from elbowroom.supervisor.holds import brief
    brief._SHARE, brief._SHORTEST_S = float(sys.argv[1]), 0.1
    sys.exit(main(["run", "--", *sys.argv[2:]]))
"""


@pytest.fixture
def disk(mounts):
    return mounts.tmpfs("8m")


def test_logs_caches_and_probes_get_their_errors_and_a_checkpoint_then_waits(elbowroom, disk):
    filler = fill(disk)
    source = OPTIONAL_WRITES + "    open('model.pt', 'w').write('weights')"
    job = elbowroom.start("run", "--", *python(source), cwd=disk).expect("lived").expect("Holding model.pt")
    assert job.stderr.count(REFUSED) >= 1 and re.search("within 12?h", job.stderr), job
    assert len(elbowroom.journal().all("failure")) < 50  # it did not ask about each
    rescue(job, filler)
    assert (disk / "model.pt").read_text() == "weights"


def test_a_chosen_wait_holds_everything(elbowroom, disk):
    filler = fill(disk)
    job = elbowroom.start("run", "--wait", "10m", "--", "sh", "-c", "echo line > train.log", cwd=disk)
    assert REFUSED not in rescue(job, filler).stderr


def test_remedies_still_run(elbowroom, disk):
    source = "open('train.log', 'w').write('line')"
    job = elbowroom("run", "--on-full", f"rm {fill(disk)}", "--", *python(source), cwd=disk)
    assert job.returncode == 0 and (disk / "train.log").read_text() == "line", job


def test_a_brief_wait_is_announced_and_a_file_gets_one_only(elbowroom, disk):
    fill(disk)
    source = """
        import contextlib, time
        for pause_s in (0.5, 1.1):
            time.sleep(pause_s)
            with contextlib.suppress(OSError), open("train.log", "a") as file:
                file.write("line")
    """
    job = elbowroom.spawn(python(GENEROUS, 1, *python(source)), cwd=disk).wait()
    assert (job.returncode, job.stderr.count(HELD), job.stderr.count(REFUSED)) == (0, 1, 1), job
    (hold,) = elbowroom.journal().all("hold")
    assert elbowroom.journal().all("failure")[0]["held_s"] >= hold["wait_s"] - 0.01 >= 0.49


def test_a_checkpoint_gives_its_wait_to_a_call_that_is_waiting_briefly(elbowroom, disk):
    filler = fill(disk)
    source = """
        import threading, time
        def write(name):
            with open(name, "w") as file:
                file.write("text")
        time.sleep(0.2)
        threading.Thread(target=write, args=["train.log"]).start()
        input()
        write("model.pt")
    """
    job = elbowroom.spawn(python(GENEROUS, 300, *python(source)), cwd=disk, stdin=subprocess.PIPE).expect(HELD)
    job.process.stdin.write(b"\n")
    job.process.stdin.close()
    rescue(job.expect("Holding model.pt"), filler)
    assert elbowroom.journal().last("hold")["wait_s"] >= 3600 and (disk / "train.log").read_text() == "text"


def judged(stored=(), **held):
    """A run in /work with a home on the full mount, and a call that waits there."""
    files = [SimpleNamespace(path=f"/full/{name}", size=size) for name, size in stored]
    run = SimpleNamespace(cwd="/work", started=0, options=SimpleNamespace(wait_s=None, checkpoints=["/full/mine-*"]))
    run.files = SimpleNamespace(written_since=lambda *_: files)
    fields = {"call": "write", "size_bytes": 0, "need_bytes": 100, "appends": False, "mapped": False} | held
    return run, SimpleNamespace(**fields | {"mount": "/full", "path": f"/full/{held['path']}"})


@pytest.mark.parametrize(
    ("is_long", "held", "stored"),
    [
        (True, {"path": "model.pt.tmp"}, []),
        (True, {"path": "out/checkpoint-500", "call": "mkdir"}, []),
        (True, {"path": "logs/checkpoints/100/d/8fa3"}, []),
        (True, {"path": "mine-7/state"}, []),
        (True, {"path": "tmp/#12 (deleted)", "size_bytes": 30 * MB}, []),
        (True, {"path": "features.npy", "call": "fallocate", "need_bytes": 30 * MB}, []),
        (True, {"path": "index", "mapped": True}, []),
        (True, {"path": "submission.csv"}, []),
        (True, {"path": "scores.pkl"}, []),
        (False, {"path": "me/.cache/tool/table.csv"}, []),
        (True, {"path": "me/.cache/huggingface/hub/blobs/8fa3", "need_bytes": 10 * MB}, []),
        (True, {"path": "own_cache/train.arrow", "size_bytes": 10 * MB}, []),
        (True, {"path": "me/.triton/cache/b/kernel.json"}, [("me/.triton/cache/a/kernel.cubin", 2 * MB)]),
        (True, {"path": "train.log"}, [("scores.csv", 90)]),
        (True, {"path": "me/.cache/matplotlib/fontlist.json"}, [("stage1", 2 * MB)]),
        (False, {"path": "me/.cache/matplotlib/fontlist.json"}, [("me/.config/tool/state", 2 * MB)]),
        (False, {"path": "me/.cache/pip/http-v2/8/fa3.body", "size_bytes": 900 * MB}, []),
        (False, {"path": "me/.cache/huggingface/hub/refs/main"}, []),
        (False, {"path": "jax/jit_f-8fa3-cache", "need_bytes": 9 * MB}, [("jax/jit_g-77-cache", 9 * MB)]),
        (False, {"path": "checkpoints/train.log", "size_bytes": 9 * MB}, [("checkpoints/train.log.1", 9 * MB)]),
        (False, {"path": "progress", "size_bytes": 9 * MB, "appends": True}, []),
        (False, {"path": "probe.bin", "call": "fallocate", "size_bytes": 9 * MB}, [("probe.bin", 9 * MB)]),
    ],
)
def test_what_counts_as_output(monkeypatch, is_long, held, stored):
    monkeypatch.setattr("os.environ", {"HOME": "/full/me"})
    monkeypatch.setattr("elbowroom.limits.caches.known_caches.__defaults__", ({"HOME": "/full/me"},))
    run, hold = judged(stored, **held)
    assert Outputs(run, "/full").are_at_stake(hold) == is_long


def test_all_brief_waits_together_take_a_tenth_of_the_time_that_the_job_has_run(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(brief, "time", SimpleNamespace(monotonic=lambda: clock.now))
    waits, waited_s = brief.BriefWaits(judged(path="")[0]), []
    for number, running_s in enumerate([5, 95, 0, 5, 995]):
        clock.now += running_s
        hold = judged(path=f"{number}.log")[1]
        hold.began = clock.now
        hold.brief_until = waits.deadline_for(hold)
        waits.count_time([hold])
        waited_s.append(hold.brief_until - clock.now)
        clock.now = hold.brief_until
        waits.count_time([])
    assert waited_s == pytest.approx([0, 10, 0, 0, 100])
