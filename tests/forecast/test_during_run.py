"""Forecasts from a real supervisor, on real small disks."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from elbowroom.forecast.history import History
from elbowroom.forecast.projection import project
from elbowroom.journal.reader import read_journal
from forecast.simulation import replay
from support.cramped import fill
from support.jobs import python, wait_until

TRAINERS = Path(__file__).parent / "trainers.py"
RECORDED = sorted((Path(__file__).parent / "recorded").glob("*.jsonl"))
MIB = 1 << 20

# Waits for the test after each save that it is told to.
SAVER = """
    import os, sys, time
    folder, count, keep = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    for n in range(1, count + 1):
        time.sleep(0.5)
        with open(f"{folder}/model.{n}.pth", "wb") as file:
            file.write(bytes([0, 0, 0, n]) * (1 << 18))  # floats that grow from save to save
        if n > keep:
            os.remove(f"{folder}/model.{n - keep}.pth")
    print("saved", flush=True)
    while len(sys.argv) > 4 and not os.path.exists("go"):
        time.sleep(0.01)
"""


def test_the_third_save_brings_one_warning_and_the_job_goes_on(elbowroom, mounts, tmp_path):
    disk = mounts.tmpfs("7680k")
    job = elbowroom.start("run", "--", *python(SAVER, disk, 3, 99, "wait"))
    job.expect(f"elbowroom: room for 4 more checkpoints: {disk} fills in about").expect("--spill DIR or --keep N")
    (found,) = [found for found in project(History(elbowroom.journal().records)) if found.mount == str(disk)]
    assert found.saves_left == 4
    (tmp_path / "go").touch()
    assert job.wait().returncode == 0
    (record,) = elbowroom.journal().all("forecast")
    assert (record["mount"], record["saves_left"]) == (str(disk), 4)
    assert [f"elbowroom: {line}" for line in record["text"].split("\n")] == job.stderr.splitlines()


@pytest.mark.parametrize(("flag", "advice"), [("--keep", "--keep deletes the oldest"), ("--spill", "--spill moves")])
def test_the_advice_fits_the_flags(elbowroom, mounts, tmp_path, flag, advice):
    value = 2 if flag == "--keep" else tmp_path
    job = elbowroom.start("run", flag, value, "--", *python(SAVER, mounts.tmpfs("7m"), 3, 99, "wait")).expect(advice)
    assert "elbowroom room" not in job.stderr


def test_the_advice_does_not_promise_what_keep_has_refused(elbowroom, mounts):
    disk = mounts.tmpfs("7m")
    (disk / "CACHEDIR.TAG").touch()
    job = elbowroom.start("run", "--keep", 1, "--", *python(SAVER, disk, 3, 99, "wait"))
    job.expect("--keep leaves").expect("make room before then")
    assert "--keep deletes" not in job.stderr and "--keep N" not in job.stderr


def test_keep_is_not_advised_where_it_would_refuse(elbowroom, mounts):
    disk = mounts.tmpfs("7m")
    (disk / "CACHEDIR.TAG").touch()
    job = elbowroom.start("run", "--", *python(SAVER, disk, 3, 99, "wait")).expect("--spill DIR")
    assert "--keep" not in job.stderr


def test_slurms_end_time_gives_the_shortfall(elbowroom, mounts):
    env = {"SLURM_JOB_ID": 1, "SLURM_JOB_END_TIME": int(time.time()) + 3600}
    job = elbowroom.start("run", "--", *python(SAVER, mounts.tmpfs("7m"), 3, 99, "wait"), env=env)
    job.expect("GB more to reach its time limit")


def test_rotation_on_a_tight_disk_is_silent(elbowroom, mounts):
    job = elbowroom("run", "--", *python(SAVER, mounts.tmpfs("3584k"), 6, 2))
    assert (job.returncode, job.stderr) == (0, "")


def test_a_neighbour_that_takes_the_room_is_noticed_between_saves(elbowroom, mounts):
    disk = mounts.tmpfs("99m")
    job = elbowroom.start("run", "--", *python(SAVER, disk, 3, 99, "wait")).expect("saved")
    wait_until(lambda: len(elbowroom.journal().all("save")) == 3)
    fill(disk, leave=MIB // 2)
    job.expect("the next checkpoint will not fit")


def test_a_real_short_run_sizes_the_whole(elbowroom, mounts):
    elbowroom("run", "--", *python(SAVER, disk := mounts.tmpfs("20m"), 4, 99))
    answer = elbowroom("plan", "--saves", 30, "--json")
    (need,) = [need for need in json.loads(answer.stdout)["needs"] if need["mount"] == str(disk)]
    assert (answer.returncode, need["need_bytes"], need["available_bytes"]) == (1, 30 * MIB, 20 * MIB)
    (disk / "model.1.pth").unlink()
    (disk / "neighbour").write_bytes(bytes(5 * MIB))
    needs = json.loads(elbowroom("plan", "--saves", 30, "--json").stdout)["needs"]
    assert [need["available_bytes"] for need in needs if need["mount"] == str(disk)] == [15 * MIB]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_trainer_reveals_its_length(elbowroom, mounts, framework):
    disk = mounts.tmpfs("22m")
    job = elbowroom("run", "--wait", "0", "--", sys.executable, TRAINERS, framework, disk, 12)
    journal = elbowroom.journal()
    saves, (warning,) = journal.all("save"), journal.all("forecast")
    assert (job.returncode, len(saves)) == (1, 7)
    assert sum(save["t"] <= warning["t"] for save in saves) + warning["saves_left"] == 7
    assert warning["short_bytes"] == pytest.approx(12 * saves[0]["bytes"] - 22 * MIB, rel=0.03)
    assert journal.last("checkpoint")["path"] == saves[-1]["path"]


@pytest.mark.slow
def test_a_trainer_that_rotates_earlier_checkpoints_needs_no_room_for_its_own(elbowroom, mounts):
    disk = mounts.tmpfs("13m")
    for step in (91, 92, 93):
        (disk / f"checkpoint-{step}").mkdir()
        (disk / f"checkpoint-{step}" / "optimizer.pt").write_bytes(bytes(3_020_000))
        os.utime(disk / f"checkpoint-{step}", (0, step * 100))
    job = elbowroom("run", "--", sys.executable, TRAINERS, "transformers", disk, 5, 3)
    assert job.returncode == 0
    assert "elbowroom:" not in job.stderr


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_recorded_runs_are_foreseen(path):
    journal = read_journal(path)
    guesses = [found.trend.main.done + found.saves_left for _, due in replay(journal.records) for found in due]
    done = max(save["number"] for save in journal.all("save"))
    assert guesses == ([done] if journal.all("failure") else [])
