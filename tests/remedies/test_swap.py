"""The steps that change names, with the job meddling or the process killed at each line of them."""

import contextlib
import itertools
import mmap
import os
import re
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest

import elbowroom.fileops
from elbowroom.fileops import homecoming, swap
from elbowroom.fileops import lease as leases
from elbowroom.fileops.batch import Batch
from elbowroom.fileops.delete import delete_tree, list_tree
from elbowroom.fileops.lease import FileLease, InUse, lease_all
from elbowroom.fileops.restore_all import Restoration
from elbowroom.fileops.spill_store import Store
from elbowroom.limits.mounts import mount_of, read_mounts
from support.jobs import wait_until
from support.spilling import names, targets

DATA = b"a week of work" * 1000
TRACED = tuple(
    f"{Path(elbowroom.fileops.__file__).parent}/{name}.py"
    for name in ("swap", "spill", "batch", "restore", "homecoming", "delete")
)


@pytest.fixture(params=["lease and exchange", "neither"])
def abilities(request, monkeypatch):
    """NFS has neither. Taking them away here runs the same fallbacks on a local filesystem."""
    if request.param == "neither":
        monkeypatch.setattr(FileLease, "_take", lambda self, may_lack_leases: False)
        monkeypatch.setattr(swap.OpenFolder, "_exchange", lambda self, one, other: False)
        monkeypatch.setattr(leases, "_FINE_CLOCK_S", 0)  # these files are dated long ago
    return request.param


@pytest.fixture
def scenes(mounts):
    """Fresh pairs of a saved file and a spill folder."""
    home, away = mounts.tmpfs("64m"), mounts.tmpfs("64m")

    def make():
        for number in itertools.count():
            path, spill_folder = home / str(number) / "save" / "model.pt", away / str(number)
            path.parent.mkdir(parents=True)
            spill_folder.mkdir()
            path.write_bytes(DATA)
            os.utime(path, (7.5, 7.5))
            os.utime(path.parent, (5, 5))
            yield path, spill_folder

    return make()


def pause_writers(folder):
    return contextlib.nullcontext()


def spill(path, spill_folder):
    with contextlib.closing(Store.create(str(spill_folder), "abcdef")) as store:
        taken = lease_all([str(path)], mount_of(str(path), read_mounts()))
        with contextlib.closing(Batch(store, [lease for lease in taken if isinstance(lease, FileLease)])) as batch:
            batch.copy(lambda count: None)
            batch.swap(pause_writers, lambda count: None)


def restore(*folders):
    with contextlib.closing(Restoration()) as work:
        for folder in folders:
            work.add_folder(str(folder))
        work.prepare()
        work.bring_all(lambda count: None)
        return work


def delete(path):
    roots = [str(path.parent)]
    delete_tree(roots, list_tree(roots), pause_writers, lambda: None)


def interrupted(work, line, interruption):
    """Runs `work`, with `interruption` before the `line`-th distinct line. False if it has fewer lines."""
    seen = set()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(TRACED):
            return None
        place = (frame.f_code, frame.f_lineno, frame.f_back.f_lineno)
        if event == "line" and place not in seen:
            seen.add(place)
            if len(seen) == line:
                interruption()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return len(seen) >= line


def killed(work, line):
    if not (pid := os.fork()):
        try:
            interrupted(work, line, lambda: os.kill(os.getpid(), 9))
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -9)
    return status == -9


@pytest.fixture
def no_other_users(monkeypatch):
    """Saves searching /proc thousands of times in tests that start no other process."""
    monkeypatch.setattr(leases, "_uses", lambda *arguments: [])
    monkeypatch.setattr(swap, "GRACE_S", 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("step", ["spill", "restore"])
@pytest.mark.slow
def test_a_kill_at_any_line_loses_nothing_and_restore_tidies_up(scenes, abilities, no_other_users, step):
    for line, (path, spill_folder) in enumerate(scenes, 1):
        if step == "restore":
            spill(path, spill_folder)
        was_killed = killed(lambda: spill(path, spill_folder) if step == "spill" else restore(path.parent), line)  # noqa: B023
        assert path.read_bytes() == DATA, line
        work = restore(path.parent, spill_folder)
        assert not path.is_symlink() and path.read_bytes() == DATA, line
        assert (names(path.parent), names(spill_folder), work.problems) == (["model.pt"], [], []), line
        if not was_killed:
            break
    assert line > 50


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_never_leaves_half_a_checkpoint_under_its_name(scenes):
    for line, (path, _) in enumerate(scenes, 1):
        path.with_name("optimizer.pt").write_bytes(DATA)
        was_killed = killed(lambda: delete(path), line)  # noqa: B023
        assert not path.parent.exists() or names(path.parent) == ["model.pt", "optimizer.pt"], line
        if not was_killed:
            break
    assert line > 30 and names(path.parent.parent) == []


def replace(path):
    path.with_name("new").write_bytes(b"newer")
    path.with_name("new").replace(path)
    return path, b"newer"


def rename(path):
    return path.rename(path.with_name("renamed")), DATA


def rename_folder(path):
    return path.parent.rename(path.parent.with_name("renamed")) / path.name, DATA


def remove(path):
    path.unlink()
    return path, None


def append(path):
    """In a thread, since the open waits for a lease."""

    def write():
        with open(path, "ab") as file:
            file.write(b" and more")

    append.thread = threading.Thread(target=write)
    append.thread.start()
    status = Path(f"/proc/self/task/{append.thread.native_id}/wchan")
    own_lease_breaking = rf" BREAKING +\w+ +{os.getpid()} "

    def has_arrived():
        with contextlib.suppress(OSError):
            return "lease" in status.read_text() or re.search(own_lease_breaking, Path("/proc/locks").read_text())
        return not append.thread.is_alive()

    wait_until(has_arrived)
    return path, DATA + b" and more"


def meddle_at_every_line(scenes, meddle):
    for line, (path, spill_folder) in enumerate(scenes, 1):
        outcome = []
        with contextlib.suppress(InUse, swap.SwapConflict, FileNotFoundError):
            interrupted(lambda: spill(path, spill_folder), line, lambda: outcome.extend(meddle(path)))  # noqa: B023
        if not outcome:
            assert line > 50
            return
        if meddle is append:
            append.thread.join()
        where, expected = outcome
        yield line, (where.read_bytes() if os.path.lexists(where) else None) == expected


@pytest.mark.parametrize("meddle", [replace, rename, rename_folder, remove, append])
def test_whatever_the_job_does_in_mid_move_stands(scenes, monkeypatch, meddle):
    monkeypatch.setattr(swap, "GRACE_S", 0)
    assert [line for line, stands in meddle_at_every_line(scenes, meddle) if not stands] == []


@pytest.mark.parametrize("abilities", ["neither"], indirect=True)
@pytest.mark.parametrize("meddle", [replace, rename, rename_folder, remove, append])
def test_without_exchange_only_the_last_instant_relies_on_the_librarys_pause(scenes, abilities, no_other_users, meddle):
    exposed = [line for line, stands in meddle_at_every_line(scenes, meddle) if not stands]
    assert len(exposed) <= (6 if meddle in (replace, remove) else 0), exposed


def test_a_changed_file_drops_out_of_its_batch_alone(scenes, abilities):
    path, spill_folder = next(scenes)
    paths = [path.with_name(f"frame{number}") for number in range(300)]
    for each in paths:
        each.write_bytes(each.name.encode())
    os.utime(path.parent, (5, 5))
    with contextlib.closing(Store.create(str(spill_folder), "abcdef")) as store:
        taken = lease_all(list(map(str, paths)), mount_of(str(path), read_mounts()))
        with contextlib.closing(Batch(store, taken)) as batch:
            batch.copy(lambda count: None)
            paths[7].chmod(0o400)
            batch.swap(pause_writers, lambda count: None)
    assert [each for each in paths if not each.is_symlink()] == [paths[7]] and len(targets(spill_folder)) == 299
    assert all(each.read_bytes() == each.name.encode() for each in paths)
    assert len(names(path.parent)) == 301 and path.parent.stat().st_mtime == 5


def spilled_frames(scenes, count):
    path, spill_folder = next(scenes)
    paths = [path.with_name(f"frame{number}") for number in range(count)]
    for each in paths:
        each.write_bytes(each.name.encode())
    with contextlib.closing(Store.create(str(spill_folder), "abcdef")) as store:
        batch = Batch(store, lease_all(list(map(str, paths))))
        batch.copy(lambda count: None)
        batch.swap(pause_writers, lambda count: None)
    os.utime(path.parent, (5, 5))
    return paths, spill_folder


def test_an_open_file_stays_behind_alone_when_many_come_home(scenes, abilities):
    paths, spill_folder = spilled_frames(scenes, 300)
    with open(paths[7]) as held, subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[held.fileno()]):
        work = restore(paths[0].parent)
    assert work.problems == [f"{paths[7]} stays spilled: it is open"] and work.restored == 299
    assert [each for each in paths if each.is_symlink()] == [paths[7]] and targets(spill_folder) == ["frame7"]
    assert all(each.read_bytes() == each.name.encode() for each in paths)
    assert len(names(paths[0].parent)) == 301 and paths[0].parent.stat().st_mtime == 5


def test_a_write_to_a_file_that_was_copied_early_in_its_batch_comes_home_too(scenes, abilities):
    paths, spill_folder = spilled_frames(scenes, 20)
    written = []

    def write_once_all_are_copied(count):
        if not written and len(list(paths[0].parent.glob("*.part"))) == len(paths):
            written.append(append(paths[0]))

    with contextlib.closing(Restoration()) as work:
        work.add_stores(map(str, spill_folder.iterdir()))
        work.prepare()
        work.bring_all(write_once_all_are_copied)
    append.thread.join()
    assert written and paths[0].read_bytes() == b"frame0 and more"
    assert not any(each.is_symlink() for each in paths[1:])


def in_mid_swap(monkeypatch, path, action):
    """Runs `action` once, when a restore has given the name to the copy but has not yet confirmed that."""
    pending = [action]

    def look_for_users(taken):
        if pending and not path.is_symlink():
            pending.pop()()
        leases.look_for_users(taken)

    monkeypatch.setattr(homecoming, "look_for_users", look_for_users)


def append_now(path):
    with open(path, "ab") as file:
        file.write(b" at home")


def test_ctrl_c_keeps_a_write_to_a_file_that_has_just_come_home(scenes, abilities, monkeypatch):
    paths, _ = spilled_frames(scenes, 20)
    in_mid_swap(monkeypatch, paths[3], lambda: (append_now(paths[3]), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        restore(paths[0].parent)
    assert paths[3].read_bytes() == b"frame3 at home" and len(names(paths[0].parent)) == 21
    assert not any(each.is_symlink() for each in paths)


def test_writes_to_both_the_copy_and_the_target_are_both_kept(scenes, abilities, monkeypatch):
    (path,), _ = spilled_frames(scenes, 1)
    target = path.resolve()
    in_mid_swap(monkeypatch, path, lambda: (append_now(path), append(target)))
    (problem,) = restore(path.parent).problems
    append.thread.join()
    (spare,) = path.parent.glob(".elbowroom-*")
    assert (path.read_bytes(), spare.read_bytes()) == (b"frame0 and more", b"frame0 at home") and spare.name in problem
    assert restore(path.parent).problems and spare.read_bytes() == b"frame0 at home"


def test_a_late_reader_of_the_target_does_not_send_a_written_file_back(scenes, monkeypatch):
    (path,), _ = spilled_frames(scenes, 1)
    target = path.resolve()

    def write_and_read():
        append_now(path)
        with pytest.raises(BlockingIOError):  # which breaks the lease as a waiting reader does
            os.open(target, os.O_RDONLY | os.O_NONBLOCK)

    in_mid_swap(monkeypatch, path, write_and_read)
    assert restore(path.parent).problems == []
    assert not path.is_symlink() and path.read_bytes() == b"frame0 at home"


def test_a_target_that_was_written_after_its_copy_came_home_stays(scenes, monkeypatch):
    (path,), _ = spilled_frames(scenes, 1)
    target = path.resolve()
    os.utime(target, (7, 7))
    monkeypatch.setattr(homecoming, "sync_path", lambda folder: append_now(target))
    assert [file.target for file in restore(path.parent).kept] == [str(target)]
    assert target.read_bytes() == b"frame0 at home"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
def test_a_kill_at_any_line_of_restoring_many_loses_nothing(scenes, no_other_users):
    for line in itertools.count(1):
        paths, spill_folder = spilled_frames(scenes, 16)
        was_killed = killed(lambda: restore(paths[0].parent), line)  # noqa: B023
        assert all(each.read_bytes() == each.name.encode() for each in paths), line
        work = restore(paths[0].parent, spill_folder)
        assert all(not each.is_symlink() and each.read_bytes() == each.name.encode() for each in paths), line
        assert (len(names(paths[0].parent)), names(spill_folder), work.problems) == (17, [], []), line
        if not was_killed:
            break
    assert line > 50


def test_the_folders_time_is_kept_unless_the_job_changed_the_folder(scenes, abilities, monkeypatch):
    path, spill_folder = next(scenes)
    spill(path, spill_folder)
    assert path.is_symlink() and path.parent.stat().st_mtime == 5
    path, spill_folder = next(scenes)
    monkeypatch.setattr(
        swap.time, "sleep", lambda seconds: path.parent.joinpath(f"made{len(names(path.parent))}").touch()
    )
    spill(path, spill_folder)
    assert path.is_symlink() and path.parent.stat().st_mtime > 1e9


@pytest.mark.parametrize("use", ["os.open(path, os.O_RDONLY)", "map_only(path)"])
def test_a_file_in_use_by_another_process_cannot_be_leased(scenes, abilities, use):
    source = f"""
import ctypes, os, sys
def map_only(path):
    fd = os.open(path, os.O_RDONLY)
    ctypes.CDLL(None).mmap(None, ctypes.c_long(4096), {mmap.PROT_READ}, {mmap.MAP_SHARED}, fd, ctypes.c_long(0))
    os.close(fd)
path = sys.argv[1]; {use}; print(flush=True); sys.stdin.read()
"""
    path, _ = next(scenes)
    with subprocess.Popen([sys.executable, "-c", source, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        with pytest.raises(InUse):
            FileLease(str(path))
    FileLease(str(path)).close()


def test_a_file_added_at_the_last_moment_saves_its_checkpoint(scenes):
    path, _ = next(scenes)
    roots = [str(path.parent)]
    with pytest.raises(InUse):
        delete_tree(roots, list_tree(roots), pause_writers, path.with_name("notes").touch)
    assert names(path.parent) == ["model.pt", "notes"]


def test_a_copy_that_does_not_fit_is_removed(scenes, mounts):
    path, _ = next(scenes)
    path.write_bytes(bytes(3 << 20))
    with pytest.raises(OSError, match="No space"):
        spill(path, small := mounts.tmpfs("1m"))
    assert path.stat().st_size == 3 << 20 and not path.is_symlink() and names(small) == []


def test_holes_stay_holes_and_memory_stays_small(scenes):
    path, spill_folder = next(scenes)
    with open(path, "r+b") as file:
        file.seek(1 << 30)
        file.write(bytes(20 << 20) + b"end")
        file.truncate(2 << 30)
    tracemalloc.start()
    spill(path, spill_folder)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert targets(spill_folder) == ["model.pt"] and peak_bytes < 2 << 20
    assert path.stat().st_size == 2 << 30 and path.stat().st_blocks * 512 < 21 << 20
    with open(path, "rb") as file:
        assert file.read(len(DATA)) == DATA and os.pread(file.fileno(), 4, (1 << 30) + (20 << 20)) == b"end\0"


def test_a_private_folder_stays_private(scenes):
    path, spill_folder = next(scenes)
    path.parent.chmod(0o700)
    spill(path, spill_folder)
    assert path.resolve().parent.stat().st_mode & 0o077 == 0
