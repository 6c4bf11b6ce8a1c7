"""The table of spilled files, told of the job's calls by hand."""

import contextlib
import cProfile
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from elbowroom.fileops.spill_store import Spilled, Store
from elbowroom.protocol.events import EXCHANGE, FOLDER, NEW_NAME, NO_LINK, EventKind
from elbowroom.supervisor.core.files import StandIn
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.worker import Worker
from support.bare_run import event, job_writes


@pytest.fixture
def table(run):
    return SpilledLinks(run, Worker(run))


@pytest.fixture
def spill(run, table, away):
    def spill(path):
        written = job_writes(run, path)
        file = store.begin(str(path))
        table.add(file, written)
        os.rename(path, file.target)
        os.symlink(file.target, path)
        return file

    with contextlib.closing(Store.create(str(away), run.id)) as store:
        yield spill


def test_the_target_goes_with_its_last_link(run, table, spill, tmp_path):
    file = spill(link := tmp_path / "a.pt")
    assert run.files.get(str(link)).stand_in == StandIn("link", file.target)
    link.unlink()
    assert table.on_event(event(EventKind.UNLINK, link))
    assert table.reconcile()
    assert not os.path.exists(file.target) and not table.all()
    assert run.files.get(str(link)).stand_in is None


@pytest.mark.parametrize("doubt", ["the link was read", "it was no link by then", "events were lost"])
def test_the_target_stays_if_its_link_may_be_elsewhere(run, table, spill, tmp_path, doubt):
    file = spill(link := tmp_path / "a.pt")
    if doubt == "the link was read":
        table.on_event(event(EventKind.READLINK, link))
    run.shared.lost_events = doubt == "events were lost"
    link.unlink()
    table.on_event(event(EventKind.UNLINK, link, flags=NO_LINK if doubt == "it was no link by then" else 0))
    assert not table.reconcile()
    assert file.link_may_be_copied and os.path.exists(file.target)


def test_links_follow_their_folder_and_no_namesake(table, spill, tmp_path):
    inside, beside = spill(tmp_path / "save/a.pt"), spill(tmp_path / "save-2/a.pt")
    table.on_event(event(EventKind.RENAME, tmp_path / "save", tmp_path / "best", FOLDER | NEW_NAME))
    assert (inside.links, beside.links) == ([f"{tmp_path}/best/a.pt"], [f"{tmp_path}/save-2/a.pt"])


def test_exchanged_links_both_live_on(table, spill, tmp_path):
    one, other = spill(tmp_path / "a.pt"), spill(tmp_path / "b.pt")
    table.on_event(event(EventKind.RENAME, tmp_path / "a.pt", tmp_path / "b.pt", EXCHANGE))
    assert (table.at_link(f"{tmp_path}/b.pt"), table.at_link(f"{tmp_path}/a.pt")) == (one, other)


def test_a_rename_that_no_event_told_of_is_found(run, table, spill, tmp_path):
    file = spill(tmp_path / ".tmp1")
    os.rename(tmp_path / ".tmp1", tmp_path / "a.pt")
    assert not table.reconcile()
    run.loop.run_tasks()
    assert file.links == [f"{tmp_path}/a.pt"] and run.files.get(file.links[0]).stand_in


def test_an_unseen_program_puts_only_what_was_spilled_before_it_in_doubt(table, spill, tmp_path):
    before = spill(tmp_path / "a.pt")
    table.on_event(event(EventKind.UNSEEN, "/usr/bin/rclone"))
    assert before.link_may_be_copied and not spill(tmp_path / "b.pt").link_may_be_copied


def test_a_copy_of_the_link_beside_it_keeps_the_target(table, spill, tmp_path):
    file = spill(link := tmp_path / "a.pt")
    os.symlink(file.target, tmp_path / "best.pt")
    link.unlink()
    table.on_event(event(EventKind.UNLINK, link))
    assert not table.reconcile() and file.links == [f"{tmp_path}/best.pt"]


def test_many_deletions_make_one_record(run, table, spill, tmp_path):
    for file in [spill(tmp_path / f"out/{number}") for number in range(20)]:
        os.unlink(file.origin)
        table.on_event(event(EventKind.UNLINK, file.origin))
    assert table.reconcile() and not table.all() and not table.has_any_link
    assert [record["bytes"] for record in run.journal.read_back().all("remedy")] == [20 * len("weights")]


def test_the_work_for_an_event_does_not_grow_with_the_table(table, spill, tmp_path):
    def calls_for_events():
        profile = cProfile.Profile()
        with profile:
            table.on_event(event(EventKind.RENAME, tmp_path / "save", tmp_path / "best", FOLDER | NEW_NAME))
            table.on_event(event(EventKind.RENAME, tmp_path / "best", tmp_path / "save", EXCHANGE))
            table.on_event(event(EventKind.UNLINK, tmp_path / "other"))
        return sum(entry.callcount for entry in profile.getstats())

    file = spill(tmp_path / "save/a.pt")
    spill(tmp_path / "first")
    few = calls_for_events()
    for number in range(2000):
        link = f"{tmp_path}/{number % 50}/{number}"
        table.add(Spilled(file.store, f"{file.target}{number}", link, [link]), None)
    assert calls_for_events() <= few and file.links == [f"{tmp_path}/save/a.pt"]


def test_only_the_worker_reconciles(table):
    with ThreadPoolExecutor() as other, pytest.raises(AssertionError, match="worker's thread"):
        other.submit(table.reconcile).result()
