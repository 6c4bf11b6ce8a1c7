"""What the supervisors of a run tell one another before one of them moves or deletes anything.

A lease, or /proc, tells nothing of a writer on another node. `Peers` asks, and `describe_to_peer` answers.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from elbowroom.checkpoints.inspection import inspect_save
from elbowroom.errors import ElbowroomError
from elbowroom.journal.liveness import is_on_this_machine, seen_at
from elbowroom.journal.reader import Journal, read_journal
from elbowroom.journal.runs import journal_paths
from elbowroom.limits.procfs import open_files
from elbowroom.supervisor.client import RunClient
from elbowroom.text import counted, is_within

if TYPE_CHECKING:
    from elbowroom.checkpoints import Checkpoint, Series
    from elbowroom.fileops.delete import Tree
    from elbowroom.journal.records import Start
    from elbowroom.protocol.messages import Offer, PeerReply, PeerSeries, Refusal
    from elbowroom.supervisor.core.run import Run

    Judge = Callable[[Series, Checkpoint, Tree], str | None]  # why a save may not be deleted
    from elbowroom.supervisor.tracking.saves import Saves

_MOST_BYTES = 100_000  # it has to fit in one packet
_MOST_OFFERED, _MOST_JUDGED = 4, 40  # of the oldest saves in a series
_MOST_STEPS = 500
_OPTIMIZER = re.compile("optim|opt_state")  # a quick test for saves that are not thinned yet


@dataclass(frozen=True)
class _Peer:
    """Another supervisor of the run, with what it has said or recorded."""

    label: str
    is_here: bool  # on this machine, in whatever container
    reply: PeerReply
    silence: str | None = None  # why its reply is empty
    is_live: bool = True


def _live_peer(start: Start, reply: Mapping[str, object]) -> _Peer:
    label, is_here = _label(start), is_on_this_machine(start.get("identity"))
    if "series" in reply:
        return _Peer(label, is_here, cast("PeerReply", reply))
    silence = f"{label} may be writing it, and {reply.get('refused', 'does not answer')}"
    return _Peer(label, is_here, _reply_of([]), silence)


def _recorded_series(journal: Journal) -> list[PeerSeries]:
    steps: dict[str, list[list[int]]] = {}
    for save in journal.all("save"):
        steps.setdefault(save["series"], []).append(save["step"])
    return [{"pattern": pattern, "whole": whole, "unfinished": [], "offers": []} for pattern, whole in steps.items()]


def _reply_of(series: list[PeerSeries]) -> PeerReply:
    return {"devices": [], "open": [], "shared": [], "series": series}


class Peers:
    """The run's other supervisors. They are asked at most once, and only if need be, so make one for each round.

    Each `against_` method returns why not.
    """

    def __init__(self, run: Run, series: Callable[[], list[Series]], waiting: Callable[[], object]) -> None:
        self._run = run
        self._series = series
        self._waiting = waiting
        self.refused: list[tuple[str, str]] = []  # the files that may not be moved, and why

    @cached_property
    def _paths(self) -> list[Path]:
        identity = self._run.identity
        paths = journal_paths(identity.run) if identity.may_have_peers else []
        return [path for path in paths if path.name != identity.journal_name]

    @cached_property
    def _client(self) -> RunClient:
        return RunClient(self._paths)

    @cached_property
    def _live(self) -> list[_Peer]:
        starts = self._client.starts
        try:
            replies = self._client.ask({"type": "census"}, waiting=self._waiting)
        except OSError as error:
            replies = {path: {"refused": f"cannot be asked: {path.parent}: {error.strerror}"} for path in starts}
        return [_live_peer(starts[path], reply) for path, reply in replies.items()]

    @cached_property
    def _ended(self) -> list[tuple[float, _Peer]]:
        """The peers that failed or vanished, each with its last sign of life and the saves that its journal shows."""
        peers = []
        for path in set(self._paths) - set(self._client.starts):
            self._waiting()
            with contextlib.suppress(OSError, ElbowroomError):
                journal = read_journal(path)
                series = [] if journal.exit and journal.exit["code"] == 0 else _recorded_series(journal)
                peers.append((seen_at(path), _Peer(_label(journal.start), False, _reply_of(series), is_live=False)))
        return peers

    def against_touching(self, path: str, device: int) -> str | None:
        if reason := self._is_being_written(path, device):
            self.refused.append((path, reason))
        return reason

    def _is_being_written(self, path: str, device: int) -> str | None:
        peers = self._peers_reaching(path, device)
        series, save = self._save_holding(path) if peers else (None, None)
        for peer in peers:
            if peer.silence:
                return peer.silence
            if path in peer.reply["open"] or any(is_within(path, shared) for shared in peer.reply["shared"]):
                return f"{peer.label} writes to it too"
            if series and save and _is_writing(peer, series, save):
                return f"{peer.label} is still writing its part of {self._run.short(save.path)}"
        return None

    def _peers_reaching(self, path: str, device: int) -> list[_Peer]:
        """The live ones that may know this very file. On another machine, a path of a local disk is another file."""
        if not self._paths:
            return []
        if self._run.mounts.holding(path, device).is_remote:
            return self._live
        if not any(is_on_this_machine(start.get("identity")) for start in self._client.starts.values()):
            return []  # nobody has to be asked
        return [peer for peer in self._live if peer.is_here and (peer.silence or device in peer.reply["devices"])]

    def _save_holding(self, path: str) -> tuple[Series | None, Checkpoint | None]:
        for series in self._series():
            for member in series.members:
                if any(is_within(path, root) for root in member.roots):
                    return series, member
        return None, None

    def against_deleting(self, series: Series, member: Checkpoint, keep: int, *, alone: bool = False) -> str | None:
        """Counts a newer save only if every rank has finished its part. With `alone`, the others' parts stay."""
        newer = [later for later in series.members[series.members.index(member) + 1 :] if later.is_whole]
        ended = [peer for seen, peer in self._ended if seen > member.written_at]
        for peer in (*self._live, *ended):
            if peer.silence:
                return peer.silence
            for theirs in _counterparts(peer, series):
                newer = [save for save in newer if _has(series, save, theirs["whole"])]
                if len(newer) < keep:
                    return f"{peer.label} has not finished its part of {counted(keep, 'newer save')}"
                reason = _why_kept(theirs, series, member) if peer.is_live and not alone else None
                if reason:
                    return f"{peer.label} keeps its part: {reason}"
        return None

    def offered(self, series: Series, member: Checkpoint) -> set[str]:
        """The files and folders of a save that other supervisors created, and would delete themselves."""
        offers = (offer for peer in self._live for own in _counterparts(peer, series) for offer in own["offers"])
        return {path for offer in offers if _has(series, member, [offer["step"]]) for path in offer["paths"]}

    def parts_beside(self, series: Series, member: Checkpoint) -> list[str]:
        """What they offer of a save that has a file or folder for each rank. It goes together with our part."""
        if not self._live:
            return []
        device = os.lstat(member.path).st_dev
        is_shared = all(peer.is_here and device in peer.reply["devices"] for peer in self._live)
        if not (is_shared or self._run.mounts.holding(member.path, device).is_remote):
            return []  # the same path may be another file there
        offered = self.offered(series, member)
        outermost = (path for path in sorted(offered) if os.path.dirname(path) not in offered and os.path.lexists(path))
        return [path for path in outermost if not any(is_within(path, root) for root in member.roots)]


def _is_writing(peer: _Peer, series: Series, save: Checkpoint) -> bool:
    if any(is_within(path, root) for path in peer.reply["open"] for root in save.roots):
        return True
    return any(_has(series, save, theirs["unfinished"]) for theirs in _counterparts(peer, series))


def _why_kept(theirs: PeerSeries, series: Series, save: Checkpoint) -> str | None:
    """Why a peer keeps its part of a save; None if it has no whole one, or offers it."""
    if not _has(series, save, theirs["whole"]):
        return None
    for offer in theirs["offers"]:
        if _has(series, save, [offer["step"]]):
            return offer["spared"]
    return "older saves go first"


def _label(start: Start) -> str:
    return f"{start.get('node')}" + ("" if start.get("rank") is None else f" (rank {start['rank']})")


def _counterparts(peer: _Peer, series: Series) -> Iterator[PeerSeries]:
    """Its series that differ from ours only in numbers, such as a rank's."""
    shape = re.sub(r"[\d*]+", "*", series.pattern)
    return (own for own in peer.reply["series"] if re.sub(r"[\d*]+", "*", own["pattern"]) == shape)


def _has(series: Series, member: Checkpoint, steps: Sequence[Sequence[int]]) -> bool:
    """Whether one of another supervisor's steps is this save's. A number that never changes here may be our rank."""
    count = len(member.step)
    changing = [at for at in range(count) if len({other.step[at : at + 1] for other in series.members}) > 1]
    return any(
        len(step) == count and all(step[at] == member.step[at] for at in changing or range(count)) for step in steps
    )


def describe_to_peer(run: Run, saves: Saves | None, judge: Judge | None) -> PeerReply | Refusal:
    """What this job has open and has saved. `judge` is None unless --keep or --thin is in force here."""
    run.loop.assert_here()
    if not run.loop.catch_up(everything=False):
        return {"refused": "has not yet read all that its job did"}
    if not (saves and saves.is_on):
        return {}
    files = run.files.all()
    open_paths = {each.target for pid in run.processes.pids() for each in open_files(pid) if each.is_for_writing()}
    reply: PeerReply = {
        "devices": sorted({file.device for file in files}),
        "open": [file.path for file in files if file.path in open_paths],
        "shared": [file.path for file in files if not file.created],  # another supervisor may think these its own
        "series": [_describe(run, series, judge) for series in saves.series() if series.is_numbered],
    }
    if len(json.dumps(reply)) > _MOST_BYTES:
        reply["shared"] = sorted({os.path.dirname(path) for path in reply["shared"]})
        for series in reply["series"]:
            for offer in series["offers"]:
                offer["paths"] = []
    return reply if len(json.dumps(reply)) <= _MOST_BYTES else {"refused": "it writes too many files to list"}


def _describe(run: Run, series: Series, judge: Judge | None) -> PeerSeries:
    offers: list[Offer] = []
    only_thins = bool(judge and not run.options.keep)
    members = [member for member in series.members if member.is_whole][:-1]
    if only_thins:
        members = [
            member for member in members if any(_OPTIMIZER.search(file.path, len(member.path)) for file in member.files)
        ]
    for member in members[:_MOST_JUDGED]:
        paths = _own_optimizer_files(run, member) if only_thins else _own_paths(run, member)
        spared = _why_spared(run, series, member, paths, judge) if judge else "it runs without --keep"
        # Only this supervisor can remove what its links lead to, so the others must leave those to it.
        has_links = any((file := run.files.get(path)) and file.stand_in for path in paths)
        offers.append({"step": list(member.step), "spared": spared, "paths": [] if spared or has_links else paths})
        if sum(not offer["spared"] for offer in offers) >= _MOST_OFFERED:
            break
    return {
        "pattern": series.pattern,
        "whole": [list(member.step) for member in series.members if member.is_whole][-_MOST_STEPS:],
        "unfinished": [list(member.step) for member in series.members[-1:] if not member.is_whole],
        "offers": offers,
    }


def _own_paths(run: Run, member: Checkpoint) -> list[str]:
    paths = {file.path for file in member.files if run.files.get(file.path)}
    for file in member.files:
        folder = os.path.dirname(file.path)
        while any(is_within(folder, root) for root in member.roots):
            if run.files.made_folder(folder):
                paths.add(folder)
            folder = os.path.dirname(folder)
    return sorted(paths)


def _own_optimizer_files(run: Run, member: Checkpoint) -> list[str]:
    with contextlib.suppress(OSError):
        inspect = partial(inspect_save, member.roots, watched_since=run.started, was_watched=member.is_the_jobs)
        found = run.loop.on_mount(run.mounts.holding(member.path).point, inspect)
        return [path for path in found.optimizer_files if run.files.get(path)]
    return []


def _why_spared(run: Run, series: Series, member: Checkpoint, paths: list[str], judge: Judge) -> str | None:
    def ask() -> str | None:
        tree = {path: os.lstat(path) for path in paths}
        return judge(series, member, tree)

    try:
        return run.loop.on_mount(run.mounts.holding(member.path).point, ask)
    except TimeoutError:
        return "its filesystem does not answer"
    except OSError:
        return "it was changed meanwhile"
