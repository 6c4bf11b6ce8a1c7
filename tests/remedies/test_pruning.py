"""What `--keep` refuses and what it does not, `--thin` and `--checkpoints`, with imitated savers on small disks."""

import os
import re
import shlex

import pytest

from support.saves import orbax_save, torch_file
from support.spilling import SAVE, is_whole, job, links, names

# The names are the Trainer's. A save takes 2.1 MB, of which the model has a third.
TRAINER = """
def trainer(steps, folder="."):
    for step in steps:
        save(f"{folder}/checkpoint-{step}/pytorch_model.bin", step, 700_000)
        save(f"{folder}/checkpoint-{step}/optimizer.pt", step, 1_400_000)
        save(f"{folder}/checkpoint-{step}/scheduler.pt", step, 100)
        with open(f"{folder}/checkpoint-{step}/trainer_state.json", "w") as file:
            file.write("{}")
"""


def guarded(elbowroom, disk, flags, source, *arguments):
    return elbowroom("run", "--wait", "0", *shlex.split(flags), *job(TRAINER + source, *arguments), cwd=disk)


def write_old(disk, *paths):
    """Saves of an earlier run, a minute apart."""
    for order, path in enumerate(paths):
        torch_file(disk / path, SAVE)
        os.utime(disk / path, (1e9 + 60 * order,) * 2)
    return {path: (disk / path).read_bytes() for path in paths}


def is_unchanged(disk, path, old):
    return (disk / path).read_bytes() == old[path]


def with_optimizer(disk):
    return sorted(int(path.parent.name.partition("-")[2]) for path in disk.glob("*/optimizer.pt"))


@pytest.mark.parametrize(
    ("pattern", "after_each"),
    [
        ("model.{}.pth", "load(name)"),
        ("model.{}.pth", "n > 1 and os.remove('last.pth'); os.link(name, 'last.pth')"),
        ("checkpoint{}.pt", "shutil.copyfile(name, sys.argv[1] + '/checkpoint_last.pt')"),
        ("checkpoint-{}/model.pt", "open(f'checkpoint-{n}/latest', 'w').write(f'global_step{n}')"),
        ("resampler_epoch{}.ckpt", "pass"),
    ],
    ids=["own read", "hard link", "copy", "latest inside", "resampler"],
)
def test_habits_of_savers_are_no_reason_to_refuse(elbowroom, disk, tmp_path, pattern, after_each):
    source = f"for n in range(1, 6): save(name := {pattern!r}.format(n), n); {after_each}"
    run = guarded(elbowroom, disk, "--keep 1", source, tmp_path)
    assert run.returncode == 0 and "alone" not in run.stderr, run
    assert all(is_whole(disk / pattern.format(n), n) for n in (3, 4, 5))


def test_saves_that_get_their_number_by_a_hard_link(elbowroom, disk):
    source = """
for n in range(1, 6):
    save("tmp.pth.tar", n)
    os.replace("tmp.pth.tar", "last.pth.tar")
    os.link("last.pth.tar", f"checkpoint-{n}.pth.tar")
"""
    run = guarded(elbowroom, disk, "--keep 1", source)
    assert run.returncode == 0 and names(disk) == [*(f"checkpoint-{n}.pth.tar" for n in (3, 4, 5)), "last.pth.tar"], run


@pytest.mark.parametrize("pattern", ["predictions/step_{}00.pt", "model_{}.pt", "G_{}00.pth"])
def test_a_refusal_comes_by_the_third_save_with_the_command_that_settles_it(elbowroom, disk, tmp_path, pattern):
    source = f"saves([1, 2, 3], P := {pattern!r}); wait_for(sys.argv[1]); saves([4], P)"
    run = elbowroom.start("run", "--keep", "1", *job(source, tmp_path / "go"), cwd=disk).expect("--checkpoints")
    command = shlex.split(re.search(r"elbowroom (room \w+ --checkpoints .*)", run.stderr)[1])
    (tmp_path / "go").touch()
    run.expect("Holding")
    assert is_whole(disk / pattern.format(1), 1) and "deletes the oldest" not in run.stderr
    assert elbowroom(*command).returncode == run.wait().returncode == 0, run
    assert [(disk / pattern.format(n)).exists() for n in range(1, 5)] == [False, True, True, True]


def test_a_series_that_the_job_thins_out_of_order_is_left_alone(elbowroom, disk):
    run = guarded(elbowroom, disk, "--keep 1", "saves([1, 2, 3]); os.remove('model.2.pth'); saves([4, 5])")
    assert run.returncode == 1 and "out of order" in run.stderr and is_whole(disk / "model.1.pth", 1), run


def test_a_save_that_is_cut_short_inside_does_not_count_as_one_that_stays(elbowroom, disk):
    source = """
import zipfile
for n in range(1, 5):
    with zipfile.ZipFile(name := f"epoch_{n}.pth", "w") as archive:
        archive.writestr("data", contents(n))
    if n in (2, 3):
        os.truncate(name, os.path.getsize(name) - 30)
"""
    run = guarded(elbowroom, disk, "--keep 1", source)
    assert run.returncode == 1 and "is cut short" in run.stderr and (disk / "epoch_1.pth").exists(), run


def test_thin_keeps_every_model_and_each_folders_time(elbowroom, disk):
    source = "trainer([1]); os.utime('checkpoint-1', (1, 1)); trainer(range(2, 7))"
    run = guarded(elbowroom, disk, "--thin 1", source)
    assert run.returncode == 0 and with_optimizer(disk) == [5, 6], run
    assert all(is_whole(disk / f"checkpoint-{n}/pytorch_model.bin", n, 700_000) for n in range(1, 7))
    assert (disk / "checkpoint-1").stat().st_mtime == 1
    assert re.findall(r"deleted the optimizer state of checkpoint-(\d)", run.stderr) == list("1234")
    assert run.stderr.index("every model stays") < run.stderr.index("deleted the optimizer state of checkpoint-1 ")


def test_thin_never_goes_below_its_count_and_a_whole_save_is_named_for_resuming(elbowroom, disk):
    run = guarded(elbowroom, disk, "--thin 2", "trainer(range(1, 9))")
    assert run.returncode == 1 and with_optimizer(disk) == [3, 4, 5], run
    assert elbowroom.journal().last("checkpoint")["path"] == str(disk / "checkpoint-4")


@pytest.mark.parametrize("name", ["epoch=0-step=9.ckpt", "last.ckpt"])
def test_thin_says_at_the_first_save_when_it_can_do_nothing(elbowroom, disk, name):
    run = elbowroom.start("run", "--thin", "1", *job(f"save({name!r}, 1); time.sleep(600)"), cwd=disk)
    run.expect("--keep N deletes whole saves")
    assert "every model" not in run.stderr


def test_thin_goes_on_through_orbax_saves(elbowroom, disk, tmp_path):
    for step in range(6):
        orbax_save(tmp_path / "made" / str(step), params=("w", 550_000), opt_state=("0", 1_200_000))
    source = """
for step in range(6):
    shutil.copytree(f"{sys.argv[1]}/{step}", f"{step}.orbax-checkpoint-tmp", copy_function=shutil.copyfile)
    os.rename(f"{step}.orbax-checkpoint-tmp", str(step))
"""
    run = guarded(elbowroom, disk, "--thin 1", source, tmp_path / "made")
    assert run.returncode == 0 and len(list(disk.glob("*/params/d/*"))) == 6, run
    assert sorted(path.parts[-4] for path in disk.glob("*/opt_state/d/*")) == ["3", "4", "5"]


def test_a_job_that_misses_a_thinned_file_is_told_which_flag_took_it(elbowroom, disk):
    run = guarded(elbowroom, disk, "--thin 1", "trainer(range(1, 5)); load('checkpoint-1/optimizer.pt')")
    assert run.returncode == 1 and "which --thin had deleted" in elbowroom.verdict()["summary"], run


def test_the_order_is_spill_thin_keep(elbowroom, mounts, disk):
    run = guarded(elbowroom, disk, f"--keep 1 --thin 1 --spill {mounts.tmpfs('2m')}", "trainer(range(1, 13))")
    actions = [record["action"] for record in elbowroom.journal().all("remedy")]
    assert run.returncode == 0 and actions.index("spill") < actions.index("thin") < actions.index("delete"), run
    assert is_whole(disk / "checkpoint-11/optimizer.pt", 11, 1_400_000)


def test_the_oldest_go_first_whichever_run_made_them(elbowroom, disk):
    old = write_old(disk, "trial_2/model.8.pth", "trial_2/model.9.pth", "trial_1/model.7.pth")
    run = guarded(
        elbowroom, disk, "--keep 1 --checkpoints 'trial_*/model.*.pth'", "saves([1, 2, 3], 'trial_1/model.{}.pth')"
    )
    deleted = [os.path.relpath(record["path"], disk) for record in elbowroom.journal().all("remedy")]
    assert run.returncode == 0 and deleted == ["trial_2/model.8.pth", "trial_1/model.7.pth", "trial_1/model.1.pth"], run
    assert is_unchanged(disk, "trial_2/model.9.pth", old)


@pytest.mark.parametrize("wanted", ["symlink", "hard link", "open", "best"])
def test_named_saves_are_still_spared(elbowroom, disk, wanted):
    old = write_old(disk, "model.1.pth", "model.2.pth", "model.3.pth")
    with open(disk / ("model.1.pth" if wanted == "open" else "model.3.pth"), "rb"):
        if wanted == "symlink":
            (disk / "chosen").symlink_to("model.1.pth")
        elif wanted == "hard link":
            os.link(disk / "model.1.pth", disk / "twin")
        elif wanted == "best":
            (disk / "state.json").write_text('{"best": "model.1.pth"}')
        run = guarded(elbowroom, disk, "--keep 1 --checkpoints 'model.*.pth'", "saves([4])")
    assert run.returncode == 0 and is_unchanged(disk, "model.1.pth", old) and not (disk / "model.2.pth").exists(), run


def test_spill_moves_named_saves_and_no_other_stranger(elbowroom, disk, away):
    old = write_old(disk, "notes.bin", "model.1.pth", "model.2.pth")
    run = guarded(elbowroom, disk, f"--spill {away} --checkpoints 'model.*.pth'", "saves([3])")
    assert run.returncode == 0 and links(disk) == ["model.1.pth"] and is_unchanged(disk, "model.1.pth", old), run


def test_the_notice_tells_where_to_find_saves_from_before(elbowroom, disk):
    write_old(disk, *(f"out/model.{n}.pth" for n in (1, 2, 3)))
    run = elbowroom.start("run", *job("saves([4], 'out/model.{}.pth')"), cwd=disk).expect("elbowroom checkpoints out")
    assert elbowroom("room", "--keep", "2", "--checkpoints", disk / "out/model.*.pth").returncode == 0
    assert run.wait().returncode == 0 and names(disk / "out") == [f"model.{n}.pth" for n in (2, 3, 4)], run


def test_a_save_from_before_in_a_format_without_an_end_does_not_count(elbowroom, disk):
    for n in (1, 2, 3):
        (disk / f"model.{n}.pth").write_bytes(b"raw" * (SAVE // 3))
    run = guarded(elbowroom, disk, "--keep 1 --checkpoints 'model.*.pth'", "saves([4])")
    assert run.returncode == 1 and "none is proved whole" in run.stderr and len(names(disk)) == 4, run


def test_a_copy_that_an_earlier_release_kept_is_never_deleted(elbowroom, disk):
    copy = "step_1/.model.pt.elbowroom-previous"
    old = write_old(disk, "step_1/model.pt", "step_2/model.pt", "step_3/model.pt")
    torch_file(disk / copy, 1000)
    os.utime(disk / copy, (1e9, 1e9))
    run = guarded(elbowroom, disk, "--keep 1 --checkpoints 'step_*'", "saves([4], 'step_{}/model.pt')")
    assert run.returncode == 0 and names(disk) == ["step_1", "step_3", "step_4"], run
    assert (disk / copy).exists() and is_unchanged(disk, "step_1/model.pt", old)
