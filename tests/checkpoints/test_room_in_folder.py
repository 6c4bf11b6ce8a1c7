"""`elbowroom room DIR`."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

from elbowroom.cli import main
from elbowroom.fileops.restore_all import Restoration
from elbowroom.fileops.spill_store import Store
from support.cramped import fill
from support.jobs import python
from support.saves import aged, contents, died_in_optimizer, make, torch_file, trainer_saves

PAUSE = "import time; print('going', flush=True); time.sleep(600)"


def steps(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("checkpoint-*"))


@pytest.fixture
def out(tmp_path):
    return trainer_saves(tmp_path / "out", [5, 10, 15, 20])


@pytest.mark.parametrize("kind", ["tmpfs", "ext4", "xfs"])
def test_keep_and_thin_with_zero_bytes_free(elbowroom, mounts, kind):
    disk = mounts.xfs() if kind == "xfs" else getattr(mounts, kind)("8m")
    out = trainer_saves(disk / "out", [5, 10, 15, 20], best=5)
    died_in_optimizer(out, 25)
    before, age = contents(out), (out / "checkpoint-15").stat().st_mtime_ns
    fill(disk)
    job = elbowroom("room", out, "--keep", "2", "--thin", "1", "--yes")
    assert job.returncode == 0 and "BROKEN: optimizer.pt" in job.stdout, job
    gone = ("checkpoint-10/", "checkpoint-25/", "checkpoint-15/optimizer.pt")
    assert contents(out) == {name: data for name, data in before.items() if not name.startswith(gone)}
    assert (out / "checkpoint-15").stat().st_mtime_ns == age  # the Trainer rotates by it


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_spill_with_zero_bytes_free_and_back(elbowroom, mounts, tmp_path, kind):
    out = trainer_saves(getattr(mounts, kind)("8m") / "out", [5, 10, 15])
    (out / "predictions.npy").write_bytes(os.urandom(2 << 20))
    before, filler, away = contents(out), fill(out.parent), tmp_path / ("a long name " * 12)
    job = elbowroom("room", out, "--spill", away, "--keep", "1", "--yes")
    assert job.returncode == 0 and contents(out) == before, job
    links = [path for path in out.rglob("*") if path.is_symlink()]
    assert len(links) == 5 and all(os.readlink(link).startswith(str(away)) for link in links)
    filler.unlink()
    assert elbowroom("restore", out).returncode == 0
    assert contents(out) == before and not list(away.iterdir())


def test_a_spilled_save_takes_its_targets_along_unless_it_is_a_copy(elbowroom, mounts, tmp_path):
    out, away = trainer_saves(mounts.tmpfs("8m") / "out", [5, 10]), tmp_path / "away"
    elbowroom("room", out, "--spill", away, "--yes")
    copy = shutil.copytree(out, out.parent / "copy", symlinks=True)
    elbowroom("room", copy, "--keep", "1", "--yes")
    assert steps(copy) == [10] and (out / "checkpoint-5" / "optimizer.pt").exists()
    elbowroom("room", out, "--keep", "1", "--yes")
    assert steps(out) == [10] and not list(away.iterdir())


@pytest.mark.parametrize(("copying", "name"), [("cp -a", "out/best/kept"), ("cp -a", "kept"), ("ln", "far/kept")])
def test_a_spilled_file_that_has_got_another_name_outlasts_its_save(elbowroom, mounts, tmp_path, copying, name):
    out = trainer_saves(mounts.tmpfs("8m") / "out", [5, 10])
    original, other = out / "checkpoint-5" / "optimizer.pt", out.parent / name
    before = original.read_bytes()
    elbowroom("room", out, "--spill", tmp_path / "away", "--yes")
    other.parent.mkdir(exist_ok=True)
    subprocess.run([*copying.split(), original, other], check=True)
    job = elbowroom("room", out, "--keep", "1", "--yes")
    assert other.is_symlink() and steps(out) == [10] and other.read_bytes() == before, job


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("best.json", '{"step": 10, "loss": 0.5}'),
        ("best_model.txt", "epoch: 10"),
        ("results.json", '{"step": 5, "best": {"loss": 0.5, "step": 10}}'),
    ],
)
def test_a_note_of_the_best_step_spares_that_save(out, name, text):
    (out / name).write_text(text)
    assert main(["room", str(out), "--keep", "1", "--yes"]) == 0 and steps(out) == [10, 20]


def test_inside_a_guarded_job_spilled_saves_are_known_as_such(elbowroom, mounts, tmp_path):
    out, away = trainer_saves(mounts.tmpfs("8m") / "out", [5, 10]), tmp_path / "away"
    elbowroom("room", out, "--spill", away, "--yes")
    inside = ["run", "--", sys.executable, "-m", "elbowroom"]
    assert "spilled" in elbowroom(*inside, "checkpoints", out).stdout
    job = elbowroom(*inside, "room", out, "--keep", "1", "--yes")
    assert steps(out) == [10] and not list(away.iterdir()), job


@pytest.fixture
def asking(elbowroom, out):
    """`room out --keep 1` at a terminal, waiting for the answer. Call it with that."""
    keyboard, terminal = os.openpty()
    job = elbowroom.start("room", "out", "--keep", "1", stdin=terminal).expect("go ahead?")
    assert "delete  out/checkpoint-5" in job.stdout and len(steps(out)) == 4
    yield lambda answer: os.write(keyboard, answer) and job.wait()
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(("answer", "left"), [(b"\4", 4), (b"\n", 4), (b"\xff\n", 4), (b"Y\n", 1)])
def test_it_asks_first(asking, out, answer, left):
    job = asking(answer)
    assert (len(steps(out)), job.returncode) == (left, int(left == 4)) and "Traceback" not in job.stderr


def test_without_a_terminal_it_only_shows_the_plan(elbowroom, out):
    job = elbowroom.start("room", "out", "--keep", "1", stdin=subprocess.PIPE)
    job.process.communicate(b"y\n")
    assert "delete  out/checkpoint-5" in job.stdout and "add --yes" in job.stderr
    assert (len(steps(out)), job.returncode) == (4, 1)


@pytest.mark.parametrize("change", ["damage", "link", "job", "rewrite"])
def test_what_happens_during_the_question_counts(asking, elbowroom, out, change):
    if change == "damage":
        os.truncate(out / "checkpoint-20" / "model.safetensors", 1000)
    elif change == "link":
        (out / "best").symlink_to("checkpoint-5")
    elif change == "job":
        elbowroom.spawn(python("log = open('out/events', 'w'); " + PAUSE)).expect("going")
    else:
        (out / "checkpoint-5" / "notes.txt").write_text("the one for the paper")
    assert asking(b"y\n").returncode == 1
    assert steps(out) == ([5, 20] if change == "rewrite" else [5, 10, 15, 20])


def test_linked_open_and_mapped_saves_stay(elbowroom, out, tmp_path):
    trainer_saves(out, [1, 2, 3, 4])
    (deep := out / "paper" / "figure" / "models").mkdir(parents=True)
    (deep / "a").symlink_to("../../../checkpoint-1/model.safetensors")
    (out / "chosen").symlink_to("checkpoint-2")
    os.link(out / "checkpoint-3" / "optimizer.pt", tmp_path / "export")
    shutil.move(out / "checkpoint-4", tmp_path / "moved")
    (out / "checkpoint-4").symlink_to(tmp_path / "moved")
    source = """
        import ctypes, os
        file = open("out/checkpoint-5/optimizer.pt", "rb")
        fd = os.open("out/checkpoint-10/optimizer.pt", os.O_RDONLY)
        ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), 1, 1, fd, ctypes.c_long(0))
        os.close(fd)
    """
    elbowroom.spawn(python(textwrap.dedent(source) + PAUSE)).expect("going")
    job = elbowroom("room", "out", "--keep", "1", "--thin", "1", "--yes")
    for words in ("models/a links to it", "out/chosen links to it", "hard links", "has optimizer.pt open"):
        assert words in job.stdout, job
    assert "checkpoint-10: it is open" in job.stderr and (job.returncode, steps(out)) == (1, [1, 2, 3, 4, 5, 10, 20])
    assert all((save / "optimizer.pt").exists() for save in out.glob("checkpoint-*"))


def test_spill_folders_other_filesystems_and_kept_copies_stay(elbowroom, mounts, tmp_path):
    home, scratch = mounts.tmpfs("8m"), mounts.tmpfs("8m")
    out = trainer_saves(home / "out", [5, 10, 15])
    elbowroom("room", out, "--spill", scratch, "--yes")
    other = trainer_saves(mounts.tmpfs("4m", at=scratch / "mounted") / "out", [5, 10])
    rerun = trainer_saves(scratch / "rerun", [10])
    torch_file(died_in_optimizer(rerun, 15) / ".optimizer.pt.elbowroom-previous")
    before = contents(scratch)
    globs = [f"--checkpoints={scratch}/*/*checkpoint-*", f"--checkpoints={other}/*"]
    job = elbowroom("room", scratch, "--keep", "1", "--yes", *globs)
    assert contents(scratch) == before
    assert all(words in job.stdout for words in ("a spill folder", "another filesystem", "only whole version")), job


def test_a_fresh_unfinished_save_may_be_a_job_between_two_files(elbowroom, mounts):
    out = trainer_saves(mounts.tmpfs("4m") / "out", [5, 10])
    make(out / "checkpoint-15", "model.safetensors", "training_args.bin", "optimizer.pt")
    assert "may still be writing" in elbowroom("room", out, "--keep", "1", "--yes").stdout and steps(out) == [10, 15]
    fill(out.parent)  # so that it could not have been finished
    assert elbowroom("room", out, "--keep", "1", "--yes").returncode == 0 and steps(out) == [10]


def killed_at(count, *arguments):
    """Runs the command in a child that is killed just before its nth change to a name. False if it made fewer."""
    if not (pid := os.fork()):
        changes = itertools.count()

        def watch(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir", "os.symlink") and next(changes) == count:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        try:
            os._exit(main(list(map(str, arguments))))
        finally:
            os._exit(70)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def visible(folder):
    return {name: data for name, data in contents(folder).items() if ".elbowroom-" not in name}


def test_a_kill_at_any_step_leaves_no_half_save(tmp_path, capsys):
    for count in itertools.count():
        before = contents(out := trainer_saves(tmp_path / str(count), [5, 10, 15]))
        command = ["room", str(out), "--keep", "2", "--thin", "1", "--yes"]
        if not killed_at(count, *command):
            break
        may_go = [{name for name in before if name.startswith("checkpoint-5/")}, {"checkpoint-10/optimizer.pt"}]
        assert visible(out).items() <= before.items()
        assert before.keys() - visible(out).keys() in (set(), *may_go, set.union(*may_go))
        assert main(command) == 0
        for left in out.rglob(".elbowroom-*"):
            assert f"rm -r {left}" in capsys.readouterr().out
        assert before.keys() - visible(out).keys() == set.union(*may_go)
    assert count > 8


@pytest.mark.parametrize("stone", ["stays", "is gone"])  # as in a new container
@pytest.mark.slow
def test_a_kill_at_any_step_of_a_spill_from_a_full_disk_loses_nothing(mounts, tmp_path, stone):
    disk, detours = mounts.ext4("8m"), 0
    stones = mounts.tmpfs("1m", at="/var/tmp")
    for count in itertools.count():
        out, away = disk / str(count), tmp_path / f"{'a long name ' * 6}{count}"
        for epoch in (1, 2):
            aged(torch_file(out / f"model_epoch{epoch}.pt"), epoch)
        before, filler = contents(out), fill(disk)
        was_killed = killed_at(count, "room", out, "--spill", away, "--yes")
        assert visible(out) == before
        detours += any(path.is_symlink() and path.readlink().suffix == ".via" for path in out.glob("model*"))
        filler.unlink()
        if stone == "is gone":
            for path in stones.iterdir():
                path.unlink()
        if away.exists():
            assert main(["restore", str(away if stone == "is gone" else out)]) == 0
        shutil.rmtree(away, ignore_errors=True)
        assert visible(out) == before and not any(path.is_symlink() for path in out.glob("model*"))
        if not was_killed:
            break
    assert detours


def test_data_is_not_deleted_while_a_moved_link_leads_to_its_lost_intermediate_link(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.pt").write_bytes(b"the only copy")
    with contextlib.closing(Store.create(str(tmp_path), "abcdef")) as store:
        file = store.begin(str(tmp_path / "out" / "model.pt"))
        shutil.move(file.origin, file.target)
        store.note_whole([file])
    os.symlink(tmp_path / "gone" / file.intermediate_name, file.origin)
    (tmp_path / "out").rename(tmp_path / "moved")
    with contextlib.closing(Restoration()) as restoration:
        restoration.add_stores([store.path])
        restoration.sort_out_unlinked()
        assert restoration.deletable() and restoration.delete_kept() == (0, 0)
    assert main(["restore", str(tmp_path)]) == 0
    assert (tmp_path / "moved" / "model.pt").read_bytes() == b"the only copy"


def test_a_broken_save_stays_without_proof_or_a_whole_one(elbowroom, out, tmp_path):
    (weights := out / "checkpoint-20" / "model.safetensors").unlink()
    weights.symlink_to("/not mounted/elbowroom-abcdef-0123/1-checkpoint-20/model.safetensors")
    elbowroom("room", "out", "--keep", "1", "--yes")
    assert steps(out) == [15, 20]
    for step in (5, 10):
        died_in_optimizer(tmp_path / "wrecks", step)
    assert "--keep" not in elbowroom("room", "wrecks", "--thin", "1").stdout  # which would then refuse
    assert "none is proved whole" in elbowroom("room", "wrecks", "--keep", "1", "--yes").stdout
    assert steps(tmp_path / "wrecks") == [5, 10]


def test_what_may_be_results_needs_checkpoints(elbowroom, tmp_path):
    for step in (100, 200, 300):
        aged(torch_file(tmp_path / "ensemble" / f"model_{step}.pt"), step)
    job = elbowroom("room", "ensemble", "--keep", "1", "--yes")
    assert "--checkpoints 'ensemble/model_*.pt'" in job.stdout and len(os.listdir(tmp_path / "ensemble")) == 3
    assert "matches nothing" in elbowroom("room", "ensemble", "--keep", "1", "--checkpoints", "typo*").stderr
    elbowroom("room", "ensemble", "--keep", "1", "--yes", "--checkpoints", "ensemble/model_*.pt")
    assert os.listdir(tmp_path / "ensemble") == ["model_300.pt"]


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_live_job_is_left_alone(elbowroom, out, tmp_path, is_guarded):
    idle = trainer_saves(tmp_path / "idle", [5, 10])
    if is_guarded:
        elbowroom.start("run", "--", *python(PAUSE, "--resume=out/checkpoint-20")).expect("going")
    else:
        elbowroom.spawn(python("log = open('out/events', 'w'); " + PAUSE)).expect("going")
    job = elbowroom("room", "out", "--keep", "1", "--yes")
    assert job.returncode == 1 and "a live job is using out" in job.stderr and len(steps(out)) == 4
    assert elbowroom("room", "idle", "--keep", "1", "--yes").returncode == 0 and steps(idle) == [10]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["out"], "--thin N"),
        (["out", "--thin", "0"], "1 or more"),
        (["out", "--spill", "away"], "same filesystem"),
        (["./absent", "--keep", "1"], "No such file"),
    ],
)
def test_bad_input(elbowroom, out, arguments, words):
    job = elbowroom("room", *arguments, "--yes")
    assert job.returncode and words in job.stderr and job.stderr.count("\n") == 1
