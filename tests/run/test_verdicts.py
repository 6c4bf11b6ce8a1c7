"""What `run` says after a real failure, and `explain` repeats."""

import contextlib
import re
import signal
import sqlite3
import sys

import pytest

from elbowroom.diagnosis.runs import explain_run
from elbowroom.journal.reader import Journal
from support.cramped import fill
from support.holding import HELD, write_megabytes, writer
from support.jobs import JOBS, python, wait_until
from support.provocations import PROVOCATIONS

NO_WAIT = ["run", "--wait", "0", "--"]


def about(verdict):
    return verdict["cause"], verdict["pattern"], verdict["confidence"]


@pytest.mark.slow
def test_the_errno_that_torch_hides(elbowroom, mounts):
    disk = mounts.tmpfs("150m")
    job = elbowroom(*NO_WAIT, sys.executable, JOBS / "epoch_checkpoints.py", "--exp-dir", disk, "--epoch-seconds", 0.1)
    verdict = elbowroom.verdict()
    assert "unexpected pos" in job.stderr and about(verdict) == ("disk", "checkpoints", "certain")
    assert (verdict["mount"], verdict["path"]) == (str(disk), str(disk / "models/model.4.pth"))
    assert "ENOSPC" in verdict["evidence"][0]
    assert f"left cut short, do not load: {disk.name}/models/model.4.pth" in verdict["evidence"]
    assert f"newest whole checkpoint: {disk.name}/models/model.3.pth" in verdict["evidence"]
    assert job.stderr.endswith("".join(f"elbowroom: {line}\n" for line in elbowroom("explain").stdout.splitlines()))


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_that_rolled_back_is_not_called_cut_short(elbowroom, mounts, mode):
    disk = mounts.tmpfs("2m")
    source = f"""
        import sqlite3
        database = sqlite3.connect("trials", isolation_level=None)
        database.execute("pragma journal_mode={mode}")
        database.execute("create table t (v)")
        while True:
            database.execute("insert into t values (zeroblob(300000))")
    """
    elbowroom(*NO_WAIT, *python(source), cwd=disk)
    verdict = elbowroom.verdict()
    assert verdict["cause"] == "disk" and "cut short" not in " ".join(verdict["evidence"])
    with contextlib.closing(sqlite3.connect(f"file:{disk}/trials?mode=ro", uri=True)) as database:
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)
        assert database.execute("select count(*) from t").fetchone()[0] > 0


def test_a_disk_that_was_nearly_full(elbowroom, mounts):
    disk = mounts.tmpfs("20m")
    fill(disk, leave=1 << 20)
    elbowroom(*NO_WAIT, *write_megabytes(disk / "f"))
    assert about(elbowroom.verdict()) == ("disk", "neighbour", "certain")


def test_a_neighbour_that_fills_the_disk_during_the_run(elbowroom, mounts):
    disk = mounts.tmpfs("10m")
    script = "head -c 4000000 /dev/zero > a; while ! test -e go; do sleep 0.02; done; head -c 9000 /dev/zero > b"
    job = elbowroom.start(*NO_WAIT, "sh", "-c", script, cwd=disk)
    wait_until(
        lambda: (disk / "a").exists() and (disk / "a").stat().st_size == 4000000 and elbowroom.journal().last("disk")
    )
    fill(disk)
    (disk / "go").touch()
    assert "something else filled it" in job.wait().stderr
    assert about(elbowroom.verdict()) == ("disk", "neighbour", "certain")


def test_the_disk_is_seen_before_the_job_cleans_up(elbowroom, mounts):
    disk = mounts.tmpfs("2m")
    job = elbowroom(*NO_WAIT, "sh", "-c", "head -c 3000000 /dev/zero > f || { rm f; exit 1; }", cwd=disk)
    assert "0 B of 2.1 MB free" in job.stderr and "this run filled it, with 2.1 MB" in job.stderr
    assert "cut short" not in job.stderr


def test_files_that_are_published_by_a_link_are_no_neighbours(elbowroom, mounts):
    source = """
        import os
        for number in range(999):
            with open("staged", "wb") as file:
                file.write(bytes(100_000))
            os.link("staged", f"object{number}")
            os.unlink("staged")
    """
    job = elbowroom(*NO_WAIT, *python(source), cwd=mounts.tmpfs("8m"))
    assert about(elbowroom.verdict()) == ("disk", None, "certain") and "this run filled it, with 8.4 MB" in job.stderr


def test_inodes(elbowroom, mounts):
    disk = mounts.ext4("16m", inodes=64)
    elbowroom(*NO_WAIT, *python("for n in range(999): open(str(n), 'w').close()"), cwd=disk)
    assert about(elbowroom.verdict()) == ("inodes", None, "certain")
    assert "--spill" not in str(elbowroom.verdict()["fixes"])


@pytest.mark.parametrize("is_own", [True, False])
def test_spill_is_advised_only_for_files_that_it_would_move(elbowroom, mounts, is_own):
    disk = mounts.tmpfs("1m")
    if not is_own:
        (disk / "log").touch()
    job = elbowroom.start("run", "--wait", "10m", "--", *python("open('log', 'ab').write(bytes(2 << 20))"), cwd=disk)
    status = job.expect(HELD) and elbowroom("status").stdout
    elbowroom("room", "--give-up")
    notice, _, verdict = job.wait().stderr.partition("verdict")
    assert ["--spill" in text for text in (notice, status, verdict)] == [is_own] * 3


@pytest.mark.parametrize("case", PROVOCATIONS, ids=lambda case: case.name)
def test_what_filled_the_disk_is_blamed_rather_than_the_next_write(elbowroom, mounts, case):
    verdict = case.provoke(elbowroom, mounts)
    assert case.is_met_by(verdict) and "refs/main" not in str(verdict["evidence"]), verdict


def test_no_neighbour_is_blamed_when_some_of_the_jobs_writes_went_unseen(elbowroom, mounts):
    source = """
        import os, subprocess, sys
        open("a", "wb").write(b"seen")
        subprocess.call(["sh", "-c", "until test -e go; do sleep 0.05; done; cat /dev/zero > b"], env={})
        open("c", "wb").write(bytes(1 << 20))
    """
    disk = mounts.tmpfs("4m")
    job = elbowroom.start(*NO_WAIT, *python(source), cwd=disk).expect("cannot see")
    (disk / "go").touch()
    assert "may be its own" in job.wait().stderr and about(elbowroom.verdict()) == ("disk", None, "certain")


@pytest.mark.parametrize("command", [write_megabytes("f"), ["dd", "if=/dev/zero", "of=f", "bs=1M", "count=3"]])
def test_a_file_size_limit_is_explained_and_not_held(elbowroom, command):
    job = elbowroom("run", "--", *command, prefix=["prlimit", "--fsize=1000000", "--core=0"])
    assert job.returncode in (1, -signal.SIGXFSZ) and HELD not in job.stderr and "ulimit -f" in job.stderr
    assert about(elbowroom.verdict()) == ("file-size", None, "certain")


def test_a_filesystems_cap_on_one_file(elbowroom, mounts):
    folder = mounts.fuse(mounts.tmpfs("8m"), late=False, cap=1 << 20)
    assert "takes no file larger than about 1.0 MB" in elbowroom("run", "--", *writer("buffered", folder)).stderr


def test_a_bus_error(elbowroom, mounts):
    job = elbowroom(*NO_WAIT, *writer("mapped", mounts.tmpfs("1m")))
    assert job.returncode == -signal.SIGBUS and about(elbowroom.verdict()) == ("disk", None, "certain")


def test_a_job_that_is_ended_while_it_is_held(elbowroom, mounts):
    job = elbowroom.start("run", "--", *writer("buffered", mounts.tmpfs("1m"))).expect(HELD)
    job.process.terminate()
    assert job.wait().returncode == -signal.SIGTERM and about(elbowroom.verdict()) == ("disk", None, "certain")


def test_another_limit_from_the_exception(elbowroom):
    elbowroom(
        "run", "--", *python("files = [open('/dev/null') for _ in range(999)]"), prefix=["prlimit", "--nofile=200"]
    )
    assert elbowroom.verdict()["cause"] == "open-files"


@pytest.mark.parametrize(
    "ending",
    [
        "os.kill(os.getpid(), 11)",
        "os.unlink('f'); open('f', 'wb', 0).write(b'fits'); sys.exit(3)",
    ],
)
def test_no_guess_after_an_error_that_the_job_shrugged_off(elbowroom, mounts, ending):
    source = f"""
        import os, sys
        try:
            with open("f", "wb") as file: file.write(bytes(2 << 20))
        except OSError:
            pass
        {ending}
    """
    job = elbowroom(*NO_WAIT, *python(source), cwd=mounts.tmpfs("1m"))
    assert job.returncode != 0 and "verdict" not in job.stderr and elbowroom.verdict()["cause"] == "none"


def test_a_failed_write_that_a_library_reports_in_its_own_words(elbowroom, mounts):
    source = """
        import contextlib
        with contextlib.suppress(OSError), open("model", "wb") as file:
            file.write(bytes(2 << 20))
        raise RuntimeError("the model was not saved")
    """
    job = elbowroom(*NO_WAIT, *python(source), cwd=mounts.tmpfs("1m"))
    assert about(elbowroom.verdict()) == ("disk", None, "likely") and "died of RuntimeError" in job.stderr

    records = elbowroom.journal().records
    later = [record | {"t": record["t"] + 60 * (record["k"] in ("exception", "exit"))} for record in records]
    assert explain_run([Journal(later)], live=False).cause == "none"


def test_the_largest_file_is_given_with_its_own_size(elbowroom, mounts):
    script = "head -c 4M /dev/zero > pairs; for name in a b c; do head -c 3M /dev/zero > $name || exit; done"
    elbowroom(*NO_WAIT, "sh", "-c", script, cwd=mounts.tmpfs("12m"))
    filled = "this run filled it, with 13 MB of the 13 MB that were free; 4.2 MB of that is in pairs"
    assert filled in elbowroom.verdict()["evidence"]


def test_one_request_that_an_empty_disk_cannot_take(elbowroom, mounts):
    source = "import os; os.posix_fallocate(os.open('a', os.O_WRONLY | os.O_CREAT), 0, 40_000_000)"
    elbowroom(*NO_WAIT, *python(source), cwd=mounts.tmpfs("20m"))
    verdict = elbowroom.verdict()
    assert verdict["summary"].endswith("the job asked for 40 MB at once, with 21 MB of 21 MB free")
    assert (verdict["pattern"], verdict["fixes"][0]) == (None, "write to a larger disk; this run needs at least 40 MB")


def test_an_empty_dev_shm_is_too_small_rather_than_full(elbowroom, mounts):
    mounts.shm("20m")
    elbowroom("run", "--observe", "--", "fallocate", "-l", "40MB", "/dev/shm/batch")
    assert "was too small: the job asked for 40 MB at once" in elbowroom.verdict()["summary"]


def test_a_working_folder_under_tmpdir_is_not_the_temporary_folder(elbowroom, mounts):
    disk = mounts.tmpfs("1m")
    (disk / "tmp.a1B2c3").mkdir()
    elbowroom(*NO_WAIT, *write_megabytes("f"), cwd=disk / "tmp.a1B2c3", env={"TMPDIR": disk})
    assert about(elbowroom.verdict()) == ("disk", None, "certain")


def test_a_run_that_waited_for_room_is_shown_as_rescued(elbowroom, mounts):
    disk = mounts.tmpfs("8m")
    filler = fill(disk, leave=1 << 20)
    job = elbowroom.start("run", "--", *python("open('f', 'wb').write(bytes(5_000_000))"), cwd=disk).expect(HELD)
    filler.unlink()
    assert job.wait().returncode == 0
    verdict = elbowroom.verdict()
    assert verdict["evidence"][0].startswith(f"it was rescued from a shortage of room on {disk}: it waited ")
    assert verdict["fixes"] == [f"next time, start with at least 5.0 MB free on {disk}"]
    elbowroom("run", "--", "true")
    listed = elbowroom("status").stdout
    assert listed.count("finished, rescued") == 1 and verdict["fixes"][0] in listed


def test_the_room_to_ask_for_counts_spilled_files_that_the_job_has_since_deleted(elbowroom, mounts, tmp_path):
    job = """
        import os
        for number in range(8):
            with open(f"part{number}.bin", "wb") as file:
                file.write(bytes(4_000_000))
        for number in range(8):
            os.remove(f"part{number}.bin")
    """
    disk = mounts.tmpfs("20m")
    assert elbowroom("run", "--wait", "1m", "--spill", tmp_path / "away", "--", *python(job), cwd=disk).returncode == 0
    advised = re.fullmatch(rf"next time, start with at least (\d+) MB free on {disk}", elbowroom.verdict()["fixes"][0])
    assert 32 <= int(advised[1]) <= 37


def test_no_guess_about_a_plain_failure_on_a_full_disk(elbowroom, mounts):
    disk = mounts.tmpfs("1m")
    fill(disk)
    assert elbowroom("run", "--", "false", cwd=disk).stderr == ""
    assert elbowroom.verdict()["cause"] == "none"
