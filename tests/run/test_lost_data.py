"""A mount that refuses data after accepting it: each damaged file is named, and no other.

The kernel's own write-back cache over FUSE defers errors as its NFS client does. scripts/vm_check.py has real NFS.
"""

import json
import os
import sys

import pytest

from support.cramped import fill
from support.holding import HELD
from support.jobs import JOBS, python, wait_until

MAP = """
    import mmap, os, sys
    def save(name, size=1 << 20):
        with open(name, "w+b") as file:
            file.truncate(size)
            view = mmap.mmap(file.fileno(), 0)
        view[:] = b"x" * size
        return view
"""


@pytest.fixture
def backing(mounts):
    return mounts.tmpfs("4608k")


@pytest.fixture
def folder(mounts, backing):
    """It claims room, as under a quota that cannot be read."""
    return mounts.fuse(backing, late=False, claims_room=True, cached=True)


def writer(*arguments):
    return [sys.executable, JOBS / "remote_writers.py", *arguments]


def named(text):
    return {line.rpartition(": ")[2] for line in text.splitlines() if "damaged, do not use" in line}


def test_mapped_saves_that_lost_data_are_named_everywhere_and_are_not_whole(elbowroom, folder, backing):
    job = elbowroom("run", "--", *writer("map", 4, 2), cwd=folder)
    wrong = {path.name for path in backing.iterdir() if path.read_bytes() != (backing / "model.0.bin").read_bytes()}
    assert job.returncode == 0 and wrong == {"model.2.bin", "model.3.bin"} == named(job.stderr), job
    verdict = elbowroom.verdict()
    assert (verdict["cause"], verdict["confidence"]) == ("disk", "certain") and "2 files lost" in verdict["summary"]
    assert named("\n".join(verdict["evidence"])) == wrong
    status = elbowroom("status").stdout
    assert named(status) == wrong and status.count("finished, 2 files damaged") == 2
    (node,) = json.loads(elbowroom("status", "--json").stdout)["run"]["nodes"]
    assert [file["path"] for file in node["damaged"]] == [str(folder / name) for name in sorted(wrong)]
    assert node["checkpoint"] == str(folder / "model.1.bin")


def test_checkpoints_knows_a_damaged_save_until_it_is_written_again(elbowroom, folder, backing):
    assert named(elbowroom("run", "--", *writer("map", 3, 2), cwd=folder).stderr) == {"model.2.bin"}
    (backing / "model.0.bin").unlink()
    damaged, times = folder / "model.2.bin", (folder / "model.2.bin").stat()
    damaged.write_bytes((backing / "model.1.bin").read_bytes())  # so that only the journal can tell
    os.utime(damaged, ns=(0, times.st_mtime_ns))
    assert "model.2.bin lost data" in elbowroom("checkpoints", folder).stdout
    (folder / "model.2.bin").touch()
    assert elbowroom("checkpoints", folder, "--latest").stdout.endswith("model.2.bin\n")


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("os.write(os.open('f', os.O_WRONLY | os.O_CREAT), b'x' * 9999)", 0),
        ("os.system('head -c 9999 /dev/zero | busybox cat > f')", 0),
        ("view = save('f'); sys.exit(3)", 3),
        ("view = save('f'); os.kill(os.getpid(), 9)", -9),
        ("save('t').close(); os.rename('t', 'f')", 0),
        ("save('f').close(); open('f', 'ab').close()", 0),
        ("view = save('f')\n    try: view.flush()\n    except OSError: pass", 0),
    ],
    ids=["no close", "redirect", "failure", "kill", "rename", "reopened", "ignored msync"],
)
def test_a_loss_is_named_however_the_job_ends(elbowroom, folder, backing, source, code):
    fill(backing)
    job = elbowroom("run", "--", *python(f"{MAP}\n    {source}"), cwd=folder)
    assert job.returncode in (code, 128 - code) and named(job.stderr) == {"f"}, job
    assert named(elbowroom("explain").stdout) == {"f"}


def test_the_output_of_the_job_itself_is_checked(elbowroom, folder, backing):
    fill(backing)
    redirect = ["sh", "-c", 'exec "$@" > log', "sh"]
    job = elbowroom("run", "--", "busybox", "echo", "result", prefix=redirect, cwd=folder)
    assert job.returncode == 0 and named(job.stderr) == {"log"}, job


@pytest.mark.parametrize("cure", ["os.unlink('f')", "save('f').close()"])
def test_a_damaged_file_that_was_deleted_or_written_again_is_not_named_at_the_end(elbowroom, folder, backing, cure):
    source = f"{MAP}\n    save('f').close(); sys.stdin.read(); {cure}"
    filler = fill(backing)
    job = elbowroom.start("run", "--", *python(source), cwd=folder, stdin=-1).expect("do not use: f")
    filler.unlink()
    job.process.stdin.close()
    assert job.wait().returncode == 0 and job.stderr.count("do not use") == 1, job
    assert elbowroom.verdict()["summary"] == "the job succeeded"


def test_the_job_still_gets_the_error_of_a_file_that_it_keeps_open(elbowroom, folder, backing):
    fill(backing)
    source = f"""{MAP}
    view = save("kept"); save("closed").close(); sys.stdin.read(); view.flush()
    """
    job = elbowroom.start("run", "--", *python(source), cwd=folder, stdin=-1).expect("do not use: closed")
    assert named(job.stderr) == {"closed"}
    job.process.stdin.close()
    assert job.wait().returncode == 1 and named(job.stderr) == {"closed", "kept"}, job


def test_keep_does_not_delete_intact_saves_for_damaged_ones(elbowroom, mounts, backing):
    folder = mounts.fuse(backing, late=False, cached=True)
    flags = ["--wait", "0", "--keep", "2", "--checkpoints", "model.*.bin"]
    job = elbowroom("run", *flags, "--", *writer("map_then_write", 4, 2), cwd=folder)
    assert job.returncode == 1 and named(job.stderr) == {"model.2.bin", "model.3.bin"}, job
    assert len(list(backing.glob("model.*"))) == 4


def test_a_write_that_was_held_is_no_loss_and_notices_do_not_break_a_shared_log(elbowroom, mounts, backing):
    folder, filler = mounts.fuse(backing, late=False, cached=True), fill(backing, leave=1 << 20)
    with open(folder / "log", "ab") as log:
        job = elbowroom.start("run", "--", *writer("write", 2, 1.5), cwd=folder, stdout=log, stderr=log)
        wait_until(lambda: "waiting, not dead" in elbowroom("status").stdout)
        filler.unlink()
        assert job.wait().returncode == 0
    text = (backing / "log").read_text()
    assert HELD in text and "\0" not in text and text.count("saved\n") == 2 and "damaged" not in text, text
