"""Disks on which changing a byte takes room, and deleting a file may give none back."""

import os
import subprocess

import pytest

from support.cramped import fill
from support.holding import rescue
from support.jobs import python
from support.spilling import is_whole, job, links, names

STORE = """
    import mmap
    with open("a.dat", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:] = b"x" * len(memory)
        memory.flush()
"""


def test_a_store_to_written_blocks_is_held_on_a_full_btrfs(elbowroom, mounts):
    disk = mounts.btrfs()
    (disk / "a.dat").write_bytes(os.urandom(4 << 20))
    with open(disk / "a.dat") as file:
        os.fsync(file.fileno())
    filler = fill(disk)
    elbowroom("run", "--observe", "--", *python(STORE), cwd=disk)
    assert elbowroom.verdict()["cause"] == "disk"
    rescue(elbowroom.start("run", "--", *python(STORE), cwd=disk), filler)
    assert (disk / "a.dat").read_bytes() == b"x" * (4 << 20)


@pytest.mark.parametrize("flag", ["--spill", "--keep"])
def test_when_a_snapshot_keeps_the_room_only_one_save_goes(elbowroom, mounts, tmp_path, flag):
    disk, away = mounts.btrfs(), mounts.ext4("32m")
    (out := disk / "out").mkdir()
    source = "saves(range(1, 5)); print('saved', flush=True); wait_for(sys.argv[1]); saves([5])"
    run = elbowroom.start("run", flag, away if flag == "--spill" else 1, *job(source, tmp_path / "go"), cwd=out)
    run.expect("saved")
    subprocess.run(["btrfs", "-q", "subvolume", "snapshot", disk, disk / "snapshot"], check=True)
    filler = fill(disk)
    (tmp_path / "go").touch()
    run.expect("freed nothing")
    if flag == "--keep":  # with --spill the held file moves, and the job needs no help
        filler.unlink()
    assert run.wait().returncode == 0 and is_whole(out / "model.5.pth", 5), run
    assert {f"model.{n}.pth" for n in (2, 3, 4)} <= set(names(out)) - set(links(out)), run
