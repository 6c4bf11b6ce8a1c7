import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from elbowroom.cli import main
from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.forecast.plans import make_plan
from elbowroom.journal.reader import Journal
from forecast.simulation import BEGAN, GB, Scenario, simulate

MB = 10**6


def short_run(scenario, saves=4, *extra, **changes):
    records = simulate(replace(scenario, saves=saves)).records
    return Journal(
        [record | {name: value for name, value in changes.items() if name in record} for record in records]
        + list(extra)
    )


def need_of(plan, resource):
    return next(need for need in plan.needs if need.resource == resource)


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        code = main(["plan", *map(str, arguments)])
        printed = capsys.readouterr()
        return code, json.loads(printed.out) if "--json" in arguments and printed.out else printed.out + printed.err

    return run


def test_many_nodes_are_planned_from_all_their_saves_and_some_of_their_samples(plan, home):
    sample = {"k": "memory", "kind": "cgroup-v2", "limit_bytes": 8 * GB, "anon_bytes": 0, "shmem_bytes": 0}
    sample |= {"used_bytes": GB, "headroom_bytes": 7 * GB, "oom_kills": 0}
    samples = [sample | {"t": BEGAN + second, "peak_bytes": GB + second} for second in range(1200)]
    journals = [short_run(Scenario(room=500), 4, *samples, node=f"n{n}", fstype="nfs") for n in range(10)]
    (home / "runs/wide").mkdir(parents=True)
    for number, journal in enumerate(journals):
        (home / f"runs/wide/{number}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in journal.records))
    _, printed = plan("wide", "--saves", 30, "--json")
    in_full = make_plan(journals, saves=30)
    assert [need["need_bytes"] for need in printed["needs"]] == [need.need_bytes for need in in_full.needs]
    assert [need.need_bytes for need in in_full.needs] == [300 * GB, GB + 1199]
    assert "only some of their samples" in printed["notes"][-1]


def write_series(folder, count, interval_s=600, size=MB):
    folder.mkdir(exist_ok=True)
    for epoch in range(1, count + 1):
        for name, length in ((f"predictions_{epoch}.csv", size // 10), (f"model.{epoch}.pth", size)):
            (folder / name).write_bytes(bytes(length))
            os.utime(folder / name, (0, BEGAN + epoch * interval_s))
    return folder


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"keep": 2},
        {"keep": 8, "length": "trainer"},
        {"overwrite": "staged"},
        {"overwrite": "in place"},
        {"growth": 0.004},
        {"best": 1, "logs": 0.05, "cache": 3, "time_jitter": 0.1, "size_jitter": 0.01},
    ],
    ids=str,
)
def test_four_saves_give_the_peak_of_thirty(style):
    scenario = Scenario(room=99, saves=30, **style)
    (need,) = make_plan([short_run(scenario)], saves=30).needs
    assert need.need_bytes == pytest.approx(simulate(scenario).peak_bytes, rel=0.05)
    assert (need.available_bytes, need.fits) == (pytest.approx(99 * GB), True)


def test_a_crashed_run_is_sized_and_each_fix_is_the_least_that_fits():
    scenario = Scenario(room=10.5, saves=30)
    (need,) = make_plan([Journal(simulate(scenario).records)], saves=30).needs
    assert (need.need_bytes, need.fits) == (30 * GB, False)
    fixes = "\n".join(need.fixes)
    keep = int(re.search(r"--keep (\d+)", fixes)[1])
    assert simulate(replace(scenario, keep=keep)).failed_save is None
    assert simulate(replace(scenario, keep=keep + 1)).failed_save
    assert "save 10 times in all: every 30m 18s instead of 10m 6s" in fixes
    assert "--spill DIR, on another filesystem with 20 GB free" in fixes


def test_a_duration_is_turned_into_saves():
    plan = make_plan([short_run(Scenario(room=99))], duration_s=606 * 30 + 5)
    assert (plan.saves, plan.needs[0].need_bytes) == (30, 30 * GB)


def test_the_length_comes_from_the_record_where_it_is_known():
    def cut(length):
        return Journal(simulate(Scenario(room=4.5, saves=30, length=length)).records)

    assert (make_plan([cut("trainer")]).saves, make_plan([cut("slurm")]).saves) == (30, 34)
    with pytest.raises(UsageError, match="--saves or --duration"):
        make_plan([cut(None)])


@pytest.mark.parametrize("style", [{"keep": 2, "dumps": 0.15}, {"size_jitter": 0.02, "growth": 0.008}], ids=str)
def test_a_need_that_four_saves_leave_open_is_a_range(style):
    scenario = Scenario(room=99, saves=30, **style)
    (need,) = make_plan([short_run(scenario)], saves=30).needs
    assert need.range_bytes[0] <= simulate(scenario).peak_bytes <= need.range_bytes[1]
    assert "between" in need.notes[-1]
    assert make_plan([short_run(Scenario(room=99))], saves=30).needs[0].range_bytes is None


def test_other_programs_memory_is_not_the_jobs_need():
    memory = {"k": "memory", "t": BEGAN, "kind": "host", "limit_bytes": 64 * GB, "used_bytes": 40 * GB}
    split = {f"{part}_bytes": 0 for part in ("workers", "queued", "shared", "other")}
    split |= {"k": "processes", "t": BEGAN, "used_bytes": 41 * GB, "main_bytes": GB}
    run = short_run(Scenario(room=99), 4, memory | {"peak_bytes": 41 * GB}, split)
    need = need_of(make_plan([run], saves=30), "memory")
    assert (need.need_bytes, need.available_bytes) == (GB, 24 * GB)


def test_what_keep_deleted_is_not_taken_for_rotation():
    assert make_plan([short_run(Scenario(room=99, keep=2), 6, by="keep")], saves=30).needs[0].need_bytes == 30 * GB


def test_a_shared_mount_counts_once_and_local_ones_each():
    def nodes(fstype):
        return make_plan([short_run(Scenario(room=50), node=node, fstype=fstype) for node in "ab"], saves=30).needs

    assert [(need.node, need.need_bytes, need.fits) for need in nodes("nfs4")] == [(None, 60 * GB, False)]
    assert [(need.node, need.need_bytes, need.fits) for need in nodes("ext4")] == [(n, 30 * GB, True) for n in "ab"]


def test_the_attempts_of_a_requeued_job_are_not_added_up():
    first = short_run(Scenario(room=50))
    later = [r | {name: r[name] + 10**5 for name in ("t", "saved_at") if name in r} for r in first.records]
    assert make_plan([first, Journal(later)], saves=30).needs[0].need_bytes == 30 * GB


def test_ram_and_shm_are_sized_from_their_peaks():
    memory = {"k": "memory", "t": BEGAN, "limit_bytes": 8 * GB, "used_bytes": GB, "peak_bytes": 5 * GB}
    shm = {"k": "shm", "t": BEGAN, "free_bytes": 4 * MB, "run_bytes": 60 * MB, "lifted_bytes": 200 * MB}
    plan = make_plan([short_run(Scenario(room=99), 4, memory, shm)], saves=30)
    figures = [(need.resource, need.need_bytes, need.available_bytes, need.fits) for need in plan.needs[1:]]
    assert figures == [("shm", 260 * MB, 64 * MB, False), ("memory", 5 * GB, 8 * GB, True)]
    kill = {"k": "oom_kill", "t": BEGAN, "victim": "job"}
    assert not make_plan([short_run(Scenario(room=99), 4, memory, kill)], saves=30).fits


def test_rising_memory_is_a_guess_and_not_a_need():
    rising = [
        {"k": "memory", "t": BEGAN + s, "limit_bytes": 8 * GB, "used_bytes": GB + s * MB, "peak_bytes": GB + s * MB}
        for s in range(0, 2401, 20)
    ]
    need = need_of(make_plan([short_run(Scenario(room=99), 4, *rising)], saves=30), "memory")
    assert (need.need_bytes, need.fits) == (3400 * MB, True)
    assert "19 GB (a guess)" in need.notes[0]


@pytest.mark.parametrize("saves", [0, 1])
@pytest.mark.parametrize("length", [{"saves": 30}, {"duration_s": 3600}])
def test_too_little_evidence_is_said(saves, length):
    with pytest.raises(ElbowroomError, match="too little evidence"):
        make_plan([short_run(Scenario(room=99), saves)], **length)


def test_a_folder_is_sized_against_its_own_mount(plan, mounts):
    disk = mounts.tmpfs("20m")
    folder = write_series(disk / "out", 4)
    (folder / "model.5.pth").write_bytes(bytes(1000))  # where it crashed
    code, answer = plan(folder, "--saves", 30, "--json")
    (need,) = answer["needs"]
    assert (code, answer["fits"], need["resource"], need["mount"], need["fits"]) == (1, False, "disk", str(disk), False)
    assert need["need_bytes"] == pytest.approx(33 * MB, rel=0.01)
    assert need["available_bytes"] == pytest.approx(20 << 20, rel=0.01)
    code, text = plan(folder, "--duration", "100m")
    assert code == 0
    assert "A run of 10 saves, about 1h 40m fits." in text


def test_keep_is_not_offered_for_checkpoints_that_it_would_spare(plan, tmp_path):
    for name in ("epoch={}.ckpt", "epoch={}-val_loss=0.5.ckpt"):
        (folder := tmp_path / str(len(name))).mkdir()
        for epoch in range(4):
            (folder / name.format(epoch)).write_bytes(bytes(MB))
        assert ("--keep" in plan(folder, "--saves", 10**9)[1]) == ("loss" not in name)


def test_a_copied_folder_has_sizes_but_no_pace(plan, tmp_path):
    folder = write_series(tmp_path / "out", 4, interval_s=0)
    _, answer = plan(folder, "--saves", 30, "--json")
    assert (answer["duration_s"], answer["needs"][0]["need_bytes"]) == (None, pytest.approx(30.4 * MB))
    code, text = plan(folder, "--duration", "2h")
    assert code == 1
    assert "use --saves" in text


def test_a_recorded_run_is_shown_as_text(plan, home):
    journal = short_run(Scenario(room=10.5), mount="/da[red]ta\x1b[2J")
    (home / "runs" / "abc123").mkdir(parents=True)
    (home / "runs" / "abc123" / "n-1.jsonl").write_text("".join(json.dumps(r) + "\n" for r in journal.records))
    code, text = plan("--saves", 30)
    assert code == 1
    assert "/da[red]ta\\x1b[2J  30 GB  10 GB      20 GB short" in text
    assert "--keep 9" in text


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--saves", "0"], 2, "1 or more"),
        (["--saves", "9" * 5000], 2, "1 or more"),
        (["--saves", "3", "--duration", "1h"], 2, "not allowed"),
        (["--duration", "forever"], 2, "such as 48h"),
        (["--saves", "3"], 1, "no runs are recorded"),
        (["nowhere", "--saves", "3"], 1, "neither a folder nor a run"),
        ([".", "--saves", "3"], 1, "holds no whole checkpoint"),
    ],
)
def test_bad_input_is_explained(plan, tmp_path, monkeypatch, arguments, code, message):
    monkeypatch.chdir(tmp_path)
    actual, text = plan(*arguments)
    assert actual == code
    assert message in text


def test_plan_imports_nothing_that_only_unix_has():
    names = ["fcntl", "resource", "pwd", "grp", "termios", "elbowroom.libc", "elbowroom.supervisor"]
    blocked = f"import sys; sys.modules.update(dict.fromkeys({names}))"
    subprocess.run([sys.executable, "-c", f"{blocked}; import elbowroom.cli.plan"], check=True)
