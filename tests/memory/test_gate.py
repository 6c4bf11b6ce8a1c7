"""Real PyTorch loaders under a real memory limit."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.jobs import ELBOWROOM, JOBS, python, wait_until

pytestmark = pytest.mark.slow

SCENARIOS = [sys.executable, Path(__file__).with_name("loader_scenarios.py")]
GROWING = [sys.executable, JOBS / "growing_batches.py"]

PRELUDE = """
import multiprocessing, os, sys, time, torch
from torch.utils.data import DataLoader
torch.set_num_threads(1)

class Data:
    def __init__(self, size, megabytes, before=lambda index: None):
        self.size, self.megabytes, self.before = size, megabytes, before
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        self.before(index)
        return torch.full((self.megabytes << 18,), float(index))

def fill_until(cgroup, free_megabytes):
    stat = dict(line.split() for line in open(cgroup + "/memory.stat"))
    free = int(stat["hierarchical_memory_limit"]) - int(stat["total_rss"]) - int(stat["total_shmem"])
    return b"x" * (free - (free_megabytes << 20))
"""


def torch_job(source, *arguments):
    return python(PRELUDE + textwrap.dedent(source), *arguments)


def held_s(journal):
    return sum({record["id"]: record["held_s"] for record in journal.all("loader")}.values())


# Each limit has room for the scenarios' processes, but not for their queues.
LIMITS = {
    "shuffled iterable persistent_iterable persistent_with_break early_break worker_exception pinned arrays": "330m",
    "several_loaders": "390m",
    "spawn forkserver": "440m",
    "named_segments": "530m",
}


@pytest.fixture(scope="module")
def roomy_digests():
    command, small = [*SCENARIOS, *" ".join(LIMITS).split()], os.environ | {"SAMPLE_FLOATS": "8"}
    return json.loads(subprocess.run(command, env=small, check=True, capture_output=True).stdout)


@pytest.mark.parametrize("names", LIMITS, ids=lambda names: names.split()[0])
def test_held_loaders_give_the_bits_of_a_roomy_run(elbowroom, memory_cap, roomy_digests, names):
    job = elbowroom("run", "--", *SCENARIOS, *names.split(), prefix=memory_cap(LIMITS[names]).prefix)
    assert job.returncode == 0, job
    assert json.loads(job.stdout) == {name: roomy_digests[name] for name in names.split()}
    assert held_s(elbowroom.journal()) > 0
    if names == "spawn forkserver":  # one worker, whose queue and freed heap are all that outgrows the limit
        assert "go to disk" not in job.stderr, job


def test_growing_batches_survive_a_memory_limit_and_a_small_shm(elbowroom, memory_cap, mounts):
    digest = elbowroom.spawn(GROWING).wait().stdout.splitlines()[-1]
    assert digest.startswith("digest")
    for shm in (None, "64m"):
        if shm:
            mounts.shm(shm)
        job = elbowroom("run", "--", *GROWING, prefix=memory_cap("1200m").prefix)
        assert (job.returncode, job.stdout.splitlines()[-1]) == (0, digest), job
        assert "the data loader prefetches less" in job.stderr
        assert "4 workers x prefetch_factor 4" in job.stderr


@pytest.mark.parametrize("supervisors", [1, 2])
def test_ranks_share_one_limit(elbowroom, memory_cap, supervisors):
    cap = memory_cap("800m")
    source = """
        open(f"ready{os.environ['RANK']}", "w").close()
        while not (os.path.exists("ready0") and os.path.exists("ready1")):
            time.sleep(0.01)
        total = 0
        for batch in DataLoader(Data(24, 24), num_workers=4, prefetch_factor=5):
            time.sleep(0.08)
            total += int(batch[0, 0])
        os.write(1, b"%d\\n" % total)
    """
    launcher, guard = ["sh", "-c", 'RANK=0 "$@" & RANK=1 "$@"; wait', "sh"], [*ELBOWROOM, "run", "--"]
    command = [*guard, *launcher] if supervisors == 1 else [*launcher, *guard]
    job = elbowroom.spawn([*cap.prefix, *command, *torch_job(source)]).wait()
    assert job.stdout.split() == ["276", "276"], job


def test_waiting_at_the_gate_is_no_timeout_but_a_hang_still_is(elbowroom, memory_cap):
    cap = memory_cap("500m")
    source = """
        # Unguarded, the slow sample is made while the trainer is busy, long before it is asked for.
        delays, filled = {4: 3, 5: 600}, multiprocessing.Event()
        data = Data(6, 16, lambda i: filled.wait() if i == 1 else time.sleep(delays.get(i, 0)))
        batches = iter(DataLoader(data, num_workers=1, prefetch_factor=5, timeout=2))
        next(batches), time.sleep(0.5)
        ballast = fill_until(sys.argv[1], 80)
        filled.set()
        time.sleep(3.5)
        try:
            while True:
                print(int(next(batches)[0, 0]))
        except RuntimeError as error:
            print(error)
            batches._workers[0].kill()
            os._exit(0)
    """
    job = elbowroom("run", "--", *torch_job(source, cap.path), prefix=cap.prefix, env={"PYTHONUNBUFFERED": 1})
    assert job.stdout.splitlines() == ["1", "2", "3", "4", "DataLoader timed out after 2 seconds"], job
    assert held_s(elbowroom.journal()) > 2


def test_a_worker_that_needs_a_held_one_does_not_deadlock(elbowroom, memory_cap):
    cap = memory_cap("700m")
    source = """
        loader = DataLoader(Data(2, 16), num_workers=2)
        for batch in loader:  # so that the size of a batch is known
            pass
        ballast = fill_until(sys.argv[1], 100)
        meeting = multiprocessing.Barrier(2)
        loader.dataset.before = lambda index: (meeting.wait(), time.sleep(index / 2))
        print([int(batch[0, 0]) for batch in loader])
    """
    job = elbowroom("run", "--", *torch_job(source, cap.path), prefix=cap.prefix)
    assert job.stdout == "[0, 1]\n", job
    assert held_s(elbowroom.journal()) > 4


def test_a_healthy_job_near_its_limit_is_not_held_or_warned(elbowroom, memory_cap):
    cap = memory_cap("600m")
    source = """
        ballast = fill_until(sys.argv[1], 100)
        for batch in DataLoader(Data(200, 2), num_workers=2):
            time.sleep(0.005)
    """
    steady = {"MALLOC_MMAP_THRESHOLD_": 1 << 17}  # or else what glibc keeps would take the rest of the limit
    job = elbowroom("run", "--", *torch_job(source, cap.path), prefix=cap.prefix, env=steady)
    assert (job.returncode, job.stderr) == (0, "")
    journal = elbowroom.journal()
    assert journal.last("memory")["peak_bytes"] > 0.87 * (600 << 20)
    assert held_s(journal) == 0


def test_the_gate_opens_when_the_supervisor_dies(elbowroom, memory_cap):
    cap = memory_cap("500m")
    source = """
        def note_made(samples):
            open(f"made{int(samples[0][0])}", "w").close()
            return samples[0]
        ballast = fill_until(sys.argv[1], 110)
        batches = iter(DataLoader(Data(3, 24), num_workers=1, prefetch_factor=3, collate_fn=note_made))
        while not os.path.exists("made2"):
            time.sleep(0.05)
        print("all were made")
    """
    job = elbowroom.start("run", "--", *torch_job(source, cap.path), prefix=cap.prefix)
    job.expect("prefetches less")
    assert not (elbowroom.folder / "made2").exists()
    os.kill(job.pid, signal.SIGKILL)
    (cap.path / "memory.limit_in_bytes").write_text("1g")  # the batches need it; only a supervisor would tell the gate
    wait_until(lambda: "all were made" in job.stdout, describe=lambda: job)


def test_segments_on_disk_survive_a_sudden_jump(elbowroom, memory_cap, mounts):
    disk = mounts.ext4("1g")
    source = """
        # Twelve times larger, with nothing to tell of it beforehand.
        data = [torch.tensor([float(index)]).expand((8 if index < 8 else 96) << 18) for index in range(14)]
        batches = iter(DataLoader(data, num_workers=4, prefetch_factor=2))
        print(sum(int(batch[0, -1]) for batch in batches))
    """
    job = elbowroom("run", "--spill", disk, "--", *torch_job(source), prefix=memory_cap("480m").prefix)
    assert (job.returncode, job.stdout) == (0, "91\n"), job
    assert f"new shared memory is kept on disk in {disk}" in job.stderr
    assert not [path for path in disk.rglob("*") if path.is_file()]


def test_an_unknown_loader_is_only_watched(elbowroom, tmp_path):
    source = """
        import sys, torch
        from torch.utils.data import DataLoader, dataloader
        iterator = dataloader._MultiProcessingDataLoaderIter
        get_data = iterator._get_data
        iterator._get_data = changed = lambda self, patience=None: get_data(self)

        import elbowroom
        with elbowroom.guard():
            print(sum(int(batch) for batch in DataLoader(range(10), num_workers=2)), iterator._get_data is changed)
    """
    job = elbowroom.spawn(python(source)).wait()
    assert job.stdout == "45 True\n", job
    assert "(_get_data differs), so memory is only watched" in job.stderr
    assert elbowroom.journal().last("loader", workers=2, prefetch_factor=2, gated=False)
