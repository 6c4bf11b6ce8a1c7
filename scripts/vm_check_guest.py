"""The checks that vm_check.py runs inside its machine. They make cgroups and quotas, so they run only there."""

import contextlib
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import vm_check_nfs

from support.jobs import Elbowroom, python

MIB = 1 << 20
USER = 1000
CGROUPS, DISK = Path("/sys/fs/cgroup"), Path("/run/disk")
SWAP, SWAPPINESS = "/dev/vdb", Path("/proc/sys/vm/swappiness")
YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
# An ordinary user, since root is exempt from quotas. It may read anything, as Python may be in a private home.
AS_USER = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "--securebits=+no_setuid_fixup"]
AS_USER += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]

LEAK = """
    import time
    kept = []
    while True:
        kept.append(b"x" * (2 << 20))
        time.sleep(0.1)
"""
SAVE = """
    import hashlib, random, sys
    data = random.Random(0).randbytes(8 << 20)
    with open(sys.argv[1], "wb") as file:
        file.write(data)
    print("whole" if open(sys.argv[1], "rb").read() == data else "damaged")
"""
LOADER = """
    import time, torch
    torch.manual_seed(0)
    class Noise:
        def __len__(self):
            return 40
        def __getitem__(self, index):
            return torch.full((4 << 20,), index + torch.rand(()).item())
    total = 0
    loader = torch.utils.data.DataLoader(Noise(), shuffle=True, num_workers=2, prefetch_factor=20)
    for number, batch in enumerate(loader):
        time.sleep(0 if number else 25)
        total += number * batch[0, 0].item()
    print(total)
"""
PINNED = """
    import ctypes, mmap, os, sys
    from elbowroom.limits.memory import find_memory
    source, size = find_memory(), 7 << 20
    def taken_by(action):
        before = source.read().headroom_bytes
        kept.append(action())
        print(round((before - source.read().headroom_bytes) / size, 2))
    def lock(pages):
        assert ctypes.CDLL(None).mlock(ctypes.byref(ctypes.c_char.from_buffer(pages)), ctypes.c_size_t(size)) == 0
        return pages
    kept, file = [], open(sys.argv[1], "w+b")
    file.truncate(size)
    taken_by(lambda: lock(mmap.mmap(file.fileno(), size)))
    taken_by(lambda: lock(mmap.mmap(-1, size, mmap.MAP_PRIVATE)))
    taken_by(lambda: [os.write(os.pipe()[1], bytes(1 << 16)) for _ in range(size >> 16)])
"""
NOISE = """
    import os, sys
    noise = os.urandom(1 << 20)  # which zram cannot compress
    kept = [noise + b"%d" % number for number in range(int(sys.argv[1]))]
    print("whole" if all(block == noise + b"%d" % number for number, block in enumerate(kept)) else "damaged")
"""
# Each needs about 300 MB, and prints the seconds that it took and a digest.
TWICE_THE_LIMIT = {
    "a leak": """
        import time, zlib
        began = time.monotonic()
        kept = [bytes([number % 251]) * 1_000_000 for number in range(300)]
        print(time.monotonic() - began, [zlib.adler32(block) for block in kept])
    """,
    "small objects": """
        import time
        began = time.monotonic()
        rows = [{"name": f"{n:040}", "box": (n + 0.5, n - 0.5)} for n in range(700_000)]
        total = sum(row["box"][0] for row in rows)
        print(time.monotonic() - began, total)
    """,
}


def limited(megabytes, *, kill_all=False, settings=None):
    """A prefix that runs a command as Slurm does: in a step without a limit, under a job that has one."""
    job = CGROUPS / f"job{time.monotonic_ns()}"
    (job / "step").mkdir(parents=True)
    (job / "cgroup.subtree_control").write_text("+memory")
    (job / "memory.max").write_text(str(megabytes * MIB))
    (job / "memory.oom.group").write_text(str(int(kill_all)))
    for name, value in (settings or {}).items():
        (job / name).write_text(str(value))
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', job / "step/cgroup.procs", *AS_USER]


def own_folder(parent):
    folder = Path(tempfile.mkdtemp(dir=parent))
    os.chown(folder, USER, USER)
    return folder


def nearly_used_quota():
    """A folder on the disk, and a file that takes 6 MiB of the user's 10."""
    subprocess.run(["find", DISK, "-mindepth", "1", "-user", str(USER), "-delete"], check=True)
    subprocess.run(["setquota", "-u", str(USER), "0", "10240", "0", "0", DISK], check=True)
    folder = own_folder(DISK)
    subprocess.run([*AS_USER, "fallocate", "-l", "6M", folder / "old"], check=True)
    return folder, folder / "old"


@contextlib.contextmanager
def swapping():
    """The machine has 1 GiB of swap meanwhile."""
    swappiness = SWAPPINESS.read_text()
    subprocess.run(["mkswap", SWAP], check=True, capture_output=True)
    subprocess.run(["swapon", SWAP], check=True)
    try:
        yield
    finally:
        SWAPPINESS.write_text(swappiness)
        subprocess.run(["swapoff", SWAP], check=True)


@contextlib.contextmanager
def overflow_disk():
    """The swap's device as a filesystem, so that both ways of paging meet the same disk."""
    folder = own_folder("/run")
    subprocess.run(["mkfs.ext4", "-qF", SWAP], check=True, capture_output=True)
    subprocess.run(["mount", SWAP, folder], check=True)
    try:
        os.chown(folder, USER, USER)
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def memory_under(elbowroom, prefix):
    return json.loads(elbowroom("check", "--json", prefix=prefix).stdout)["memory"]


def verdict_of(elbowroom):
    verdict = json.loads(elbowroom("explain", "--json", prefix=AS_USER).stdout)
    return verdict["cause"], verdict["pattern"], verdict["confidence"]


def check_limits(elbowroom):
    """`check` shows an ancestor's cgroup v2 limit, and the quota that df hides"""
    folder, _ = nearly_used_quota()
    job = elbowroom("check", folder, "--need", "8M", prefix=limited(300))
    assert job.returncode == 1, job
    assert all(text in job.stdout for text in ("315 MB", "cgroup", "quota", "4.2 MB")), job


def check_high(elbowroom):
    """memory.high is the limit, with or without a memory.max above it"""
    for settings in ({"memory.high": 200 * MIB}, {"memory.high": 200 * MIB, "memory.max": "max"}):
        memory = memory_under(elbowroom, limited(900, settings=settings))
        assert memory["limit_bytes"] == 200 * MIB > memory["free_bytes"], memory


def check_swap(elbowroom):
    """swap counts as room exactly when the kernel lets a job that is over its limit use it"""
    fill = python("print(len(b'x' * (260 << 20)))")
    with swapping():
        for swappiness, settings, may_swap in [
            (60, {}, True),
            (60, {"step/memory.swap.max": 0}, False),
            (0, {}, False),
        ]:
            SWAPPINESS.write_text(str(swappiness))
            memory = memory_under(elbowroom, limited(200, settings=settings))
            job = elbowroom.spawn([*limited(200, settings=settings), *fill]).wait()
            assert (memory["swap_free_bytes"] > 0) == (job.returncode == 0) == may_swap, (settings, memory, job)


def check_pinned(elbowroom):
    """a locked file, a locked heap and full pipes each take their size from the room, once"""
    folder = own_folder(DISK)
    subprocess.run(["setquota", "-u", str(USER), "0", "0", "0", "0", DISK], check=True)
    command = ["prlimit", f"--memlock={32 * MIB}", *limited(300), *python(PINNED, folder / "weights")]
    job = elbowroom.spawn(command).wait()
    shares = [float(share) for share in job.stdout.split()]
    assert len(shares) == 3 and all(0.7 < share < 1.3 for share in shares), job


def check_kill(elbowroom):
    """an out-of-memory kill on cgroup v2 is confirmed, and the leak named"""
    job = elbowroom("run", "--", *python(LEAK), prefix=limited(250))
    assert verdict_of(elbowroom) == ("memory", "growth", "certain"), job


def check_container_kill(elbowroom):
    """a kill of the whole cgroup, supervisor and all, is still explained"""
    job = elbowroom("run", "--", *python(LEAK), prefix=limited(250, kill_all=True))
    assert "verdict" not in job.stderr, job
    assert verdict_of(elbowroom) == ("memory", "growth", "likely"), job


def check_quota_hold(elbowroom):
    """a write over the quota is held, and goes on once a file is deleted"""
    folder, old = nearly_used_quota()
    job = elbowroom.start("run", "--", *python(SAVE, folder / "model.pt"), prefix=AS_USER).expect("Holding")
    assert "quota" in job.stderr and job.returncode is None, job
    old.unlink()
    assert (job.wait().returncode, job.stdout) == (0, "whole\n"), job
    assert "resumed" in job.stderr, job


def check_quota_verdict(elbowroom):
    """EDQUOT gets the verdict `quota`"""
    folder, _ = nearly_used_quota()
    job = elbowroom("run", "--wait", "2s", "--", *python(SAVE, folder / "model.pt"), prefix=AS_USER)
    assert "Disk quota exceeded" in job.stderr, job
    cause, _, confidence = verdict_of(elbowroom)
    assert (cause, confidence) == ("quota", "certain"), job


def check_rescue(elbowroom):
    """a loader that prefetches more than its cgroup v2 limit gives the result of a roomy run"""
    roomy = elbowroom.spawn([*AS_USER, *python(LOADER)]).wait(600)
    job = elbowroom.start("run", "--", *python(LOADER), prefix=limited(500)).wait(600)
    assert (job.returncode, job.stdout) == (0, roomy.stdout), (job, roomy)
    assert "prefetches less" in job.stderr, job


def check_overflow(elbowroom):
    """jobs of twice their cgroup v2 limit give the results that they give with kernel swap"""
    for title, source in TWICE_THE_LIMIT.items():
        assert elbowroom.spawn([*limited(150), *python(source)]).wait(600).returncode == -9
        with swapping():
            swapped = elbowroom.spawn([*limited(150), *python(source)]).wait(600)
        with overflow_disk() as folder:
            job = elbowroom.start("run", "--overflow", folder, "--", *python(source), prefix=limited(150)).wait(600)
        assert job.returncode == 0 and "memory on disk" in job.stderr, job
        (swap_s, expected), (overflow_s, digest) = swapped.stdout.split(" ", 1), job.stdout.split(" ", 1)
        assert digest == expected, (job, swapped)
        print(
            f"       {title}: {float(overflow_s) / float(swap_s):.2f}x the {float(swap_s):.1f}s that it takes with swap"
        )


def is_rescued(elbowroom, prefix, megabytes, folder):
    job = elbowroom.start("run", "--overflow", folder, "--", *python(NOISE, megabytes), prefix=prefix).wait(900)
    assert (job.returncode, job.stdout) == (0, "whole\n") and "memory on disk" in job.stderr, job


@contextlib.contextmanager
def zram():
    """The machine has 1 GiB of swap meanwhile, which is itself RAM."""
    Path("/sys/block/zram0/disksize").write_text("1G")
    subprocess.run("mkswap /dev/zram0 && swapon /dev/zram0", shell=True, check=True, capture_output=True)
    try:
        yield
    finally:
        subprocess.run(["swapoff", "/dev/zram0"], check=True)
        Path("/sys/block/zram0/reset").write_text("1")


def check_rationed_swap(elbowroom):
    """a job is saved although the machine has swap, of which its cgroup may use a little"""
    with zram(), overflow_disk() as folder:
        is_rescued(elbowroom, limited(150, settings={"memory.swap.max": 30 * MIB}), 300, folder)


def check_swapped_pages(elbowroom):
    """moved pages that were written again and then swapped out keep their data under a limit on resident sizes"""
    source = """
        import mmap
        memory = mmap.mmap(-1, 200 << 20, mmap.MAP_PRIVATE)
        for at in range(0, len(memory), 4096): memory[at] = 1
        places = range(0, len(memory), 1 << 20)
        for at in places: memory[at] = 2
        memory.madvise(21)  # MADV_PAGEOUT
        for _ in range(2): sum(memory[at + 8192 + page * 4096] for at in places for page in range(200))
        print({memory[at] for at in places})
    """
    slurm = {"SLURM_JOB_ID": 1, "SLURM_MEM_PER_NODE": 150, "SLURM_CONF": "/nowhere"}
    with zram(), overflow_disk() as folder:
        job = elbowroom.start("run", "--overflow", folder, "--", *python(source), prefix=AS_USER, env=slurm).wait(900)
    assert job.stdout == "{2}\n" and "memory on disk" in job.stderr, job


def check_no_cgroup(elbowroom):
    """a job that needs more than the machine has is saved, with zram and with no limit"""
    with zram(), overflow_disk() as folder:
        is_rescued(elbowroom, AS_USER, 2000, folder)


def check_yama(elbowroom):
    """under Yama's scope 1 `run` and guard() save an ordinary user's job; under scope 2 `check` says why they cannot"""
    with overflow_disk() as folder:
        YAMA.write_text("1")
        is_rescued(elbowroom, limited(150), 200, folder)
        guarded = f"import elbowroom; elbowroom.guard(overflow={str(folder)!r})\n{textwrap.dedent(NOISE)}"
        job = elbowroom.spawn([*limited(150), *python(guarded, 200)]).wait(900)
        assert job.stdout == "whole\n", job
    YAMA.write_text("2")
    said = elbowroom("check", prefix=AS_USER).stdout
    YAMA.write_text("0")
    assert "ptrace_scope is 2" in " ".join(said.split()), said


def check_v1_generations(elbowroom):
    """a job is saved on cgroup v1 with the multi-generation LRU, which writes no dirty page back for it"""
    Path("/sys/kernel/mm/lru_gen/enabled").write_text("y")
    top = own_folder("/run")
    subprocess.run(["mount", "-t", "cgroup", "-o", "memory", "memory", top], check=True)
    (top / "job").mkdir()
    (top / "job/memory.limit_in_bytes").write_text(str(150 * MIB))
    with overflow_disk() as folder:
        for _ in range(3):
            is_rescued(
                elbowroom, ["sh", "-c", 'echo $$ > "$0" && exec "$@"', top / "job/cgroup.procs", *AS_USER], 300, folder
            )


def main():
    if not os.path.ismount(DISK):
        sys.exit("this runs inside the machine that vm_check.py boots")
    checks = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}
    checks |= vm_check_nfs.checks(AS_USER)
    patterns = sys.argv[1:] or ["*"]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(checks, pattern)]:
        sys.exit(f"no such check: {', '.join(sorted(unknown))}; there are {', '.join(checks)}")
    if not all(pattern.startswith("v1_") for pattern in patterns):
        (CGROUPS / "cgroup.subtree_control").write_text("+memory")
    failures = 0
    for name in dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(checks, pattern)):
        os.environ["ELBOWROOM_HOME"] = str(own_folder("/run"))
        elbowroom, began, outcome = Elbowroom(own_folder("/run")), time.monotonic(), "ok"
        try:
            checks[name](elbowroom)
        except Exception:
            traceback.print_exc()
            failures, outcome = failures + 1, "FAILED"
        elbowroom.close()
        print(f"{outcome:6} {name}: {checks[name].__doc__} ({time.monotonic() - began:.0f}s)")
    print(f"{failures} failed" if failures else "all checks passed")


if __name__ == "__main__":
    main()
