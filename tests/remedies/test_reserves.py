"""Without a flag, room for a symlink is kept back only on a disk that is nearly full."""

import contextlib
import os

import pytest

from elbowroom.fileops.reserve import Reserve
from elbowroom.limits.procfs import open_files
from support.jobs import wait_until
from support.spilling import is_whole, job, links


def start_nearly_full(elbowroom, disk, leave, then):
    source = f"saves([1]); print('saved', flush=True); wait_for(sys.argv[1]); {then}"
    run = elbowroom.start("run", "--wait", "1m", *job(source, elbowroom.folder / "go"), cwd=disk).expect("saved")
    with open(disk / "filler", "wb") as filler:  # not by writes, for which xfs takes more than it keeps
        os.posix_fallocate(filler.fileno(), 0, os.statvfs(disk).f_bavail * 4096 - leave)
    wait_until(lambda: any(file.target.startswith(f"{disk}/#") for file in open_files(run.pid)))
    return run


def test_a_roomy_disk_can_be_unmounted(elbowroom, mounts):
    source = "save(sys.argv[1] + '/result', 1); time.sleep(1.2); sys.exit(os.system('umount ' + sys.argv[1]) != 0)"
    run = elbowroom("run", *job(source, mounts.tmpfs("8m")))
    assert (run.returncode, run.stderr) == (0, ""), run


def test_a_job_that_just_fits_gets_the_reserve_back(elbowroom, mounts, tmp_path):
    disk = mounts.tmpfs("8m")
    run = start_nearly_full(elbowroom, disk, 1 << 19, "save('rest', 2, 1 << 19)")
    assert os.statvfs(disk).f_bavail * 4096 < 1 << 19
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and "Holding" not in run.stderr, run


def test_it_lets_a_waiting_job_spill_from_xfs(elbowroom, mounts, away, tmp_path):
    disk = mounts.xfs()
    large_writes = "[open(f'model.{n}.pth', 'wb').write(contents(n, 8_000_000)) for n in (2, 3)]"
    run = start_nearly_full(elbowroom, disk, 12 << 20, large_writes)
    (tmp_path / "go").touch()
    run.expect("Holding")
    assert elbowroom("room", "--spill", away).returncode == 0 and run.wait().returncode == 0, run
    assert "model.1.pth" in links(disk) and all(is_whole(disk / f"model.{n}.pth", n, 8_000_000) for n in (2, 3))


def test_xfs_takes_a_link_after_a_neighbour_took_the_room_for_one(mounts):
    disk, reserve = mounts.xfs(), Reserve("xfs")
    with open(disk / "neighbour", "ab", buffering=0) as neighbour, contextlib.ExitStack() as stack:
        stack.callback(reserve.release)

        def take_all():
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(neighbour.fileno(), os.fstat(neighbour.fileno()).st_size, 65536)

        reserve.take(str(disk))
        take_all()
        reserve.lend()
        take_all()
        with pytest.raises(OSError, match="No space"):
            (disk / "link").symlink_to("target")
        reserve.lend()
        (disk / "link").symlink_to("target")
