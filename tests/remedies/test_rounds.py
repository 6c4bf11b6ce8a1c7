"""The order and the end of a round, with remedies that only say what they were asked, and the worker's last task."""

import errno
import os
import threading
import time
from types import SimpleNamespace

import pytest

from elbowroom.protocol.requests import Request, RequestType
from elbowroom.supervisor.core.held_call import HeldCall, HoldState
from elbowroom.supervisor.remedies.remedies import Remedies
from elbowroom.supervisor.remedies.remedy import Remedy
from elbowroom.supervisor.remedies.rounds import Rounds
from elbowroom.supervisor.remedies.spill.spill import Spill
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.supervisor.tracking.disks import Disks
from support.jobs import wait_until

MORE_THAN_ANY_DISK = 1 << 60


class Scripted(Remedy):
    def __init__(self, act=lambda round: True, *, allowed=True, cures_file_cap=False):
        self.act, self.allowed, self.cures_file_cap = act, allowed, cures_file_cap
        self.rounds = []

    def is_allowed(self, options):
        return self.allowed

    def make_room(self, round):
        self.rounds.append(round)
        return self.act(round)


@pytest.fixture
def worker(run):
    return Worker(run)


@pytest.fixture
def rounds_of(run, worker):
    return lambda *remedies: Rounds(run, Disks(run), worker, remedies, lambda waiting: None)


@pytest.fixture
def freed():
    """What each call was told."""
    return []


@pytest.fixture
def hold(run, freed, tmp_path):
    def hold(need_bytes=MORE_THAN_ANY_DISK, error=errno.ENOSPC):
        request = Request(RequestType.HOLD, 0, error, 3, need_bytes, 0, -1, 0, 0, 0, "write", f"{tmp_path}/a.pt")
        call = HeldCall(SimpleNamespace(pid=1), request, lambda call, freed_room: freed.append(freed_room))
        call.mount = run.mounts.holding(call.path).point
        return call

    return hold


def test_the_first_allowed_remedy_that_helps_ends_the_round(rounds_of, hold, freed):
    remedies = [Scripted(allowed=False), Scripted(lambda round: round.full_mounts.add("/away")), Scripted(), Scripted()]
    rounds_of(*remedies).serve(hold(), time.monotonic())
    assert [len(remedy.rounds) for remedy in remedies] == [0, 1, 1, 0] and freed == [True]
    assert remedies[2].rounds[0].full_mounts == {"/away"}
    assert 0 < remedies[2].rounds[0].short_bytes < MORE_THAN_ANY_DISK


def test_a_file_cap_goes_only_to_what_cures_it(rounds_of, hold, freed):
    deleting, moving = Scripted(), Scripted(lambda round: False, cures_file_cap=True)
    rounds_of(deleting, moving).serve(hold(error=errno.EFBIG), time.monotonic())
    assert (len(deleting.rounds), len(moving.rounds), freed) == (0, 1, [False])


def test_calls_that_queued_together_share_one_round(rounds_of, hold, freed):
    rounds, offered_at = rounds_of(remedy := Scripted()), time.monotonic()
    rounds.serve(hold(), offered_at)
    rounds.serve(hold(), offered_at)
    assert (len(remedy.rounds), freed) == (1, [True, True])


def test_room_that_has_come_meanwhile_is_believed_once(rounds_of, hold, freed):
    rounds, call = rounds_of(remedy := Scripted(lambda round: False)), hold(need_bytes=1)
    rounds.serve(call, time.monotonic())
    assert (len(remedy.rounds), freed) == (0, [True])
    rounds.serve(call, time.monotonic())
    assert (len(remedy.rounds), freed) == (1, [True, False])


def test_giving_up_calls_the_round_off(rounds_of, hold, freed):
    def given_up_on(round):
        round.call.enter(HoldState.ABANDONED)
        round.progress(1)
        return True

    rounds_of(Scripted(given_up_on), later := Scripted()).serve(hold(), time.monotonic())
    assert (later.rounds, freed) == ([], [False])


def test_a_mounts_error_is_told_and_the_call_is_answered(rounds_of, worker, hold, freed):
    def failing(round):
        raise OSError(errno.ESTALE, "Stale file handle")

    rounds_of(Scripted(failing)).serve(call := hold(), time.monotonic())
    assert (worker.problems, freed) == ([f"cannot make room on {call.mount}: Stale file handle"], [False])


def test_one_remedy_that_is_switched_off_stops_them_all(run, hold, freed):
    run.options.on_full = "true"
    remedies = Remedies(run, Disks(run), None, None, None)
    remedies.before_job()
    (spill,) = [part for part in run.loop.parts if isinstance(part, Spill)]
    assert remedies.on_hold(hold())
    wait_until(lambda: run.loop.run_tasks() or freed)
    run.loop.tell(lambda part: part is spill and 1 / 0)
    assert not spill.is_on and not remedies.on_hold(hold())


def test_the_last_task_may_take_longer_than_the_timeout(worker):
    done = []
    assert worker.stop(lambda: (time.sleep(1.2), done.append(threading.current_thread().name)), timeout_s=1)
    assert done == ["remedies"]


def test_a_worker_that_was_given_up_on_never_runs_its_last_task(worker):
    mount_answers, ran = threading.Event(), threading.Event()
    worker.submit(mount_answers.wait)
    assert not worker.stop(ran.set, timeout_s=0.05)
    mount_answers.set()
    assert not ran.wait(0.2)


def test_endless_spilling_cannot_fill_the_journal_or_crowd_out_a_deletion(run, worker, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    for number in range(5000):
        worker.act("spill", f"/data/{'deep/' * 40}{number}.jpg", 20_000, "moved it")
        worker.failed("spill", f"/data/{number}.jpg", "it is open")
    worker.act("delete", "/data/checkpoint-1", 1, "deleted it")
    assert run.journal.path.stat().st_size < 1_000_000
    assert run.journal.read_back().last("remedy")["action"] == "delete"
