"""`elbowroom restore`."""

import contextlib
import json
import os
import pty
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elbowroom.errors import ElbowroomError
from elbowroom.fileops.restore_all import Restoration
from support.jobs import ELBOWROOM
from support.spilling import is_whole, job, links, names, targets

SAMPLE = Path(__file__).parent.parent / "samples" / "manifest-1.jsonl"


@pytest.fixture
def spilled(elbowroom, disk, away):
    assert (
        elbowroom(
            "run", "--name", "exp", "--spill", away, *job("saves(range(6), 'out/model.{}.pth')"), cwd=disk
        ).returncode
        == 0
    )
    assert len(links(disk)) == 3


@pytest.fixture
def roomy(spilled, mounts, disk):
    mounts.mount(["-o", "remount,size=32m"], at=disk)


def is_home(folder):
    return (
        not links(folder) and all(is_whole(folder / f"model.{n}.pth", n) for n in range(6)) and len(names(folder)) == 6
    )


def test_checks_for_room_first(elbowroom, spilled, disk):
    restore = elbowroom("restore")
    assert restore.returncode == 1 and "6.0 MB is needed" in restore.stderr and len(links(disk)) == 3, restore


MANY = "[save(f'frames/{number}', number, 12_000) for number in range(150)]; save('filler', 0, 2_000_000)"


def test_asks_only_for_the_room_that_small_files_take(elbowroom, mounts, away):
    disk = mounts.tmpfs("2m")
    assert elbowroom("run", "--spill", away, *job(MANY), cwd=disk).returncode == 0 and len(links(disk)) > 100
    mounts.mount(["-o", f"remount,size={150 * 12_288 + 2_002_944 + 20_480}"], at=disk)
    restore = elbowroom("restore")
    assert restore.returncode == 0 and links(disk) == [], restore


@pytest.mark.parametrize("end", ["os.remove('filler')", "pass"])
def test_many_files_get_a_summary(elbowroom, mounts, end):
    disk, memory = mounts.tmpfs("2m"), mounts.tmpfs("8m")
    run = elbowroom("run", "--spill", memory, *job(f"{MANY}; {end}"), cwd=disk)
    assert run.returncode == 0 and len(run.stderr.splitlines()) < 45, run
    if end == "pass":
        shutil.rmtree(disk / "frames")
        assert " more\n" in run.stderr and len(elbowroom("restore").stdout.splitlines()) < 30
    else:
        assert " more files (" in run.stderr and links(disk) == []


@pytest.mark.parametrize("source", ["run", "output folder", "spill folder", "renamed folder"])
def test_brings_everything_home_and_can_be_repeated(elbowroom, roomy, disk, away, home, source):
    out = (disk / "out").rename(disk / "new") if source == "renamed folder" else disk / "out"
    if source != "run":
        shutil.rmtree(home)
    os.utime(out, (5, 5))
    argument = {"run": "exp", "spill folder": away}.get(source, out)
    restore = elbowroom("restore", argument)
    assert restore.returncode == 0 and "brought 3 files (6.0 MB) home" in restore.stdout, restore
    assert is_home(out) and out.stat().st_mtime == 5 and names(away) == []
    again = elbowroom("restore", argument)
    assert again.returncode == 0 and "no spilled file" in again.stdout


def test_an_output_folder_named_like_a_store_is_none(elbowroom, mounts, disk, away):
    source = "saves(range(6), 'elbowroom-test/out/model.{}.pth')"
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0 and "3 files (6.0 MB) of this run now live" in run.stderr and "kept" not in run.stderr, (
        run
    )
    mounts.mount(["-o", "remount,size=32m"], at=disk)
    assert elbowroom("restore").returncode == 0 and is_home(disk / "elbowroom-test/out")


def test_small_files_come_home_to_a_disk_that_cannot_hold_them_and_their_links_at_once(elbowroom, mounts, away):
    disk, far = mounts.tmpfs("2m"), away / ("long" * 40)  # each link takes a page
    source = MANY.replace("2_000_000", "1_400_000") + "; os.remove('filler')"
    assert elbowroom("run", "--spill", far, *job(source), cwd=disk).returncode == 0 and len(links(disk)) > 100
    mounts.mount(["-o", f"remount,size={150 * 12_288 + 20_480}"], at=disk)
    restore = elbowroom("restore")
    assert restore.returncode == 0 and links(disk) == [], restore
    assert all(is_whole(disk / f"frames/{number}", number, 12_000) for number in range(150))


def test_a_copy_of_the_folder_does_not_take_the_originals_data(elbowroom, roomy, disk, tmp_path):
    shutil.copytree(disk / "out", tmp_path / "copy", symlinks=True)
    shutil.copytree(disk / "out", tmp_path / "other", symlinks=True)
    assert elbowroom("restore", tmp_path / "copy").returncode == 0 and is_home(tmp_path / "copy")
    restore = elbowroom("restore")
    assert is_home(disk / "out") and "kept in the spill folder" in restore.stdout
    assert is_whole(tmp_path / "other/model.0.pth", 0)


def test_a_newer_file_under_the_name_is_left_alone(elbowroom, roomy, disk, away):
    (disk / "out/model.0.pth").unlink()
    (disk / "out/model.0.pth").write_text("newer")
    restore = elbowroom("restore")
    assert (disk / "out/model.0.pth").read_text() == "newer"
    assert targets(away) == ["model.0.pth"] and "model.0.pth (2.0 MB" in restore.stdout


def test_a_rerun_with_the_same_bytes_does_not_cost_a_moved_link_its_data(elbowroom, roomy, disk, tmp_path):
    os.utime(disk / "out/model.0.pth", (5, 5))
    shutil.move(disk / "out/model.0.pth", tmp_path)
    shutil.copyfile(tmp_path / "model.0.pth", disk / "out/model.0.pth")
    assert elbowroom("restore").returncode == 0 and is_whole(tmp_path / "model.0.pth", 0)


@pytest.mark.parametrize("what", ["out", "out/model.0.pth"])
def test_a_link_moved_in_mid_restore_keeps_its_target(roomy, disk, what):
    def move(count):
        if (disk / what).exists():
            (disk / what).rename(disk / "moved")

    with contextlib.closing(Restoration()) as work:
        work.add_folder(str(disk))
        work.prepare()
        work.bring_all(move)
    assert work.problems
    assert all(is_whole(disk / f"out/model.{n}.pth".replace(what, "moved"), n) for n in range(6))


def test_an_open_file_stays_spilled(elbowroom, roomy, disk):
    with open(disk / "out/model.1.pth", "ab"):
        restore = elbowroom("restore")
    assert restore.returncode == 1 and "it is open" in restore.stderr and links(disk) == ["out/model.1.pth"]


def test_a_missing_spill_folder_is_named(elbowroom, roomy, disk, away):
    away.rename(away.with_name("unmounted"))
    for source in ("exp", disk):
        restore = elbowroom("restore", source)
        assert restore.returncode == 1 and "is it mounted?" in restore.stderr and len(links(disk)) == 3


def test_a_live_run_is_refused(elbowroom, disk, away):
    elbowroom.start("run", "--spill", away, *job("saves(range(4)); time.sleep(99)"), cwd=disk).expect("moved")
    for source in ([], [disk], [away]):
        restore = elbowroom("restore", *source)
        assert restore.returncode == 1 and "running" in restore.stderr, restore


def test_shows_a_bar_on_a_terminal(elbowroom, roomy):
    ours, theirs = pty.openpty()
    assert elbowroom("restore", stdout=theirs, env={"TERM": "xterm"}).returncode == 0
    assert "6.0/6.0 MB" in os.read(ours, 1 << 16).decode()


def test_a_name_covers_all_its_attempts(elbowroom, spilled, mounts, disk, away):
    again = elbowroom("run", "--name", "exp", "--spill", away, *job("saves([6], 'next/model.{}.pth')"), cwd=disk)
    assert again.returncode == 0 and len(links(disk)) == 4, again
    mounts.mount(["-o", "remount,size=32m"], at=disk)
    restore = elbowroom("restore", "exp")
    assert restore.returncode == 0 and "brought 4 files" in restore.stdout and names(away) == links(disk) == [], restore


def test_works_inside_a_guarded_job(elbowroom, roomy, disk):
    run = elbowroom("run", "--", *ELBOWROOM, "restore", disk)
    assert "brought 3 files" in run.stdout and is_home(disk / "out"), run


def test_hard_links_come_home_as_hard_links(elbowroom, roomy, disk, away):
    assert elbowroom("run", "--", "ln", disk / "out/model.0.pth", disk / "out/last.pth").returncode == 0
    assert elbowroom("restore", disk).returncode == 0 and links(disk) == []
    assert os.path.samefile(disk / "out/model.0.pth", disk / "out/last.pth") and is_whole(disk / "out/last.pth", 0)


def test_a_hard_link_that_no_record_knows_keeps_its_data(elbowroom, roomy, disk):
    assert elbowroom("run", "--", "ln", disk / "out/model.0.pth", disk / "twin").returncode == 0
    assert elbowroom("restore", "exp").returncode == 0 and is_home(disk / "out") and is_whole(disk / "twin", 0)


def answering(elbowroom, answer, *arguments):
    ours, theirs = pty.openpty()
    os.write(ours, answer.encode() + b"\n")
    restore = elbowroom("restore", *arguments, stdin=theirs, stdout=theirs)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        return restore, terminal.read(1 << 16).decode()


@pytest.mark.parametrize("source", ["run", "output folder", "spill folder"])
def test_what_a_clean_up_left_is_named_and_goes_only_on_the_users_word(elbowroom, spilled, disk, away, source):
    shutil.rmtree(disk / "out")
    argument = {"run": "exp", "output folder": disk, "spill folder": away}[source]
    assert "3 files (6.0 MB) kept in the spill folder" in elbowroom("restore", argument).stdout
    assert answering(elbowroom, "", argument)[0].returncode == 0 and len(targets(away)) == 3
    restore, shown = answering(elbowroom, "y", argument)
    assert restore.returncode == 0 and "deleted 3 files (6.0 MB)" in shown and names(away) == [], restore


def test_what_was_left_can_go_while_the_rest_does_not_fit(elbowroom, spilled, disk, away):
    (disk / "out/model.0.pth").unlink()
    restore, _ = answering(elbowroom, "y")
    assert "4.0 MB is needed" in restore.stderr and targets(away) == ["model.1.pth", "model.2.pth"], restore


def test_a_yes_spares_a_file_whose_link_only_moved(elbowroom, spilled, disk):
    (disk / "out").rename(disk / "best")
    restore, _ = answering(elbowroom, "y")
    assert restore.returncode == 1 and "best/model.0.pth leads to it" in restore.stderr, restore
    assert all(is_whole(disk / f"best/model.{n}.pth", n) for n in range(6))


def test_an_unknown_run_is_a_clear_error(elbowroom):
    restore = elbowroom("restore", "nonesuch")
    assert restore.returncode == 1 and "restore OUTPUT_DIR" in restore.stderr


def store_from(text, tmp_path):
    store, out = tmp_path / "away/elbowroom-7f3a2b-0c1d", tmp_path / "out"
    (store / "1-out").mkdir(parents=True)
    out.mkdir()
    (store / "manifest.jsonl").write_text(text.replace("/data/out", str(out)))
    for name in ("model.1.pth", "model.2.pth", "model.4.pth"):
        (store / "1-out" / name).write_text(name)
    (out / "model.1.pth").symlink_to(store / "1-out/model.1.pth")
    return store, out


def test_the_first_manifest_format_still_opens(elbowroom, tmp_path):
    store, out = store_from(SAMPLE.read_text(), tmp_path)
    assert elbowroom("restore", store.parent).returncode == 0
    assert links(out) == [] and (out / "model.1.pth").read_text() == "model.1.pth"
    assert targets(store.parent) == ["model.2.pth"]  # it was carried; model.4.pth was an unfinished copy


def test_a_damaged_manifest_loses_nothing(elbowroom, tmp_path):
    escape = '{"target": "../../victim", "origin": "/x", "links": []}\n[1]\n{"target": "1-out/mod'
    store, out = store_from(escape, tmp_path)
    (tmp_path / "victim").touch()
    assert elbowroom("restore", tmp_path).returncode == 0
    assert links(out) == [] and (tmp_path / "victim").exists() and len(targets(store.parent)) == 3


def test_a_newer_manifest_is_refused(elbowroom, tmp_path):
    _, out = store_from('{"format": 2}\n', tmp_path)
    assert "upgrade" in elbowroom("restore", out).stderr and links(out) == ["model.1.pth"]


@pytest.mark.parametrize("source", ["run", "spill folder"])
def test_a_lost_manifest_is_named_and_the_output_folder_still_comes_home(elbowroom, roomy, disk, away, source):
    next(away.glob("*/manifest.jsonl")).unlink()
    restore = elbowroom("restore", "exp" if source == "run" else away)
    assert restore.returncode == 1 and "restore OUTPUT_DIR" in restore.stderr, restore
    assert "no spilled file" not in restore.stdout
    assert elbowroom("restore", disk).returncode == 0 and is_home(disk / "out")


@given(st.data())
def test_no_damage_to_a_manifest_raises_or_loses_a_file(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("damage")
    store, out = store_from(SAMPLE.read_text(), folder)
    lines = (store / "manifest.jsonl").read_bytes().splitlines()
    at = data.draw(st.integers(0, len(lines) - 1))
    if data.draw(st.booleans()):
        line = bytearray(lines[at])
        line[data.draw(st.integers(0, 999)) % len(line)] ^= 1 << data.draw(st.integers(0, 7))
    else:
        entry = json.loads(lines[at])
        value = data.draw(st.sampled_from([None, [], [1], {}, "x", "/a\0b", "/\ud800", 1.5]))
        line = json.dumps(entry | {data.draw(st.sampled_from(sorted(entry))): value}).encode()
    (store / "manifest.jsonl").write_bytes(b"\n".join([*lines[:at], line, *lines[at + 1 :]]))
    with contextlib.suppress(ElbowroomError), contextlib.closing(Restoration()) as work:
        work.add_folder(str(out if data.draw(st.booleans()) else store.parent))
        work.prepare()
        work.bring_all(lambda count: None)
    assert (out / "model.1.pth").read_text() == "model.1.pth"
    assert (store / "1-out/model.2.pth").exists()  # its link was carried away
