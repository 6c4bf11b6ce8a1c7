"""Real kills and failed allocations, and what is said about them."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from elbowroom.diagnosis.memory.patterns import PARTS, describe_split
from elbowroom.diagnosis.runs import explain_run
from elbowroom.journal.reader import read_journal
from elbowroom.journal.runs import list_runs
from support.jobs import JOBS, python, wait_until

LEAK = """
    import sys, time
    kept = []
    while True:
        kept.append(b"x" * (int(sys.argv[1]) << 10))
        time.sleep(0.03)
"""


def assert_adds_up(split):
    assert sum(split[part] for part in PARTS) == pytest.approx(split["used_bytes"], rel=0.1), split


def test_a_leak_is_foreseen_and_named(elbowroom, memory_cap):
    source = """
        import os, time
        os.makedirs("out")
        kept = []
        for step in range(1, 9999):
            kept.append(b"x" * (260 << 10))
            if step % 50 == 1:
                open(f"out/model-{step}.pt", "wb").write(bytes(2 << 20))
            time.sleep(0.03)
    """
    job = elbowroom("run", "--overflow=off", "--", *python(source), prefix=memory_cap("200m").prefix)
    assert job.returncode == -signal.SIGKILL
    trend, close = elbowroom.journal().all("memory_warning")
    assert re.search(r"grows by .* if this continues, it runs out in about", trend["text"])
    assert "the kernel will kill the job" in close["text"]
    assert f"the newest whole checkpoint is out/{os.path.basename(close['checkpoint'])}" in job.stderr
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["pattern"], verdict["confidence"]) == ("memory", "growth", "certain")
    pace = re.search(r"grows by about (\d+) MB a checkpoint", verdict["fixes"][0])
    assert int(pace[1]) == pytest.approx(50 * 0.266, rel=0.2)


def test_a_rise_with_no_steps_gets_its_numbers_and_a_size(elbowroom, memory_cap):
    job = elbowroom("run", "--overflow=off", "--", *python(LEAK, 2000), prefix=memory_cap("150m").prefix)
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["pattern"]) == ("memory", None) and "leak" not in job.stderr
    assert re.search(r"memory rose (steadily )?from \d+ MB to 157 MB", job.stderr)
    assert "it needed more than 157 MB" in verdict["fixes"][0]


def test_a_rescue_is_explained_afterwards():
    sample = Path(__file__).parent.parent / "samples/journals-1/overflow.jsonl"
    verdict = explain_run([read_journal(sample)], live=False)
    assert (verdict.cause, verdict.summary) == ("none", "the job succeeded")
    assert "a shortage of RAM: up to 239 MB" in verdict.evidence[0] and "with 456 MB of RAM" in verdict.fixes[0]


def test_one_large_allocation_is_no_leak(elbowroom, memory_cap):
    source = "import time; first = b'x' * (60 << 20); time.sleep(1.5); second = b'x' * (400 << 20)"
    shell = ["sh", "-c", '"$@"; exit $?', "sh"]
    job = elbowroom("run", "--overflow=off", "--", *shell, *python(source), prefix=memory_cap("200m").prefix)
    assert job.returncode == 137
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["pattern"], verdict["confidence"]) == ("memory", "peak", "certain")


def test_a_pool_that_hangs_after_a_kill_is_told_of_and_explained(elbowroom, memory_cap):
    source = """
        import multiprocessing, time
        def task(number):
            volume = b"x" * (30 << 20)
            time.sleep(3 + number / 2)
            smooth = volume[1:]
            time.sleep(200)
        multiprocessing.get_context("fork").Pool(4).map(task, range(4), 1)
    """
    job = elbowroom.start("run", "--overflow=off", "--", *python(source), prefix=memory_cap("220m").prefix)
    job.expect("the job may now hang")
    wait_until(lambda: elbowroom.journal().may_hang)
    status = elbowroom("status").stdout
    assert status.count("running, but may hang") == 2 and "verdict (memory" in status, status
    job.process.terminate()
    job.wait()
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["pattern"]) == ("memory", "fan-out"), job
    assert re.match(r"run only [12] worker process", verdict["fixes"][0])


def test_programs_side_by_side_are_not_summed_up_as_the_main_process(elbowroom, memory_cap):
    command = [
        "sh",
        "-c",
        '"$@" & "$@" & "$@"',
        "sh",
        *python("import time; kept = b'x' * (40 << 20); time.sleep(200)"),
    ]
    elbowroom.start("run", "--", *command, prefix=memory_cap("400m").prefix)
    wait_until(list_runs)
    split = wait_until(lambda: [s for s in elbowroom.journal().all("processes") if s["siblings_bytes"] > 120 << 20])[0]
    assert split["main_bytes"] < 60 << 20 and "by the largest process" in describe_split(split)


def test_a_limit_that_the_job_enters_later_is_followed(elbowroom, memory_cap):
    elbowroom("run", "--overflow=off", "--", *memory_cap("150m").prefix, *python(LEAK, 2000))
    assert elbowroom.journal().last("memory")["limit_bytes"] == 150 << 20
    assert elbowroom.verdict()["confidence"] == "certain"


def test_kill_9_is_not_blamed_on_memory_even_after_a_neighbours_kill(elbowroom, memory_cap):
    cap = memory_cap("200m")
    source = "import os, time; print('pid', os.getpid(), flush=True); time.sleep(200)"
    job = elbowroom.start("run", "--", *python(source), prefix=cap.prefix).expect("pid")
    assert elbowroom.spawn([*cap.prefix, *python("b'x' * (400 << 20)")]).wait().returncode == -signal.SIGKILL
    wait_until(lambda: elbowroom.journal().last("oom_kill", victim=None))
    os.kill(int(job.stdout.split()[1]), signal.SIGKILL)
    job.wait()
    verdict = elbowroom.verdict()
    assert verdict["cause"] == "none"
    assert "kill -9" in verdict["summary"]


def test_a_record_that_stops_near_the_limit_is_a_likely_kill(elbowroom, memory_cap):
    source = "import time; kept = b'x' * (555 << 20); print('ready', flush=True); time.sleep(200)"
    job = elbowroom.start("run", "--overflow=off", "--", *python(source), prefix=memory_cap("600m").prefix).expect(
        "ready"
    )
    wait_until(lambda: any(sample["headroom_bytes"] < 45 << 20 for sample in elbowroom.journal().all("memory")))
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["confidence"]) == ("memory", "likely")
    assert "whole container" in verdict["summary"]


def test_ulimit_v_is_named(elbowroom):
    job = elbowroom("run", "--", "sh", "-c", 'ulimit -v 300000; exec "$@"', "sh", *python(LEAK, 10000))
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["confidence"]) == ("memory", "certain")
    assert "`ulimit -v`" in verdict["summary"]
    assert "of the 307 MB of address space" in job.stderr


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("bytearray(1 << 50)", "memory"),
        ("import numpy; numpy.ones(1 << 47)", "memory"),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 79 GiB total)')", "gpu-memory"),
        ("raise ValueError('the memory of an elephant')", "none"),
    ],
)
def test_uncaught_allocation_errors_reach_the_verdict(elbowroom, source, cause):
    job = elbowroom("run", "--", *python(source))
    assert elbowroom.verdict()["cause"] == cause
    assert ("verdict" in job.stderr) == (cause != "none") and "workers" not in job.stderr


def test_the_parts_add_up_with_forks_pinned_pages_and_segments(elbowroom, memory_cap):
    source = """
        import mmap, os, time
        from multiprocessing import shared_memory
        MB = 1 << 20
        read_only, rewritten, copied = (bytearray(b"x" * size * MB) for size in (60, 50, 30))
        segment = shared_memory.SharedMemory(create=True, size=40 * MB)
        segment.buf[::4096] = bytes(40 * 256)
        for _ in range(3):
            if not os.fork():
                copied[::4096] = bytes(30 * 256)
                time.sleep(200)
        rewritten[::4096] = bytes(50 * 256)
        time.sleep(1)
        print("ready", flush=True)
        while not os.path.exists("end"):
            time.sleep(0.05)
        segment.unlink()
    """
    job = elbowroom.start("run", "--", *python(source), prefix=memory_cap("450m").prefix).expect("ready")
    split = wait_until(lambda: _split_with(elbowroom, 88 << 20), describe=lambda: elbowroom.journal().last("processes"))
    (elbowroom.folder / "end").touch()
    job.wait()
    assert_adds_up(split)
    assert split["workers"] == 3
    assert split["each_worker_bytes"] == pytest.approx([31 << 20] * 3, rel=0.1)
    assert split["copied_bytes"] == pytest.approx((3 * 30) << 20, rel=0.1)  # the parent's rewriting is not theirs
    assert split["workers_bytes"] == sum(split["each_worker_bytes"])
    assert split["shared_bytes"] == pytest.approx(40 << 20, rel=0.1)


def _split_with(elbowroom, workers_bytes):
    split = elbowroom.journal().last("processes")
    return split if split and split["workers_bytes"] > workers_bytes else None


@pytest.mark.slow
def test_prefetching_is_named_with_settings_that_do_fit(elbowroom, memory_cap):
    growing = [sys.executable, JOBS / "growing_batches.py"]
    job = elbowroom("run", "--observe", "--", *growing, prefix=memory_cap("1200m").prefix)
    assert job.returncode != 0
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["pattern"], verdict["confidence"]) == ("memory", "prefetch", "certain"), job
    assert "not a leak" in verdict["summary"]
    assert re.search(r"4 workers x prefetch_factor 4 x batches of \d\d MB \(batch size 32\)", job.stderr)
    assert not elbowroom.journal().last("loader")["held_s"]

    batch_size = re.search(r"a batch size of (\d+) fits", job.stderr)[1]
    advised = elbowroom.spawn([*memory_cap("1200m").prefix, *growing, "--schedule", batch_size]).wait()
    assert advised.returncode == 0, (job, advised)


@pytest.mark.slow
def test_queued_batches_are_in_the_split_when_shm_is_small(elbowroom, memory_cap, mounts):
    mounts.shm("16m")
    source = """
        import os, time, torch
        data = torch.zeros(1, 1).expand(99, 6 << 20)
        batches = iter(torch.utils.data.DataLoader(data, num_workers=2, prefetch_factor=6))
        batch = next(batches)
        print("ready", flush=True)
        while not os.path.exists("end"):
            time.sleep(0.05)
    """
    job = elbowroom.start("run", "--", *python(source), prefix=memory_cap("900m").prefix).expect("ready")
    split = wait_until(lambda: elbowroom.journal().last("processes", backlog_bytes=12 * (24 << 20)))
    (elbowroom.folder / "end").touch()
    job.wait()
    assert_adds_up(split)
    assert split["queued_bytes"] == pytest.approx(13 * (24 << 20), rel=0.1)
    assert split["lifted_bytes"] == pytest.approx(13 * (24 << 20), rel=0.1)


@pytest.mark.slow
def test_copy_on_write_is_named(elbowroom, memory_cap):
    source = """
        import time, torch
        class Captions:
            items = [b"%0400d" % number for number in range(400_000)]
            def __len__(self):
                return 100
            def __getitem__(self, index):
                time.sleep(0.15)
                return sum(map(len, self.items[index // 4 * 16_000 : (index // 4 + 1) * 16_000]))
        for batch in torch.utils.data.DataLoader(Captions(), num_workers=4):
            pass
    """
    job = elbowroom("run", "--overflow=off", "--", *python(source), prefix=memory_cap("800m").prefix)
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["pattern"], verdict["confidence"]) == ("memory", "copy-on-write", "certain"), job
    assert "numpy or Arrow" in verdict["fixes"][0]
    assert re.search(r"4 forked workers had copied \d+ MB", job.stderr)


def test_idle_forks_are_not_blamed_for_what_their_parent_rewrites(elbowroom, memory_cap):
    source = """
        import os, time
        data = bytearray(b"x") * (90 << 20)
        if not os.fork():
            time.sleep(200)
        time.sleep(0.5)
        data[::4096] = bytes(90 * 256)
        print("ready", flush=True)
        time.sleep(200)
    """
    job = elbowroom.start("run", "--overflow=off", "--", *python(source), prefix=memory_cap("240m").prefix)
    job.expect("ready")
    split = wait_until(lambda: [s for s in elbowroom.journal().all("processes") if s["main_bytes"] > 170 << 20])[0]
    assert split["workers"] == 1 and split["workers_bytes"] < 10 << 20 and split["copied_bytes"] < 10 << 20
    assert_adds_up(split)
    assert job.stderr == ""


@pytest.mark.slow
def test_a_worker_ended_by_kill_9_is_not_blamed_on_memory(elbowroom):
    source = """
        import torch
        batches = iter(torch.utils.data.DataLoader(range(1 << 30), num_workers=2))
        batches._workers[0].kill()
        for batch in batches:
            pass
    """
    job = elbowroom("run", "--", *python(source))
    assert "DataLoader worker" in job.stderr
    assert elbowroom.verdict()["cause"] == "none"
