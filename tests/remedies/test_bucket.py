"""`--spill` onto a real `rclone mount`. A folder stands in for the bucket's server."""

import subprocess

import pytest

from support.jobs import wait_until
from support.spilling import contents, is_whole, job, links, names, targets


@pytest.fixture
def server(tmp_path):
    (tmp_path / "server").mkdir()
    return tmp_path / "server"


@pytest.fixture
def rclone(mounts, needs, server, tmp_path):
    needs("rclone")

    def mount(mode="off", cache=tmp_path / "cache"):
        (point := tmp_path / "bucket").mkdir()
        options = ["--config=", "--vfs-cache-mode", mode, "--cache-dir", cache, "--vfs-write-back", "1s"]
        mounts.servers.append(subprocess.Popen(["rclone", "mount", server, point, *options]))
        mounts.points.append(point)
        wait_until(point.is_mount)
        return point

    return mount


def test_files_go_to_the_bucket_and_come_home_as_they_were(elbowroom, mounts, disk, rclone, server):
    source = """
        os.umask(0o077)
        saves(range(6))
        os.truncate("model.3.pth", 3_000_000)  # a hole
        saves([6, 7, 8])
        os.rename("model.0.pth", "first"), os.remove("model.1.pth")
        assert is_spilled("first") and load("first") == contents(0)
        save("model.2.pth", 20)
    """
    run = elbowroom("run", "--wait", "0", "--spill", rclone() / "spill", *job(source), cwd=disk)
    assert run.returncode == 0 and targets(server / "spill") == [f"model.{n}.pth" for n in (0, 2, 3, 4, 5)], run
    mounts.mount(["-o", "remount,size=32m"], at=disk)
    assert elbowroom("restore").returncode == 0 and links(disk) == names(server / "spill") == []
    assert is_whole(disk / "first", 0) and (disk / "first").stat().st_mode & 0o777 == 0o600
    assert is_whole(disk / "model.2.pth", 20) and (disk / "model.3.pth").read_bytes() == contents(3) + bytes(1_000_000)


def test_with_a_cache_elsewhere_the_local_copy_waits_for_the_upload(elbowroom, disk, rclone, server):
    source = "import glob; saves(range(4)); assert load(*glob.glob(sys.argv[1] + '/*/*/model.0.pth')) == contents(0)"
    run = elbowroom("run", "--wait", "0", "--spill", rclone("writes"), *job(source, server), cwd=disk)
    assert run.returncode == 0 and links(disk) == ["model.0.pth"], run


def test_a_mount_that_caches_on_the_full_disk_is_refused(elbowroom, disk, rclone, server):
    run = elbowroom(
        "run", "--wait", "0", "--spill", rclone("writes", disk / "cache"), *job("saves(range(4))"), cwd=disk
    )
    assert run.returncode == 1 and links(disk) == targets(server) == [], run
    assert "its cache, which is on that same disk" in run.stderr and "--vfs-cache-mode off" in run.stderr


def test_a_file_that_is_open_or_was_reopened_stays(elbowroom, disk, rclone):
    source = """
        save("log", 0); time.sleep(2.1); open("log", "ab").close()
        save("big", 1, 9_000_000)
    """
    run = elbowroom("run", "--wait", "0", "--spill", rclone(), *job(source), cwd=disk)
    assert run.returncode == 1 and links(disk) == [] and "a bucket takes only closed files" in run.stderr, run
