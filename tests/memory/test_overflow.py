"""Jobs that need more than a real memory limit."""

import json
import os
import signal
import sys

import pytest

from support.jobs import JOBS as JOB_FILES
from support.jobs import python, wait_until
from support.moving import RACES

LIMIT = "300m"
DIGEST = "import hashlib; digest = hashlib.sha256()\n{}\nprint('digest', digest.hexdigest())"
JOBS = {
    "kept blocks": """
kept = [bytearray([n]) * (4 << 20) for n in range(100)]
for block in kept: digest.update(block)
""",
    "small objects": """
kept = [f"{n:0300}" for n in range(1_100_000)]
for text in kept: digest.update(text.encode())
""",
    "granted first, filled later": """
import numpy
layers = [numpy.empty(5 << 20, numpy.float32) for _ in range(26)]
for number, layer in enumerate(layers): layer[:] = number
for layer in layers: digest.update(layer)
""",
    "one growing buffer": """
data = bytearray()
for n in range(100): data += bytes([n]) * (4 << 20)
digest.update(data)
""",
    "its own mapping": """
import mmap
memory = mmap.mmap(-1, 420 << 20, mmap.MAP_PRIVATE)
for at in range(0, len(memory), 4096): memory[at] = at % 251
digest.update(memory)
""",
    "earlier memory, and then a segment": """
from multiprocessing import shared_memory
kept = [bytearray([n]) * (4 << 20) for n in range(56)]
ring = shared_memory.SharedMemory(create=True, size=160 << 20)
for at in range(0, ring.size, 4096): ring.buf[at] = 1
for block in kept: digest.update(block)
ring.close(); ring.unlink()
""",
    "a child started by fork": """
import subprocess
kept = [f"{n:0300}" for n in range(1_100_000)]
subprocess.run(["true"], preexec_fn=int, check=True)
for text in kept: digest.update(text.encode())
""",
    "a pool": """
import multiprocessing
def work(number):
    together.wait()
    data = bytearray([number]) * (100 << 20)
    together.wait()
    return hashlib.sha256(data).digest()
together = multiprocessing.Barrier(6)
with multiprocessing.Pool(6) as pool: digest.update(b"".join(pool.map_async(work, range(6), 1).get(120)))
""",
}


@pytest.mark.parametrize("name", JOBS)
def test_the_job_lives_and_gives_the_bits_of_a_roomy_run(elbowroom, memory_cap, name):
    command = python(DIGEST.format(JOBS[name]))
    job = elbowroom("run", "--", *command, prefix=memory_cap(LIMIT).prefix)
    assert job.returncode == 0 and job.stdout == elbowroom.spawn(command).wait().stdout, job
    assert job.stderr.count("not in use go to disk") == 1 and "kernel will kill" not in job.stderr
    assert "of RAM it would have needed none" in job.stderr.splitlines()[-1]
    assert elbowroom.journal().last("overflow")["enough_bytes"] > 380 << 20


def test_memory_makes_way_while_one_large_shared_tensor_is_made(elbowroom, memory_cap):
    pytest.importorskip("torch")
    source = """
        import torch
        kept = [bytearray([n]) * (4 << 20) for n in range(90)]
        batch = torch.UntypedStorage._new_shared(300 << 20).fill_(7)
        print(batch[batch.size() - 1], sum(block[-1] for block in kept))
    """
    job = elbowroom("run", "--", *python(source), prefix=memory_cap("700m").prefix)
    assert (job.returncode, job.stdout) == (0, f"7 {sum(range(90))}\n"), job
    assert "not in use go to disk" in job.stderr


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("loader" in name)) for name in RACES])
def test_a_job_that_fills_memory_at_full_speed_is_caught(elbowroom, memory_cap, name):
    limit, source = RACES[name]
    job = elbowroom("run", "--", *python(source), prefix=memory_cap(limit).prefix)
    assert job.returncode == 0, job


@pytest.mark.parametrize("name", ["arrow", "creep"])
def test_memory_that_malloc_never_saw_is_saved_too(elbowroom, memory_cap, name):
    command = [sys.executable, JOB_FILES / "large_memory.py", name, 300]
    job = elbowroom("run", "--", *command, prefix=memory_cap(LIMIT if name == "arrow" else "260m").prefix)
    assert job.returncode == 0 and "go to disk" in job.stderr, job
    assert job.stdout.split()[1] == elbowroom.spawn(command).wait().stdout.split()[1]


@pytest.mark.parametrize("allocator", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_beside_another_allocator_fresh_memory_is_still_zeros(elbowroom, memory_cap, allocator):
    source = """
        kept = [bytearray([n + 1]) * (4 << 20) for n in range(100)]
        del kept[::2]
        print(sum(bytes(4 << 20).count(0) for _ in range(50)) >> 20, sum(block[-1] for block in kept))
    """
    environment = {"LD_PRELOAD": allocator, "MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0"}
    job = elbowroom("run", "--", *python(source), prefix=memory_cap(LIMIT).prefix, env=environment)
    assert job.stdout == "200 2550\n" and "go to disk" in job.stderr and "preloaded" not in job.stderr, job


@pytest.mark.slow
def test_a_fine_tune_of_weights_that_are_mapped_from_a_file(elbowroom, memory_cap):
    source = """
        import os, torch, safetensors.torch
        torch.set_num_threads(1)
        if not os.path.exists("weights"):
            safetensors.torch.save_file({str(n): torch.full((1 << 20,), n / 7) for n in range(36)}, "weights")
        with safetensors.safe_open("weights", "pt") as file:
            weights = [file.get_tensor(name).requires_grad_() for name in file.keys()]
        optimizer = torch.optim.AdamW(weights, fused=True)
        for step in range(2):
            sum(weight.square().sum() for weight in weights).backward()
            optimizer.step()
        print([weight.sum().item() for weight in weights])
    """
    roomy = elbowroom.spawn(python(source)).wait()
    job = elbowroom("run", "--", *python(source), prefix=memory_cap("500m").prefix)
    assert (job.returncode, job.stdout) == (0, roomy.stdout) and "go to disk" in job.stderr, job


def test_the_ram_that_would_have_been_enough_is_right(elbowroom, memory_cap):
    # Memory is sampled, so the peak has to last a moment.
    command = python("import time; kept = [bytearray([n + 1]) * (4 << 20) for n in range(130)]; time.sleep(1)")
    roomy = memory_cap("2g")
    elbowroom.spawn([*roomy.prefix, *command]).wait()
    need_bytes = int((roomy.path / "memory.max_usage_in_bytes").read_text())
    elbowroom("run", "--", *command, prefix=memory_cap(LIMIT).prefix)
    assert need_bytes < elbowroom.journal().last("overflow")["enough_bytes"] < 1.15 * need_bytes


def test_under_guard_in_a_running_process(elbowroom, memory_cap):
    getline = """
import ctypes
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.fopen.restype = ctypes.c_void_p
line, size = ctypes.c_void_p(libc.malloc(2)), ctypes.c_size_t(2)  # glibc itself has to grow this one
libc.getline(ctypes.byref(line), ctypes.byref(size), ctypes.c_void_p(libc.fopen(b"/etc/passwd", b"r")))
digest.update(ctypes.string_at(line))
"""
    source = DIGEST.format(JOBS["kept blocks"] + "more = [str(n) for n in range(300_000)]" + getline)
    job = elbowroom.spawn([*memory_cap(LIMIT).prefix, *python(f"import elbowroom; elbowroom.guard()\n{source}")]).wait()
    assert job.returncode == 0 and job.stdout == elbowroom.spawn(python(source)).wait().stdout, job


def test_guard_can_be_left_and_entered_again(elbowroom, memory_cap):
    source = """
        import elbowroom
        for _ in range(2):
            with elbowroom.guard():
                kept = bytearray()
                for number in range(90):
                    kept += bytes([number]) * (4 << 20)
                print(kept.count(89) >> 20)
                del kept
    """
    job = elbowroom.spawn([*memory_cap(LIMIT).prefix, *python(source)]).wait()
    assert job.stdout == "4\n4\n" and job.stderr.count("go to disk") == 2, job


@pytest.mark.quick
def test_a_job_goes_on_being_moved_after_the_supervisor_is_killed(elbowroom, memory_cap):
    source = """
        import os
        os.kill(os.getppid(), 9)
        print(len([bytearray(b"x") * (4 << 20) for _ in range(100)]), "blocks")
    """
    job = elbowroom.start("run", "--", *python(source), prefix=memory_cap(LIMIT).prefix)
    wait_until(lambda: job.stdout == "100 blocks\n", describe=job.__repr__)


def test_a_job_that_peaks_under_95_percent_is_never_stopped(elbowroom, memory_cap):
    source = """
        import mmap
        untouched = bytes(8 << 30)
        in_use = int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
        memory = mmap.mmap(-1, int(0.945 * 2048 * 2**20) - in_use, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        for at in range(0, len(memory), 4096): memory[at] = 1
        print(open("/proc/self/status").read().split("Seccomp:")[1].split()[0])
    """
    job = elbowroom("run", "--", *python(source), prefix=memory_cap("2g").prefix)
    assert job.stdout == "0\n" and not any(record["stops"] for record in elbowroom.journal().all("overflow")), job


@pytest.mark.quick
def test_a_job_that_fits_is_left_in_ram(elbowroom, memory_cap):
    source = "sparse = bytes(2 << 30)\nkept = bytearray(b'x') * (170 << 20)\n"
    source += "for _ in range(300): bytearray(b'y') * (20 << 20)"
    job = elbowroom("run", "--", *python(source), prefix=memory_cap(LIMIT).prefix)
    assert job.returncode == 0 and "disk" not in job.stderr, job


def test_when_its_room_ends_the_job_is_killed_as_ever_and_the_verdict_says_why(elbowroom, memory_cap, mounts):
    disk = mounts.ext4("200m")
    source = "kept = [bytearray(b'x') * (4 << 20) for _ in range(500)]"
    job = elbowroom("run", "--overflow", disk, "--", *python(source), prefix=memory_cap(LIMIT).prefix)
    verdict = elbowroom.verdict()
    assert job.returncode == -9 and verdict["cause"] == "memory", job
    assert any(f"overflowed to {disk}, which then had no more room" in line for line in verdict["evidence"]), verdict
    assert any("--overflow" in fix for fix in verdict["fixes"])


def test_memory_that_it_cannot_move_is_named_in_the_verdict(elbowroom, memory_cap):
    source = """
        import mmap
        private = bytearray(b"x") * (50 << 20)
        memory = mmap.mmap(-1, 600 << 20, mmap.MAP_SHARED)
        for at in range(0, 600 << 20, 4096): memory[at] = 1
    """
    assert elbowroom("run", "--", *python(source), prefix=memory_cap(LIMIT).prefix).returncode == -9
    assert any("shared and locked memory cannot be moved" in line for line in elbowroom.verdict()["evidence"])


def test_a_job_that_cannot_be_stopped_is_told_why(elbowroom, memory_cap):
    source = """
        import ctypes, os, time
        if child := os.fork():
            assert ctypes.CDLL(None).ptrace(0x4206, child, None, None) == 0
            open("traced", "w").close()
            os.kill(os.getpid(), os.WTERMSIG(os.waitpid(child, 0)[1]))
        while not os.path.exists("traced"):
            time.sleep(0.01)
        kept = [time.sleep(0.002) or bytearray(b"x") * (1 << 20) for _ in range(500)]
    """
    job = elbowroom("run", "--", *python(source), prefix=memory_cap(LIMIT).prefix)
    assert job.returncode == -signal.SIGKILL, job
    assert any("a debugger or profiler is tracing it" in line for line in elbowroom.verdict()["evidence"]), (
        elbowroom.journal().all("overflow")
    )


def test_a_segment_that_fits_neither_dev_shm_nor_ram_goes_to_disk(elbowroom, memory_cap, mounts):
    mounts.shm("16m")
    source = """
        from multiprocessing import shared_memory
        segment = shared_memory.SharedMemory(create=True, size=400 << 20)
        for at in range(0, segment.size, 4096): segment.buf[at] = 1
        print(sum(segment.buf[::4096]))
        segment.close(); segment.unlink()
    """
    job = elbowroom("run", "--", *python(source), prefix=memory_cap(LIMIT).prefix)
    assert job.stdout == f"{100 << 10}\n" and "shared memory is kept on disk" in job.stderr, job


def test_in_a_pod_it_takes_half_of_a_known_ephemeral_storage_limit(elbowroom, memory_cap, mounts):
    volume = mounts.ext4("900m") / "kubernetes.io~empty-dir"
    volume.mkdir()
    folder = mounts.mount(["--bind", volume])
    pod = {"KUBERNETES_SERVICE_HOST": "unused", "EPHEMERAL_STORAGE_LIMIT": str(200 << 20)}
    source = "kept = [bytearray(b'x') * (4 << 20) for _ in range(150)]"
    job = elbowroom("run", "--overflow", folder, "--", *python(source), prefix=memory_cap(LIMIT).prefix, env=pod)
    assert job.returncode == -9 and 80 << 20 < elbowroom.journal().last("overflow")["peak_bytes"] <= 100 << 20, job


def test_slurms_polled_limit_is_kept_to(elbowroom):
    source = """
        import time
        def resident_mb():
            return int(open("/proc/self/statm").read().split()[1]) >> 8
        kept, most = [], 0
        for number in range(120):
            kept.append(bytearray([number]) * (4 << 20))
            most = max(most, resident_mb())
        for block in kept:
            block.count(1)
            most = max(most, resident_mb())
        print(most)
    """
    slurm = {"SLURM_JOB_ID": os.getpid(), "SLURM_MEM_PER_NODE": 300, "SLURM_CONF": "/nowhere"}
    assert int(elbowroom("run", "--", *python(source), env=slurm).stdout) < 300
    assert json.loads(elbowroom("check", "--json", env=slurm).stdout)["memory"]["limit_bytes"] == 300 << 20


@pytest.mark.slow
def test_a_dask_worker_is_kept_under_its_nannys_limit(elbowroom):
    source = """
        import distributed, time
        def work():
            kept = [time.sleep(0.01) or bytearray([n]) * (4 << 20) for n in range(150)]
            return sum(time.sleep(0.005) or block.count(149) for block in kept) >> 20
        options = dict(n_workers=1, threads_per_worker=1, memory_limit="400MiB", dashboard_address=None)
        with distributed.Client(host="127.0.0.1", **options) as client:
            print(client.submit(work).result(), client.submit(int, 5).result(60))
    """
    job = elbowroom("run", "--", *python(source))
    assert job.stdout == "4 5\n" and "go to disk" in job.stderr and "Restarting" not in job.stderr, job


def test_under_ray_the_limit_is_its_threshold(elbowroom, memory_cap):
    ray = {"RAY_RAYLET_PID": os.getpid(), "RAY_memory_usage_threshold": 0.6}
    source = "kept = [bytearray(b'x') * (4 << 20) for _ in range(100)]"
    job = elbowroom("run", "--", *python(source), prefix=memory_cap("500m").prefix, env=ray)
    assert job.returncode == 0 and "of 315 MB" in job.stderr, job


@pytest.mark.slow
def test_a_job_that_mostly_waits_for_its_pages_is_told_so(elbowroom, memory_cap):
    source = """
        import numpy
        rows, generator = numpy.ones((4_000_000, 12)), numpy.random.default_rng(0)
        while True:
            rows[generator.integers(len(rows), size=1000)].sum()
    """
    job = elbowroom.start("run", "--", *python(source), prefix=memory_cap("200m").prefix)
    assert "of RAM it would run at full speed" in job.expect("the job is slow", timeout=60).stderr


def test_status_plan_and_report_know_of_it(elbowroom, memory_cap, tmp_path):
    source = """
        import time
        kept = [bytearray(b"x") * (4 << 20) for _ in range(85)]
        for number in range(3):
            with open(f"model.{number}.pth", "wb") as file:
                file.write(kept[0])
            time.sleep(0.2)
    """
    elbowroom("run", "--name", "big", "--", *python(source), prefix=memory_cap(LIMIT).prefix)
    for command in (["status", "big"], ["plan", "big", "--saves", "5"]):
        assert "overflowed to disk" in " ".join(elbowroom(*command).stdout.split())
    elbowroom("report", "big", "-o", "report.html")
    assert "memory began to overflow" in (tmp_path / "report.html").read_text()


def test_a_folder_in_ram_is_refused_before_the_job_starts(elbowroom, mounts):
    job = elbowroom("run", "--overflow", mounts.tmpfs("8m"), "--", "echo", "started")
    assert (job.returncode, job.stdout) == (2, "") and "it is kept in RAM" in job.stderr


def test_a_folder_that_cannot_be_made_is_refused_with_the_reason(elbowroom, tmp_path):
    (tmp_path / "file").touch()
    job = elbowroom("run", "--overflow", tmp_path / "file/below", "--", "echo", "started")
    assert (job.returncode, job.stdout) == (2, "") and "it cannot be made (Not a directory)" in job.stderr


@pytest.mark.slow
def test_a_leak_is_warned_of_with_the_time_left(elbowroom, memory_cap):
    source = """
        import time
        kept = [bytearray(b"x") * (4 << 20) for _ in range(70)]
        while True:
            kept.append(bytearray(b"x") * (2 << 20))
            time.sleep(0.1)
    """
    job = elbowroom.start("run", "--", *python(source), prefix=memory_cap(LIMIT).prefix)
    assert "memory keeps growing" in job.expect("no room for more in about").stderr
