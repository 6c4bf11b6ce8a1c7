"""How fast `room DIR` and `restore` are beside `cp`, `sync` and `rm`, on a private ext4. It takes about two minutes.

python benchmarks/restore.py [large|medium|small|keep]...
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import cramped
from support.jobs import ELBOWROOM, python
from support.saves import trainer_saves

SMALL_COUNT = int(os.environ.get("SMALL_COUNT", "60000"))

# Writes small files, and then needs all their room.
SMALL_FILES = """
    import os, sys
    data = os.urandom(8192)
    for number in range(int(sys.argv[1])):
        os.makedirs(f"out/{number // 5000}", exist_ok=True)
        with open(f"out/{number // 5000}/frame{number}.jpg", "wb") as file:
            file.write(data)
    disk = os.statvfs(".")
    with open("filler", "wb") as file:
        for _ in range((disk.f_bavail * disk.f_frsize + int(sys.argv[1]) * 3900) >> 20):
            file.write(bytes(1 << 20))
    os.remove("filler")
"""


@contextlib.contextmanager
def scene():
    """Works in an empty disk, and yields a folder on another."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(cramped.Mounts(folder)) as mounts:
        os.environ.update(ELBOWROOM_HOME=f"{folder}/home", HOME=folder)
        away = mounts.ext4("2g", inodes=200_000)
        os.chdir(mounts.ext4("1g", inodes=200_000, options=["-b", "4096"]))
        try:
            yield away
        finally:
            os.chdir("/")


def timed(*command):
    """Its seconds by the clock, and of CPU."""
    cpu_before, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.monotonic() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before


def moved_by_hand(source, destination):
    return timed("sh", "-c", 'cp -a "$0" "$1" && sync -f "$1" && rm -r "$0"', source, destination)


def compare(what, ours, plain):
    print(
        f"{what}: {ours[0]:.2f} s ({ours[1]:.2f} s of CPU); by hand {plain[0]:.2f} s ({plain[1]:.2f} s): "
        f"{ours[0] / plain[0]:.1f}x the time",
        flush=True,
    )


def there_and_back(count, size_mb):
    with scene() as away:
        os.mkdir("out")
        block = os.urandom(1 << 20)
        for number in range(count):
            Path(f"out/shard{number}.tar").write_bytes(block * size_mb)
        timed("sync", "-f", "out")
        there, back = moved_by_hand("out", away / "out"), moved_by_hand(away / "out", "out")
        what = f"{count} of {size_mb} MB"
        compare(f"room --spill, {what}", timed(*ELBOWROOM, "room", "out", "--spill", away, "--yes"), there)
        compare(f"restore, {what}", timed(*ELBOWROOM, "restore", "out"), back)


def large():
    there_and_back(1, 500)


def medium():
    there_and_back(500, 1)


def small():
    with scene() as away:
        timed(*ELBOWROOM, "run", "--spill", away, "--", *python(SMALL_FILES, SMALL_COUNT))
        links = [path for path in Path("out").rglob("*") if path.is_symlink()]
        ours = timed(*ELBOWROOM, "restore", "out")
        assert not any(path.is_symlink() for path in links)
        (away / "out").mkdir()
        for path in links:
            (away / "out" / path.name).write_bytes(path.read_bytes())
            path.unlink()
        timed("sync", "-f", away)
        compare(f"restore, {len(links):,} of 8 kB", ours, moved_by_hand(away / "out", "back"))


def keep():
    with scene():
        for folder in ("out", "twin"):
            trainer_saves(Path(folder), range(1, 501))
        plain = timed("sh", "-c", "rm -r twin && sync -f .")
        compare("room --keep 1, 500 saves", timed(*ELBOWROOM, "room", "out", "--keep", "1", "--yes"), plain)


if __name__ == "__main__":
    if reason := cramped.enter_private_namespace():
        sys.exit(reason)
    for benchmark in (large, medium, small, keep):
        if benchmark.__name__ in (sys.argv[1:] or [benchmark.__name__]):
            benchmark()
