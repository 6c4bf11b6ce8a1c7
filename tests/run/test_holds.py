"""When a hold begins, what is said, and every way in which it ends."""

import os
import re
import signal
import subprocess
import sys

import pytest

from support.cramped import fill
from support.holding import HELD, rescue, write_megabytes
from support.jobs import JOBS, python, wait_until

TRY = """
import errno, os, signal, sys, time
def attempt(name, size=1 << 20):
    try:
        with open(os.path.join(sys.argv[1], name), "wb") as file:
            file.write(bytes(size))
        print(name, "written", flush=True)
    except OSError as error:
        print(name, errno.errorcode[error.errno], flush=True)
"""


@pytest.fixture
def disk(mounts):
    return mounts.tmpfs("8m")


@pytest.mark.quick
def test_it_is_silent_when_all_is_well(elbowroom, disk):
    job = elbowroom("run", "--", *write_megabytes(disk / "f"))
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


@pytest.mark.quick
def test_the_notice_says_where_what_how_long_and_what_to_do(elbowroom, disk):
    filler = fill(disk, leave=5 << 20)
    source = TRY + "for n in (1, 2, 3): attempt(f'model.{n}.pth', 2 << 20)"
    job = rescue(elbowroom.start("run", "--wait", "10m", "--", *python(source, disk)), filler)
    assert f"{disk} is full (0 B of 8.4 MB free). Holding {disk.name}/model.3.pth" in job.stderr
    assert f"this run wrote 5.2 MB there: {disk.name}/model.*.pth, 3 files" in job.stderr
    assert "free 1.0 MB within 10m and it goes on by itself" in job.stderr
    assert all(line.startswith("elbowroom: ") for line in job.stderr.splitlines())


@pytest.mark.parametrize(
    ("variables", "wait"), [({"CI": "false"}, "12h"), ({"CI": "true"}, "1h"), ({"SLURM_JOB_ID": 7}, "1h")]
)
def test_a_hold_outlasts_a_night_unless_a_queue_is_waiting(elbowroom, disk, variables, wait):
    fill(disk)
    bare = ["env", "-i", *(f"{name}={os.environ[name]}" for name in ("PATH", "ELBOWROOM_HOME"))]
    prefix = [*bare, *(f"{name}={value}" for name, value in variables.items())]
    job = elbowroom.start("run", "--", *write_megabytes(disk / "f"), prefix=prefix).expect("goes on by itself")
    assert f"within {wait} and" in job.stderr


@pytest.mark.parametrize(("left_bytes", "asked"), [(0, "3.1 MB"), (1 << 19, "2.6 MB")])
def test_the_notice_counts_checkpoints_and_asks_for_the_whole_save(elbowroom, disk, left_bytes, asked):
    source = """
        import os, sys, zipfile
        for step in (1, 2, 3):
            if step == 3:
                print("saved twice", flush=True), input()
            os.mkdir(folder := f"{sys.argv[1]}/checkpoint-{step}")
            for name, size in (("pytorch_model.bin", 1 << 20), ("optimizer.pt", 2 << 20), ("training_args.bin", 9)):
                with zipfile.ZipFile(f"{folder}/{name}", "w") as archive:
                    archive.writestr("archive/data.pkl", b"x" * size)
            with open(f"{folder}/trainer_state.json", "w") as file:
                file.write("{}")
    """
    job = elbowroom.start("run", "--", *python(source, disk), stdin=subprocess.PIPE).expect("saved twice")
    fill(disk, leave=left_bytes)
    job.process.stdin.write(b"\n")
    job.process.stdin.close()
    job.expect("goes on by itself")
    # The third counts once it has a byte, which the reserve gives it if that was taken before the disk filled.
    assert re.search(rf"{disk.name}/checkpoint-\*, {3 if left_bytes else '[23]'} checkpoints", job.stderr)
    assert f"free {asked} within" in job.stderr


def test_many_held_processes_and_threads_make_one_notice(elbowroom, disk):
    filler = fill(disk)
    source = """
        import os, sys, threading
        os.fork(); os.fork()
        def write(n):
            with open(f"{sys.argv[1]}/{os.getpid()}-{n}", "wb") as file:
                file.write(bytes([n]) * 100_000)
        threads = [threading.Thread(target=write, args=(n,)) for n in range(3)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        try:
            while True: os.wait()
        except ChildProcessError: pass
    """
    job = elbowroom.start("run", "--wait", "10m", "--", *python(source, disk))
    wait_until(lambda: len(list(disk.iterdir())) == 13)
    assert rescue(job, filler).stderr.count(HELD) == 1
    assert all(path.read_bytes() == bytes([int(path.name[-1])]) * 100_000 for path in disk.iterdir())


def test_a_hostile_file_name_stays_text(elbowroom, disk):
    filler = fill(disk)
    name = os.fsdecode(b"a\x1b[2J\nb\xff")
    job = rescue(elbowroom.start("run", "--", *write_megabytes(disk / name)), filler)
    assert r"a\x1b[2J\nb\xff" in job.stderr and "\x1b" not in job.stderr


@pytest.mark.parametrize("options", [["--wait", "0"], ["--observe"]])
def test_no_waiting_but_still_a_verdict(elbowroom, disk, options):
    job = elbowroom("run", *options, "--", *write_megabytes(disk / "f", 9))
    assert job.returncode == 1 and HELD not in job.stderr
    assert "No space left on device" in job.stderr and "verdict (disk, certain)" in job.stderr


def test_options_come_from_variables_too(elbowroom, disk):
    fill(disk)
    assert (
        "waits forever"
        in elbowroom.start("run", *write_megabytes(disk / "f"), env={"ELBOWROOM_WAIT": "forever"}).expect(HELD).stderr
    )


def test_after_the_deadline_cleanup_is_not_held_and_room_rearms(elbowroom, disk):
    filler = fill(disk)
    source = TRY + "attempt('first'); attempt('cleanup'); input(); attempt('later')"
    job = elbowroom.start("run", "--wait", "2s", "--", *python(source, disk), stdin=subprocess.PIPE)
    job.expect("cleanup ENOSPC").expect("gave up waiting")
    assert [failure["held_s"] >= 2 for failure in elbowroom.journal().all("failure")] == [True, False]
    filler.unlink()
    wait_until(lambda: elbowroom.journal().last("rearm"))
    filler = fill(disk)
    job.process.stdin.write(b"\n")
    job.process.stdin.flush()
    job.expect(HELD, count=2)
    filler.unlink()
    assert job.wait().stdout.endswith("later written\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("target", ["supervisor", "group", "job", "group, supervisor stopped"])
def test_a_signal_gives_the_job_its_error(elbowroom, disk, number, target):
    fill(disk)
    source = (
        TRY
        + f"signal.signal({int(number)}, lambda *_: None); print(os.getpid(), flush=True); attempt('a'); attempt('b')"
    )
    job = elbowroom.start("run", "--", *python(source, disk)).expect(HELD)
    if "stopped" in target:
        os.kill(job.pid, signal.SIGSTOP)
    os.kill({"supervisor": job.pid, "job": int(job.stdout.split()[0])}.get(target, -job.pid), number)
    job.expect("a ENOSPC\nb ENOSPC")
    job.process.send_signal(signal.SIGCONT)
    assert job.wait().returncode == 0


def test_a_terminated_helper_does_not_end_the_holds_of_others(elbowroom, disk):
    filler = fill(disk)
    source = (
        TRY
        + """
if not os.fork():
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.raise_signal(signal.SIGTERM)
    os._exit(0)
os.wait()
attempt("f")
"""
    )
    assert rescue(elbowroom.start("run", "--", *python(source, disk)), filler).stdout == "f written\n"


def test_a_supervisor_that_is_only_slow_still_records_the_end(elbowroom, tmp_path):
    slowed = """
        import sys, time
        from elbowroom.cli import main
        from elbowroom.supervisor import service
        from elbowroom.supervisor.tracking.saves import Saves
        def busy(self, event):
            Saves.on_event, until = lambda self, event: None, time.monotonic() + 3
            while time.monotonic() < until:
                pass
        service._STUCK_S, Saves.on_event = 1.0, busy
        sys.exit(main(["run", "--", "sh", "-c", "echo > model.1.pt; sleep 0.5"]))
    """
    assert elbowroom.spawn(python(slowed), cwd=tmp_path).wait().returncode == 0
    assert elbowroom.journal().exit["code"] == 0


def test_a_stuck_supervisor_strands_nothing(elbowroom, disk):
    fill(disk)
    source = TRY + "os.kill(os.getppid(), signal.SIGSTOP); attempt('a'); attempt('b')"
    job = elbowroom.start("run", "--wait", "1s", "--", *python(source, disk)).expect("a ENOSPC\nb ENOSPC")
    job.process.send_signal(signal.SIGCONT)
    assert job.wait().returncode == 0


@pytest.mark.quick
def test_the_job_goes_on_unguarded_when_the_supervisor_is_killed(elbowroom, disk, tmp_path):
    fill(disk)
    source = TRY + f"attempt('a'); attempt('b'); attempt({str(tmp_path / 'c')!r})"
    job = elbowroom.start("run", "--", *python(source, disk)).expect(HELD)
    os.kill(job.pid, signal.SIGKILL)
    wait_until(lambda: "c written" in job.stdout)
    assert job.stdout.startswith("a ENOSPC\nb ENOSPC\n")


def test_bytecode_is_never_held(elbowroom, disk):
    (disk / "module.py").write_text("print('imported')")
    fill(disk)
    job = elbowroom("run", "--", sys.executable, "-c", "import module", cwd=disk, env={"PYTHONDONTWRITEBYTECODE": ""})
    assert (job.stdout, job.stderr) == ("imported\n", "")


def test_a_device_is_never_held(elbowroom):
    job = elbowroom("run", "--", "sh", "-c", "echo a > /dev/full")
    assert job.returncode != 0 and "elbowroom" not in job.stderr


def test_a_request_that_can_never_fit_fails_at_once(elbowroom, disk):
    source = "import os, sys; os.posix_fallocate(os.open(sys.argv[1], os.O_RDWR | os.O_CREAT), 0, 1 << 40)"
    job = elbowroom("run", "--", *python(source, disk / "f"))
    assert "No space left" in job.stderr and HELD not in job.stderr


def test_stderr_and_records_on_the_full_disk(elbowroom, disk, monkeypatch):
    monkeypatch.setenv("ELBOWROOM_HOME", str(disk / "home"))
    filler = fill(disk, leave=1 << 20)
    with open(disk / "log", "wb") as log:
        job = elbowroom.start("run", "--", *write_megabytes(disk / "f"), stderr=log)
    wait_until(lambda: list(disk.glob("home/runs/*/*")) and elbowroom.journal().last("hold"))
    wait_until(lambda: any(HELD in notice["text"] for notice in elbowroom.journal().all("notice")))
    filler.unlink()
    assert job.wait().returncode == 0
    assert HELD in (disk / "log").read_text() and elbowroom.journal().exit["code"] == 0


@pytest.mark.parametrize("trouble", ["read-only", "full"])
def test_records_go_elsewhere_when_the_home_cannot_take_them(elbowroom, mounts, disk, monkeypatch, tmp_path, trouble):
    home = mounts.mount(["-t", "tmpfs", "-o", "size=1m,ro" if trouble == "read-only" else "size=1m", "home"])
    if trouble == "full":
        fill(home)
    monkeypatch.delenv("ELBOWROOM_HOME")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    filler = fill(disk)
    rescue(elbowroom.start("run", "--", *write_megabytes(disk / "f")), filler)
    assert elbowroom.journal().path.is_relative_to(tmp_path / f"elbowroom-{os.getuid()}")
    assert elbowroom.verdict()["summary"] == "the job succeeded"


@pytest.mark.slow
def test_a_real_training_job_ends_with_the_bits_of_a_roomy_run(elbowroom, mounts, tmp_path):
    command = [sys.executable, JOBS / "epoch_checkpoints.py", "--n-epochs", 3, "--epoch-seconds", 0, "--exp-dir"]
    roomy = elbowroom.spawn([*command, tmp_path / "roomy"]).wait()
    disk = mounts.ext4("200m")
    filler = fill(disk, leave=50 << 20)
    job = rescue(elbowroom.start("run", "--", *command, disk), filler)
    assert "digest" in roomy.stdout and job.stdout == roomy.stdout
