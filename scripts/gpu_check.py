"""Proves the GPU rescue on a real card: python scripts/gpu_check.py [WORD...]

Runs the checks whose titles have one of the words, or all. It needs an idle NVIDIA card of 16 GB or more, torch,
transformers, accelerate and lightning. This process is the neighbour
that takes up the card, with plain allocations. A rescued job has to give the bits of a bare run with room.
"""

import contextlib
import ctypes
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from elbowroom.journal.reader import read_journal
from elbowroom.limits.memory import find_memory

ROOT = Path(__file__).resolve().parent.parent
TROUBLE_STEP = 10  # as in gpu_jobs.py
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class Neighbour:
    def __init__(self):
        self._cuda, self._blocks, context = ctypes.CDLL("libcuda.so.1"), [], ctypes.c_void_p()
        if self._cuda.cuInit(0) or self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
            sys.exit("this needs an NVIDIA card")
        self._cuda.cuCtxSetCurrent(context)
        name = ctypes.create_string_buffer(96)
        self._cuda.cuDeviceGetName(name, len(name), 0)
        self.card = name.value.decode()

    def crowd(self, left_bytes):
        free, total, block = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_uint64()
        self._cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        if self._cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_uint64(max(1, free.value - left_bytes))):
            raise RuntimeError("the neighbour could not take the card's memory")
        self._blocks.append(block)

    def leave(self):
        while self._blocks:
            self._cuda.cuMemFree_v2(self._blocks.pop())


@contextlib.contextmanager
def memory_cap(mib):
    """The start of a command that runs in a new child of this process's memory cgroup."""
    folder = Path(find_memory().levels[0], f"gpu-check-{os.getpid()}")
    folder.mkdir()
    try:
        limits = [folder / "memory.max", folder / "memory.limit_in_bytes"]
        next(filter(Path.exists, limits), limits[0]).write_text(f"{mib}M")
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', folder / "cgroup.procs"]
    finally:
        deadline = time.monotonic() + 10
        while (folder / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
        folder.rmdir()


@dataclass
class Job:
    name: str
    arguments: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    flags: tuple | None = None  # of `elbowroom run`; None for a bare job
    is_crowded: bool = False
    memory_mib: int | None = None
    limit_s: float = 60

    def start(self, folder, clean_up):
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        try:
            prefix = clean_up.enter_context(memory_cap(self.memory_mib)) if self.memory_mib else []
        except (OSError, IndexError) as error:
            print(f"no memory cgroup can be made ({error}), so the limit is given as by a Slurm without cgroups")
            prefix = ["env", "SLURM_JOB_ID=1", f"SLURM_MEM_PER_NODE={self.memory_mib}"]
        guard = [] if self.flags is None else [sys.executable, "-m", "elbowroom", "run", *self.flags, "--"]
        command = [*guard, sys.executable, ROOT / "scripts" / "gpu_jobs.py", self.name, json.dumps(self.arguments)]
        with open(self._folder / "stderr", "w") as stderr:
            self._process = subprocess.Popen(
                [*prefix, *command],
                env=os.environ | self.environment | {"ELBOWROOM_HOME": str(self._folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                start_new_session=True,
            )
        clean_up.callback(self.kill)

    def finish(self, neighbour):
        self.result, timer = {}, threading.Timer(self.limit_s, self.kill)
        timer.start()
        for line in self._process.stdout:
            word, _, rest = line.strip().partition(" ")
            if word == "@crowd" and self.is_crowded:
                neighbour.crowd(int(rest))
            elif word == "@leave":
                neighbour.leave()
            elif word == "@result":
                self.result = json.loads(rest)
            if word.startswith("@"):
                print(file=self._process.stdin, flush=True)
        self.status = self._process.wait()
        timer.cancel()
        neighbour.leave()
        self.stderr = (self._folder / "stderr").read_text()
        self.journal = next(map(read_journal, self._folder.glob("runs/*/*.jsonl")), None)

    def kill(self):
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    @property
    def phases(self):
        phases = [report["phase"] for report in self.journal.all("gpu_job")]
        return [phase for number, phase in enumerate(phases) if phases[number - 1 : number] != [phase]]

    @property
    def host_bytes(self):
        return max((report["peak_host_bytes"] for report in self.journal.all("gpu_job")), default=0)

    def slowdown(self, steps):
        seconds = self.result["seconds"]
        return statistics.median(seconds[steps]) / statistics.median(seconds[5:TROUBLE_STEP])


def run_in_turn(jobs, neighbour, started_ahead=6):
    """Yields each job as it ends. The next few do their imports meanwhile."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, contextlib.ExitStack() as clean_up:
        for job in jobs[:started_ahead]:
            job.start(folder, clean_up)
        for number, job in enumerate(jobs):
            job.finish(neighbour)
            for ahead in jobs[number + started_ahead :][:1]:
                ahead.start(folder, clean_up)
            yield job


def saved(job, bare):
    assert job.status == 0, f"exit {job.status}"
    assert job.host_bytes, "it needed no rescue, so this shows nothing"
    assert not bare or job.result["digest"] == bare.result.get("digest"), "other bits than the roomy run's"


def returned(job, bare):
    saved(job, bare)
    assert job.phases[-1] == "roomy", "the host's memory was not given back"
    if "seconds" in job.result:
        assert job.slowdown(slice(TROUBLE_STEP + 3, None)) < 1.25, "it is not back at full speed"


def chose_as_if_unguarded(job, bare):
    """cuDNN gets its error and takes another algorithm, so this is the one rescue whose bits may differ."""
    returned(job, bare)
    assert job.journal.last("gpu_error", refusal="workspace"), "cuDNN got no error"
    assert "results stay the same" not in job.stderr, "it promised the bits of a roomy run"


def lasted(job, bare):
    saved(job, bare)
    assert job.phases[-2:] == ["lasting", "roomy"], "it did not return when the neighbour left"
    assert job.slowdown(slice(24, 34)) < 2, "what is hot stayed on the host"


def leaked(job, bare):
    saved(job, bare)
    assert job.slowdown(slice(-20, None)) < 2.5, "what is hot stayed on the host"
    assert "that may stand in for it runs out in about" in job.stderr, "no word of when the host's share runs out"


def left_alone(job, bare):
    assert job.status == 0 and not job.host_bytes, "it was rescued, or failed"
    assert job.result["digest"] == bare.result.get("digest"), f"{job.result} against {bare.result}"


def moved_too(job, bare):
    saved(job, bare)
    assert any(record["peak_bytes"] for record in job.journal.all("overflow")), "no host memory was moved"


def refused(reason, pattern=None):
    def check(job, bare):
        assert job.status == 1, f"exit {job.status}"
        assert job.journal.last("gpu_error")["refusal"] == reason, job.journal.last("gpu_error")
        verdict = job.journal.last("verdict")
        assert verdict["cause"] == "gpu-memory" and pattern in (None, verdict["pattern"]), verdict

    return check


@dataclass
class Check:
    title: str
    judge: Callable
    job: Job
    bare: Job | None


def check(title, judge, name="train", *, env=None, flags=(), bare="roomy", memory_mib=None, **arguments):
    job = Job(name, arguments, env or {}, flags, is_crowded=True, memory_mib=memory_mib)
    return Check(title, judge, job, Job(name, arguments, is_crowded=bare == "crowded") if bare else None)


LASTING = {"steps": 70, "depth": 24, "short": 0.07, "leaves_at": 36}
LEAK = {"steps": 110, "depth": 16, "leak_mib": 64}
CHECKS = [
    check("a long batch", returned, long=1.5),
    check("a long batch, expandable segments", returned, env=EXPANDABLE, long=1.5),
    check("a neighbour who stays", lasted, **LASTING),
    check("a neighbour who stays, expandable segments", lasted, env=EXPANDABLE, **LASTING),
    check("a leak", leaked, **LEAK),
    check("a leak, expandable segments", leaked, env=EXPANDABLE, **LEAK),
    check("an inference loop", returned, "inference"),
    check("a second thread during the return", saved, "threads"),
    check("the Trainer's evaluation", returned, "trainer"),
    check("cuDNN's choice of workspace, before any rescue", chose_as_if_unguarded, "convolutions", bare=None),
    check("cuDNN's convolutions, after a rescue", returned, "convolutions", is_short_before=True),
    check("cuDNN's benchmark", returned, "convolutions", bare=None, benchmark=True),
    check("cuDNN's attention", returned, bare=None, long=1.5, way="cudnn-attention"),
    check("DDP with NCCL", returned, long=1.5, way="ddp"),
    check("torch.compile", returned, short=0.3, leaves_at=TROUBLE_STEP + 1, way="compile"),
    check("CUDA graphs", saved, "graphs"),
    check("accelerate's finder", left_alone, "accelerate_finder", bare="crowded"),
    check("Lightning's finder", left_alone, "lightning_finder", bare="crowded"),
    check("refused: it never fitted", refused("never-fitted"), bare=None, way="never-fits"),
    check("refused: the cap", refused("over-share", "neighbour"), flags=("--gpu-overflow", "50M"), bare=None, long=2),
    check("refused: too slow", refused("too-slow"), flags=("--wait", "1"), bare=None, steps=200, short=0.3, way="sgd"),
    check("pinned memory", moved_too, "pinned", flags=("--gpu-overflow", "4G"), memory_mib=6144, cold_mib=256),
]


def report(each):
    job, fault = each.job, None
    try:
        each.judge(job, each.bare)
    except (AssertionError, KeyError, TypeError) as error:
        fault = repr(error)
    print(f"{'FAILED' if fault else 'ok':6} {each.title}: {job.host_bytes / 1e9:.1f} GB on the host")
    if fault or os.environ.get("VERBOSE"):
        print("      ", fault or "", job.phases, [round(1000 * s) for s in job.result.get("seconds", ())], "ms")
        print(job.stderr[-2500:], each.bare.stderr[-1500:] if each.bare and each.bare.status else "")
    sys.stdout.flush()
    return not fault


def main(words):
    checks = [each for each in CHECKS if not words or any(word in each.title for word in words)]
    neighbour, began, jobs = Neighbour(), time.monotonic(), []
    for each in checks:
        each.bare = next((job for job in jobs if job == each.bare), each.bare)
        jobs += [job for job in (each.bare, each.job) if job and job not in jobs]
    passed = [report(each) for job in run_in_turn(jobs, neighbour) for each in checks if each.job is job]
    print(f"{sum(passed)} of {len(checks)} passed on one {neighbour.card}, in {time.monotonic() - began:.0f} s")
    return 0 if checks and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
