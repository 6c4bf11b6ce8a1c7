"""Each reason not to touch a file, on real files but with no job."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from elbowroom.checkpoints import Checkpoint, SeenFile, Series
from elbowroom.checkpoints.retention import plan
from elbowroom.protocol.events import EventKind
from elbowroom.supervisor.remedies.prune.situation import RunSituation
from elbowroom.supervisor.remedies.safety.job_links import JobLinks
from elbowroom.supervisor.remedies.safety.objections import Objections
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.worker import Worker
from support.bare_run import event, job_writes
from support.saves import torch_file


@pytest.fixture
def links(run):
    return JobLinks(run.loop)


@pytest.fixture
def objections(run, links):
    return Objections(run, SpilledLinks(run, Worker(run)), links)


@pytest.fixture
def series(run, tmp_path):
    paths = [job_writes(run, tmp_path / f"out/model.{step}.pth").path for step in range(3)]
    for path in paths:
        torch_file(Path(path), 100)
    members = [Checkpoint((path,), (SeenFile(path, 7),), (step,), is_whole=True) for step, path in enumerate(paths)]
    return Series(f"{tmp_path}/out/model.*.pth", tuple(members), is_certain=True)


@pytest.mark.parametrize(
    ("name", "meddle", "reason"),
    [
        ("a.pt", None, None),
        ("a.pt", lambda path: os.link(path, f"{path}.2"), "it has hard links"),
        ("a.db", lambda path: os.mknod(f"{path}-wal"), "a database and its journal have to stay together"),
        (".git/a.pt", None, "it is in a git repository"),
        ("site-packages/torch/a.pt", None, "it is in a Python environment"),
    ],
)
def test_touching(run, objections, tmp_path, name, meddle, reason):
    path = job_writes(run, tmp_path / name).path
    if meddle:
        meddle(path)
    assert objections.against_touching(path, os.lstat(path)) == reason


def test_a_file_that_was_only_overwritten_is_a_strangers(run, objections, tmp_path):
    path = job_writes(run, tmp_path / "a.pt", flags=0).path
    assert objections.against_touching(path, os.lstat(path)) == "this run did not create it"


def test_a_file_put_in_its_place_is_not_the_runs(run, objections, tmp_path):
    path = job_writes(run, tmp_path / "a.pt").path
    (tmp_path / "other").touch()
    os.rename(tmp_path / "other", path)
    assert objections.against_touching(path, os.lstat(path)) == "it is no longer the file that this run created"


def refusal(objections, series):
    """The planner's first reason against deleting the oldest save."""
    situation = RunSituation(objections)
    return getattr(next(plan(situation.inspected(series), "delete", 1, situation)), "reason", None)


def test_any_doubt_spares_a_series(run, objections, series):
    assert refusal(objections, series) is None
    assert "--checkpoints" in refusal(objections, replace(series, is_certain=False))
    assert "metric" in refusal(objections, replace(series, is_ranked=True))
    run.shared.lost_events = 1
    assert "unseen" in refusal(objections, series)


def test_only_the_save_that_was_resumed_from_may_be_read(run, objections, series):
    run.files.refresh()
    files = [run.files.get(member.path) for member in series.members]
    run.files.mark_read(files[1])
    assert refusal(objections, series) == "the job has read them back"
    for file in files:
        file.pid = 0  # from before this attempt
    assert refusal(objections, series) is None
    run.files.mark_read(files[0])
    assert refusal(objections, series) == "the job has read them back"


def test_a_fresh_look_finds_a_link_that_the_job_made_far_away(objections, links, series, tmp_path):
    oldest, link = series.members[0], tmp_path / "far/down/chosen"
    situation = RunSituation(objections)
    cut = next(plan(situation.inspected(series), "delete", 1, situation))
    assert situation.recheck(cut) is None
    link.parent.mkdir(parents=True)
    link.symlink_to(oldest.path)
    links.on_event(event(EventKind.SYMLINK, f"{link}.new", oldest.path))
    links.on_event(event(EventKind.RENAME, f"{link}.new", link))
    assert situation.recheck(cut).endswith("chosen links to it")


def test_a_caches_file_may_move_but_never_be_deleted(run, objections, tmp_path):
    path = job_writes(run, tmp_path / ".cache/model.1.pth").path
    assert objections.against_moving(path, os.lstat(path)) is None
    assert objections.against_touching(path, os.lstat(path)) == "it is in a shared cache"
