"""Programs that cannot be held still have room while a save waits, or their files are named."""

import os
import signal

import pytest

from support.cramped import fill
from support.jobs import python, wait_until

MIB = 1 << 20
SAVES = """
    import os, sys, time
    folder, piece, way, sizes = sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4:]
    for step, size in enumerate(map(int, sizes)):
        while not os.path.exists(f"go{step}"):
            time.sleep(0.01)
        path = f"{folder}/checkpoint_{step}.pt"
        draft = {"plain": path, "renamed": path + ".part", "sized": f"{folder}/.tmp{'abcd'[step]}"}[way]
        with open(draft, "wb", buffering=0) as file:
            file.truncate(size if way == "sized" else 0)
            for at in range(0, size, piece):
                file.write(b"x" * min(piece, size - at))
        os.rename(draft, path)
"""
LOGGER = 'exec 3>> "$1"; until [ -e stop ]; do echo row >&3 || echo failed; busybox usleep 20000; done; true'


def free_bytes(disk):
    status = os.statvfs(disk)
    return status.f_bavail * status.f_frsize


def start_third_save(elbowroom, disk, last_bytes, piece=8192, way="plain", flags=(), history=None):
    """Beside a program that the library is not in, which has the file `history` open."""
    beside = ["sh", "-c", 'env -i sleep 99 >> "$0" 2>&1 & echo $! > unseen; exec "$@"', history or disk / "history"]
    saves = python(SAVES, disk, piece, way, 12 * MIB, 12 * MIB, last_bytes)
    job = elbowroom.start("run", *flags, "--", *beside, *saves).expect("cannot see what")
    (elbowroom.folder / "go0").touch()
    (elbowroom.folder / "go1").touch()
    wait_until(lambda: (disk / "checkpoint_1.pt").exists() and elbowroom.journal().last("save", number=2))
    elbowroom("room")  # is answered only after the supervisor has acted on that record
    (elbowroom.folder / "go2").touch()
    return job


@pytest.mark.parametrize(("piece", "way"), [(8192, "plain"), (12 * MIB, "plain"), (8192, "renamed"), (8192, "sized")])
def test_a_save_that_cannot_fit_waits_with_room_to_spare(elbowroom, mounts, piece, way):
    disk = mounts.tmpfs("40m")
    filler = fill(disk, leave=32 * MIB)
    job = start_third_save(elbowroom, disk, 12 * MIB, piece, way).expect("Holding")
    assert free_bytes(disk) > 2 * MIB
    filler.unlink()
    assert job.wait().returncode == 0 and (disk / "checkpoint_2.pt").read_bytes() == b"x" * 12 * MIB


def test_ctrl_c_is_given_as_the_reason_why_such_a_wait_ended(elbowroom, mounts):
    job = start_third_save(elbowroom, mounts.tmpfs("32m"), 12 * MIB).expect("full for a file of this size")
    os.killpg(job.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in job.wait().stderr and "no room came" not in job.stderr, job


def test_a_smaller_save_is_not_held_for_a_program_that_writes_elsewhere(elbowroom, mounts, tmp_path):
    job = start_third_save(elbowroom, mounts.tmpfs("32m"), 7 * MIB, history=tmp_path / "history").wait()
    assert job.returncode == 0 and not elbowroom.journal().all("hold"), job


def test_such_a_wait_ends_with_the_program_that_it_was_for(elbowroom, mounts):
    job = start_third_save(elbowroom, mounts.tmpfs("32m"), 7 * MIB).expect("before the disk is quite full")
    os.kill(int((elbowroom.folder / "unseen").read_text()), signal.SIGTERM)
    assert job.wait().returncode == 0 and "resumed" in job.stderr, job


def test_a_save_that_just_fits_is_not_held(elbowroom, mounts):
    job = start_third_save(elbowroom, mounts.tmpfs("37m"), 12 * MIB).wait()
    assert job.returncode == 0 and not elbowroom.journal().all("hold")


def test_a_save_that_turns_out_smaller_is_only_delayed(elbowroom, mounts):
    job = start_third_save(elbowroom, mounts.tmpfs("32m"), 7 * MIB, flags=["--wait", "0.3s"]).wait()
    assert job.returncode == 0 and not elbowroom.journal().all("failure")


def test_when_the_wait_ends_the_job_gets_the_real_error(elbowroom, mounts):
    job = start_third_save(elbowroom, mounts.tmpfs("32m"), 12 * MIB, flags=["--wait", "2s"]).wait()
    assert "No space left" in job.stderr and job.stderr.count("Holding") == 1 and "gave up waiting" in job.stderr, job
    assert elbowroom.journal().last("failure")["held_s"] >= 2


@pytest.mark.parametrize("is_filled", [True, False])
def test_the_files_of_a_static_program_are_named_if_the_disk_was_full(elbowroom, mounts, needs, is_filled):
    needs("busybox")
    disk = mounts.tmpfs("8m")
    source = """
        import os, subprocess, sys, time
        logger = subprocess.Popen(["busybox", "sh", "-c", sys.argv[1], "sh", sys.argv[2] + "/history"])
        while not os.path.exists("go"):
            time.sleep(0.01)
        with open(sys.argv[2] + "/note", "w") as file:
            file.write("x" * 200_000)
        open("stop", "w").close()
        logger.wait()
    """
    job = elbowroom.start("run", "--wait", "10m", "--", *python(source, LOGGER, disk)).expect("cannot see what")
    filler = fill(disk, leave=0 if is_filled else MIB)
    (elbowroom.folder / "go").touch()
    if is_filled:
        job.expect("Holding")
        filler.unlink()
    last_lines = job.wait().stderr.partition("may be incomplete:")[2]
    assert job.returncode == 0 and ("history" in last_lines) == is_filled, job.stderr
