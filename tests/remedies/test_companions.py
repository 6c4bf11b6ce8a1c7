"""What a spill must not separate, where it must not write, and what it calls a file."""

import contextlib
import os
import sqlite3
import subprocess

import pytest

from elbowroom.fileops.spill_store import Store
from support.spilling import is_whole, job, links, names, targets

DATABASE = """
    import sqlite3
    def make(name, mode="delete"):
        db = sqlite3.connect(name)
        db.execute(f"pragma journal_mode={mode}")
        db.execute("create table t(v, x)")
        db.executemany("insert into t values(0, ?)", [(bytes(2000),)] * 600)
        db.commit()
        db.close()
    def die_in_a_transaction(name):
        db = sqlite3.connect(name)
        db.execute("update t set v=1 where rowid=1")
        db.commit()
        db.execute("pragma cache_size=5")
        db.execute("update t set v=2 where rowid<400")
        os.kill(os.getpid(), 9)
"""


def state_of(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return *db.execute("pragma integrity_check").fetchone(), *db.execute("select count(), sum(v) from t").fetchone()


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_closed_database_stays_and_survives_a_kill(elbowroom, mounts, away, mode):
    disk = mounts.tmpfs("8m")
    source = f"{DATABASE}\n    make('study', '{mode}'); saves(range(5)); die_in_a_transaction('study')"
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert "model.0.pth" in links(disk) and "study" not in links(disk), run
    assert state_of(disk / "study") == ("ok", 600, 1)


def test_a_database_that_moved_while_empty_is_refused_rather_than_misread(elbowroom, mounts, away, tmp_path):
    disk = mounts.tmpfs("4m")
    (disk / "other").write_bytes(bytes(3 << 20))
    source = f"""{DATABASE}
    make(sys.argv[1])
    with open("other", "ab", 0) as other:
        other.write(bytes(os.statvfs(".").f_bavail * 4096))
    shutil.copyfile(sys.argv[1], "study")
    os.remove("other")
    die_in_a_transaction("study")
    """
    run = elbowroom("run", "--spill", away, *job(source, tmp_path / "source"), cwd=disk)
    assert links(disk) == ["study"], run
    with pytest.raises(sqlite3.OperationalError, match="unable to open"):
        state_of(disk / "study")
    assert elbowroom("restore").returncode == 0 and names(away) == []
    assert state_of(disk / "study") == ("ok", 600, 1)


def test_restore_does_not_part_a_database_from_a_journal_in_the_store(elbowroom, away, tmp_path):
    """As an earlier release spilled it."""
    with contextlib.closing(Store.create(str(away), "abcdef")) as store:
        file = store.begin(str(tmp_path / "study"))
        store.note_whole([file])
        os.symlink(file.target, file.origin)
        elbowroom.spawn(job(f"{DATABASE}\n    make('study'); die_in_a_transaction('study')")[1:]).wait()
    restore = elbowroom("restore", away)
    assert restore.returncode == 1 and "has to be applied first" in restore.stderr, restore
    assert state_of(tmp_path / "study") == ("ok", 600, 1)
    assert elbowroom("restore", away).returncode == 0 and not (tmp_path / "study").is_symlink()


def test_programs_and_their_parts_stay(elbowroom, disk, away):
    source = """
        shutil.copy("/bin/cat", "tool")
        for name in ("train.py", "model.onnx.data", "random.db"):
            save(name, 0, 1 << 20)
        saves(range(4))
    """
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0 and links(disk) == ["model.0.pth", "model.1.pth", "random.db"], run


@pytest.mark.parametrize("below", ["", "spill"])
@pytest.mark.parametrize(
    "then", ["saves(range(5))", "import tempfile; tempfile.TemporaryFile(dir='.').write(bytes(9 << 20))"]
)
def test_nothing_goes_under_the_mount_point_of_a_disk_that_has_gone(elbowroom, mounts, disk, tmp_path, below, then):
    (tmp_path / "big" / below).mkdir(parents=True)
    big = mounts.tmpfs("32m", at=tmp_path / "big")
    source = f"print('ready', flush=True); wait_for(sys.argv[1]); {then}"
    run = elbowroom.start("run", "--wait", "0", "--spill", big / below, *job(source, tmp_path / "go"), cwd=disk)
    run.expect("ready")
    subprocess.run(["umount", "--lazy", big], check=True)
    (tmp_path / "go").touch()
    assert run.wait().returncode == 1 and "no longer mounted" in run.stderr and names(big / below) == [], run


def test_a_disk_that_fstab_lists_has_to_be_mounted(elbowroom, mounts, tmp_path):
    (big := tmp_path / "big disk").mkdir()
    (tmp_path / "upper").mkdir()
    escaped = str(big).replace(" ", r"\040")
    (tmp_path / "upper/fstab").write_text(f"# disks\n\n/dev/sdz1 {escaped} ext4 nofail 0 2\n")
    mounts.mount(["-t", "overlay", "-o", f"lowerdir={tmp_path}/upper:/etc", "none"], at="/etc")
    run = elbowroom("run", "--spill", big / "spill", "--", "true")
    assert run.returncode == 2 and "is not mounted" in run.stderr and names(big) == [], run
    mounts.tmpfs("1m", at=big)
    assert elbowroom("run", "--spill", big / "spill", "--", "true").returncode == 0


def test_the_only_copy_of_a_finished_file_has_no_temporary_name(elbowroom, disk, away):
    source = """
        for seed, name in enumerate(["set.incomplete/blob.incomplete", "tmp-1/.tmpAb3", "out/model.pt.part"]):
            save(name, seed, 8_000_000)
            os.rename(name, f"done{seed}")
    """
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0 and targets(away) == ["Ab3", "blob", "model.pt"], run
    assert not list(away.rglob("*incomplete*")) and all(is_whole(disk / f"done{n}", n, 8_000_000) for n in range(3))
