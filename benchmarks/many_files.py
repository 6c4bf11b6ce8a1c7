"""What a job with very many files costs under `elbowroom run`. Needs private mounts, and takes under a minute.

python benchmarks/many_files.py [renames|creation]...
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.cramped import Mounts, enter_private_namespace
from support.jobs import ELBOWROOM, python

GUARD = [*ELBOWROOM, "run", "--"]

RENAMES = """
    import os, time
    for step in range(5000):
        os.mkdir(f"tmp-checkpoint-{step}")
        for name in ("model.safetensors", "optimizer.pt", "trainer_state.json"):
            with open(f"tmp-checkpoint-{step}/{name}", "wb") as file:
                file.write(b"{}" + b" " * 8000)
        os.rename(f"tmp-checkpoint-{step}", f"checkpoint-{step}")
        time.sleep(0.001)
    print(time.monotonic())
"""

CREATION = """
    import os
    os.mkdir("samples")
    for number in range(100_000):
        with open(f"samples/sample{number}.json", "w") as file:
            file.write("{}")
"""


def measure(command, make_disk):
    """The output, the time at the end, the wall time and the CPU time of all its processes, on a fresh disk."""
    with tempfile.TemporaryDirectory() as scratch:
        mounts = Mounts(scratch)
        try:
            disk, environment = make_disk(mounts), os.environ | {"ELBOWROOM_HOME": f"{scratch}/home"}
            cpu_before, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
            output = subprocess.run(command, cwd=disk, env=environment, check=True, stdout=subprocess.PIPE).stdout
            ended = time.monotonic()
            return output, ended, ended - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
        finally:
            mounts.close()


def tmpfs(mounts):
    return mounts.tmpfs("1g", inodes="200k")


def ext4(mounts):
    return mounts.ext4("1g", inodes=120_000)


def renames():
    output, ended, _, _ = measure([*GUARD, *python(RENAMES)], tmpfs)
    print(f"5,000 folder renames beside 15,000 files: exits {ended - float(output):.2f} s after the job; target 0.5 s")


def creation():
    for disk, rounds in ((tmpfs, 3), (ext4, 2)):
        pairs = [[measure([*prefix, *python(CREATION)], disk)[2:] for prefix in ([], GUARD)] for _ in range(rounds)]
        wall, cpu = (statistics.median(ours[which] / bare[which] for bare, ours in pairs) for which in (0, 1))
        bare_s = statistics.median(bare[1] for bare, _ in pairs)
        print(
            f"creating 100,000 files on {disk.__name__} (bare: {bare_s:.1f} s of CPU): {cpu:.2f}x the CPU, "
            f"the supervisor's included, and {wall:.2f}x the time; target 1.3x"
        )


if __name__ == "__main__":
    if reason := enter_private_namespace():
        sys.exit(reason)
    for benchmark in (renames, creation):
        if benchmark.__name__ in (sys.argv[1:] or [benchmark.__name__]):
            benchmark()
