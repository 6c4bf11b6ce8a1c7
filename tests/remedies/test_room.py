"""`elbowroom room`, and the advice that leads to it."""

import os
import re
import shlex

import pytest

from cluster.nodes import host
from elbowroom.limits import suggest
from elbowroom.limits.mounts import Mount
from elbowroom.limits.suggest import spill_obstacle, suggest_spill_folder
from support.jobs import python, wait_until
from support.spilling import is_whole, job, links, names

# The pause lets the supervisor take its reserve, as it has long done by the time that a real disk fills.
SAVES = "saves([1]); time.sleep(0.6); [open(f'model.{n}.pth', 'wb').write(contents(n)) for n in range(2, 7)]"


def held(elbowroom, disk, *flags, source=SAVES, **options):
    return elbowroom.start("run", *flags, *job(source), cwd=disk, **options).expect("Holding")


def test_the_command_in_the_notice_works(elbowroom, mounts):
    disk, roomy = mounts.ext4("12m"), mounts.ext4("64m", at=mounts.parent / "big disk")
    run = held(elbowroom, disk, env={"SCRATCH": roomy})
    command = shlex.split(re.search(r"or: elbowroom (room .* --spill .*) \(.* free\)", run.stderr)[1])
    assert os.access(command[-1], os.W_OK) and os.stat(command[-1]).st_dev != disk.stat().st_dev
    command[-1] = roomy  # the machine may have a larger disk of its own, which a test should not write to
    room = elbowroom(*command)
    assert room.returncode == 0 and "no longer held" in room.stdout, room
    assert run.wait().returncode == 0 and "model.1.pth" in links(disk)
    assert all(is_whole(disk / f"model.{n}.pth", n) for n in range(1, 7))


def test_a_job_that_just_fits_gets_the_reserve_back(elbowroom, mounts):
    source = "save('first', 0, 4096); time.sleep(0.6); save('rest', 1, (4 << 20) - 4096)"
    run = elbowroom("run", "--wait", "5s", *job(source), cwd=mounts.tmpfs("4m"))
    assert (run.returncode, run.stderr) == (0, "")


def test_keep(elbowroom, disk):
    run = held(elbowroom, disk)
    assert "--keep 2 (deletes the oldest of model.*.pth)" in run.stderr
    assert elbowroom("room", "--keep", "2").returncode == 0
    assert run.wait().returncode == 0 and names(disk) == [f"model.{n}.pth" for n in (4, 5, 6)]


def test_the_notice_and_room_lead_with_the_largest_closed_files(elbowroom, mounts):
    disk = mounts.tmpfs("12m")
    source = """
        import os
        def write(path, size):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(path, "wb") as file:
                file.write(bytes(size))
        write("stage1.bin", 1 << 21), write("stage2.bin", 1 << 20), open("stage1.bin").close()
        for word in "abcdefghijklmnopqrstuvwx":
            write(f"work/{word}/part", 1 << 16)
        for number in range(5):
            write(f"shards/{number}.npy", 1 << 18)
        open("shards/3.npy").close()
        write("merged", 9 << 20)
    """
    run = elbowroom.start("run", "--", *python(source), cwd=disk).expect("goes on by itself")
    rows = [
        r"the largest files that this run has closed on .*:",
        r"2.1 MB  stage1.bin, last read \S+ ago",
        r"1.6 MB  24 files in work/, never read",
        r"1.3 MB  shards/\*.npy, 5 files, 1 of them last read \S+ ago",
        r"1.0 MB  stage2.bin, never read",
    ]
    for lines in (run.stderr.replace("elbowroom:", "").splitlines()[1:], elbowroom("room").stdout.splitlines()):
        assert all(re.fullmatch(row, line.strip()) for row, line in zip(rows, lines[:5], strict=True)), lines


def test_room_lists_the_files_of_a_job_on_another_node(elbowroom, disk):
    held(elbowroom, disk, prefix=host("gpu1"))
    room = elbowroom("room")
    assert room.returncode == 0 and "model.1.pth, never read" in room.stdout, room


def test_give_up(elbowroom, disk):
    run = held(elbowroom, disk)
    assert "gave up on 1 held call" in elbowroom("room", "--give-up").stdout
    assert run.wait().returncode == 1 and "No space left" in run.stderr


def test_before_the_disk_is_full(elbowroom, disk, away, tmp_path):
    source = f"print('up', flush=True); wait_for({str(tmp_path / 'go')!r}); {SAVES}"
    run = elbowroom.start("run", "--wait", "0", *job(source), cwd=disk).expect("up")
    assert elbowroom("room", "--spill", "away").returncode == 0  # relative to where it is typed
    assert names(away) == []
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and len(links(disk)) == 3, run


def test_says_why_the_job_is_still_held(elbowroom, disk):
    held(elbowroom, disk)
    room = elbowroom("room", "--spill", disk / "spill")
    assert room.returncode == 1 and "still held" in room.stderr and "same filesystem" in room.stderr


def test_insists_on_a_run_when_several_are_live(elbowroom, disk, tmp_path):
    first = held(elbowroom, disk, "--name", "first")
    elbowroom.start("run", "--observe", "--name", "second", *job("print(1, flush=True); time.sleep(99)")).expect("1")
    room = elbowroom("room", "--give-up")
    assert room.returncode == 2 and "(first)" in room.stderr and "(second)" in room.stderr
    room = elbowroom("room", "second", "--spill", tmp_path / "new")
    assert room.returncode == 1 and "--observe" in room.stderr and not (tmp_path / "new").exists()
    assert elbowroom("room", "first", "--give-up").returncode == 0 and first.wait().returncode == 1
    assert "has ended" in elbowroom("room", "first", "--keep", "1").stderr


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "--give-up"),
        (["--give-up", "--keep", "1"], 2, "--give-up"),
        (["--keep", "0"], 2, "1 or more"),
        (["--spill", ""], 2, "empty"),
        (["--give-up"], 1, "no run is live"),
    ],
)
def test_bad_input(elbowroom, arguments, code, words):
    room = elbowroom("room", *arguments)
    assert room.returncode == code and words in room.stderr and "Traceback" not in room.stderr


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [("--keep", value, "1 or more") for value in ("-1", "1.5", "", "\N{SUPERSCRIPT TWO}")]
    + [("--spill", "", "empty"), ("--spill", "x" * 300, "too long"), ("--spill", "/dev/null/x", "Not a directory")],
    ids=range(7),
)
def test_run_refuses_bad_flags_before_the_job_starts(elbowroom, flag, value, words):
    run = elbowroom("run", flag, value, "--", "echo", "started")
    assert (run.returncode, run.stdout) == (2, "") and words in run.stderr and "Traceback" not in run.stderr


def test_large_caches_are_named_and_left_alone(elbowroom, disk):
    (disk / "pip/wheels").mkdir(parents=True)
    (disk / "pip/wheels/a.whl").write_bytes(bytes(1_000_000))
    run = held(elbowroom, disk, env={"PIP_CACHE_DIR": disk / "pip"})
    assert re.search(r"the pip cache takes 1.0 MB there .*pip cache purge", run.stderr), run
    assert (disk / "pip/wheels/a.whl").exists()


def test_suggests_only_lasting_writable_folders_with_room(mounts, disk, monkeypatch):
    lasting, memory, locked = mounts.ext4("32m"), mounts.tmpfs("1g"), mounts.ext4("64m")
    mounts.mount(["-o", "remount,ro"], at=locked)
    own = [mount for mount in suggest.read_mounts() if mount.point.startswith(str(mounts.parent))]
    monkeypatch.setattr(suggest, "read_mounts", lambda: own)
    monkeypatch.setenv("HOME", str(memory))
    for name in suggest._PLACE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    folder, free_bytes = suggest_spill_folder(str(disk), 1000, "linux")
    assert folder == str(lasting) and 20e6 < free_bytes < 34e6
    assert suggest_spill_folder(str(disk), 10**8, "linux") is None
    assert suggest_spill_folder(str(lasting), 1000, "linux") is None
    assert suggest_spill_folder(str(disk), 1000, "slurm") is None  # node-local


@pytest.mark.parametrize(
    ("home", "away", "refused"),
    [
        ("nfs4", "ext4", True),
        ("lustre", "tmpfs", True),
        ("fuse.sshfs", "xfs", True),
        ("nfs4", "gpfs", False),
        ("ext4", "nfs", False),
    ],
)
def test_a_shared_filesystem_never_spills_to_one_node(home, away, refused):
    assert bool(spill_obstacle(Mount("/a", home, "a"), Mount("/b", away, "b"))) == refused


def test_a_higher_keep_stops_a_deletion_that_has_begun(elbowroom, disk, tmp_path):
    syncing, go = tmp_path / "syncing", tmp_path / "go"
    source = f"""
        import os, sys, time
        from elbowroom.cli import main
        def slow_fsync(fd, fsync=os.fsync):  # the saves that stay are synced first, which can take minutes
            if os.readlink(f"/proc/self/fd/{{fd}}").endswith(".pth"):
                open({str(syncing)!r}, "w").close()
                while not os.path.exists({str(go)!r}):
                    time.sleep(0.01)
            fsync(fd)
        os.fsync = slow_fsync
        main(sys.argv[1:])
    """
    run = elbowroom.spawn(python(source, "run", "--keep", "1", *job(SAVES)), cwd=disk)
    wait_until(syncing.exists)
    elbowroom.start("room", "--keep", "5").expect("may now")
    go.touch()
    run.expect("Holding")
    assert names(disk) == [f"model.{n}.pth" for n in (1, 2, 3, 4)] and "deleted" not in run.stderr, run


def test_nothing_is_deleted_while_a_report_of_the_job_is_unread(elbowroom, disk, tmp_path):
    """A process that is stopped in the middle of a report hides those behind it, here a read of the oldest save."""
    source = """
        import mmap
        from elbowroom.protocol.shared_state import Page
        saves([1, 2, 3])
        time.sleep(0.6)
        page = Page.from_buffer(mmap.mmap(os.open(os.environ["ELBOWROOM_PAGE"], os.O_RDWR), 0))
        page.head += 1
        load("model.1.pth")
        saves([4])
    """
    run = elbowroom("run", "--wait", "1s", "--keep", "1", *job(source), cwd=disk)
    assert run.returncode == 1 and "No space left" in run.stderr and is_whole(disk / "model.1.pth", 1), run
