"""`--keep` and `--thin`: tells the user in time, and makes the planner's oldest cut when room has run out."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.checkpoints import Checkpoint, Series
from elbowroom.checkpoints.retention import FLAGS, NO_OPTIMIZER, Action, Cut, Spared, against_series, plan
from elbowroom.fileops.copying import sync_path
from elbowroom.fileops.delete import Tree, delete_tree
from elbowroom.fileops.lease import AGAIN_S, TRIES, InUse
from elbowroom.fileops.spill import PauseWriters
from elbowroom.fileops.swap import SwapConflict, reason_of
from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.remedies.prune.dry_run import bytes_of, count_for, dry_run
from elbowroom.supervisor.remedies.prune.situation import RunSituation
from elbowroom.supervisor.remedies.remedy import Remedy, Round
from elbowroom.supervisor.remedies.safety.objections import Objections
from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.text import counted
from elbowroom.units import format_size

if TYPE_CHECKING:
    from elbowroom.journal.records import Record, RemedyDetails
    from elbowroom.protocol.messages import Message
    from elbowroom.supervisor.remedies.safety.peers import Judge

_TOLD_BY_SAVE = 3  # by then the user is told that a series will be left alone
_MOST_TOLD = 5
_ENOUGH_CUTS = 32  # of a series, to choose from in one round: a few may turn out to be open
_PROMISES: dict[Action, str] = {
    "delete": "deletes the oldest of {}, down to the newest {}; reading those back will then fail",
    "thin": "deletes the optimizer state of {}, except the newest {}; every model stays",
}
_DELETED_LOCK = threading.Lock()  # for both flags, which share the library's list
_QUOTED = re.compile(r"""['"]([^'"\n\0]+)['"]""")


class Pruning(Remedy):
    """One of the two flags: `--thin` for the action "thin", and `--keep` for "delete"."""

    def __init__(
        self,
        action: Action,
        run: Run,
        worker: Worker,
        spilled_links: SpilledLinks,
        pause_writers: PauseWriters,
        series: Callable[[], list[Series]],
        objections: Objections,
        after_deleting: Callable[[], None],
    ) -> None:
        """`objections` serve only for telling; each round brings those for acting."""
        self._action = action
        self._flag = FLAGS[action]
        self._run = run
        self._worker = worker
        self._spilled_links = spilled_links
        self._pause_writers = pause_writers
        self._all_series = series
        self._objections = objections
        self._after_deleting = after_deleting
        self._told: dict[str, bool] = {}  # by series: whether the user was told that the flag will act on it
        self._deleted: set[str] = set()  # the roots of the cuts
        self._missed: set[str] = set()

    @property
    def _count(self) -> int:
        return count_for(self._action, self._run.options)

    def is_allowed(self, options: Options) -> bool:
        return bool(count_for(self._action, options))

    def take_up_options(self) -> None:
        self._told.clear()
        if self._run.job_pid:
            for series in self._series():
                self._announce(series)

    def on_record(self, record: Record) -> None:
        if record["k"] == "save" and self._count:
            # Beside a real series, a lone `best.pt` is not worth a word.
            for series in self._series() or self._all_series():
                if series.pattern == record["series"]:
                    self._worker.submit(partial(self._announce, series))

    def on_event(self, event: Event) -> None:
        if event.kind == EventKind.MISSING:
            self._on_missing(event.path, event.pid)

    def note_deleted(self, roots: Iterable[str], folders: Collection[str]) -> None:
        """Lets the job's own removal of these succeed from now on. `folders` has those that are folders."""
        with _DELETED_LOCK:
            for root in roots:
                self._deleted.add(root)
                self._run.shared.note_pruned(root)
                if root in folders:
                    self._run.shared.note_pruned(root + os.sep)

    def judge_for_peer(self) -> Judge:
        """What says, to another supervisor of the run, why this one's part of a save has to stay."""
        situation = RunSituation(self._objections.afresh())

        def judge(series: Series, save: Checkpoint, tree: Tree) -> str | None:
            reason = situation.against_offering(series, save, tree)
            # The other may delete it now, and the job here may come to rotate it.
            if not reason and self._count and save.path not in self._deleted:
                self.note_deleted(save.roots, {root for root in save.roots if os.path.isdir(root)})
            return reason

        return judge

    def _series(self) -> list[Series]:
        return [series for series in self._all_series() if series.is_numbered] if self._count else []

    def _announce(self, series: Series) -> None:
        """Tells the user what is at stake, or that the flag will not help, while there is time to do something.

        It runs between the rounds, since to open a save would call off its move or its deletion.
        """
        self._worker.assert_here()
        told = self._told.get(series.pattern)
        if (told is False and not series.is_certain) or not all(os.path.lexists(save.path) for save in series.members):
            return
        if told:  # only the job's doings can change that, and they are quicker to ask about
            situation = RunSituation(self._objections.afresh())
            objection = against_series(situation.inspected(series), self._action, situation)
            outcome: Cut | Spared | None = Spared(series.pattern, objection) if objection else None
        else:
            outcome = dry_run(self._objections.afresh(), series, self._action)
        # A save that is still being written may yet bring the evidence that is missing.
        finished_count = len(series.members) - (not series.members[-1].is_whole)
        if isinstance(outcome, Cut):
            self._say_promise(series)
        elif outcome and (outcome.reason == NO_OPTIMIZER or finished_count >= _TOLD_BY_SAVE):
            is_about_one = outcome.path != series.pattern
            name = os.path.basename(outcome.path)
            reason = f"none may go so far ({name}: {outcome.reason})" if is_about_one else outcome.reason
            self._told[series.pattern] = False
            self._say_spared(series.pattern, reason)

    def _say_promise(self, series: Series) -> None:
        self._told[series.pattern] = True
        effect = _PROMISES[self._action].format(self._run.short(series.pattern), self._count)
        promise = f"if room runs out, {self._flag} {effect}"
        self._run.say_once(promise, promise)

    def _say_spared(self, pattern: str, reason: str) -> None:
        start = f"{self._flag} leaves {self._run.short(pattern)} alone"
        why, _, way_out = reason.partition("; ")
        way_out = way_out or ("" if self._run.options.spill else "--spill DIR moves them to another filesystem instead")
        lines = [f"{start}: {why}", f"  {way_out}"] if way_out else [f"{start}: {why}"]
        self._run.say_once(self._spared_key(pattern, reason), *lines)

    def _spared_key(self, path: str, reason: str) -> str:
        return f"{self._flag} spares {path}: {reason.partition('(')[0]}"

    def _on_missing(self, wanted: str, pid: int) -> None:
        self._run.loop.assert_here()
        path = wanted
        with _DELETED_LOCK:
            while path not in self._deleted and path != os.sep:
                path = os.path.dirname(path) or os.sep
            was_deleted = path in self._deleted
        if was_deleted and path not in self._missed:
            self._missed.add(path)
            self._run.record({"k": "missed", "path": wanted, "pid": pid}, essential=True)
            self._run.say(f"the job looked for {self._run.short(wanted)}, which {self._flag} had deleted")

    def on_message(self, message: Message, pid: int) -> None:
        """Looks for deleted paths in a traceback. Only failed opens make events, but a job also dies of a stat."""
        if message["type"] != "exception" or not self._deleted:
            return
        with contextlib.suppress(OSError, ValueError):
            folder = os.readlink(f"/proc/{pid}/cwd")
            for name in _QUOTED.findall(message["text"].rstrip().rpartition("\n")[2]):
                if path := self._real_path_if_gone(os.path.join(folder, name)):
                    self._on_missing(path, pid)

    def _real_path_if_gone(self, path: str) -> str | None:
        def look() -> str | None:
            real_path = os.path.realpath(path)
            return None if os.path.lexists(real_path) else real_path

        return self._run.loop.on_mount(self._run.mounts.holding(os.path.normpath(path)).point, look)

    def make_room(self, round: Round) -> bool:
        """Makes one cut that frees room on a full mount, unless all of them together would not free enough."""
        if round.is_backing_off:
            return False
        count, situation = self._count, RunSituation(round.objections)
        cuts, spared = self._candidates(round, situation, count)
        if cuts and sum(size_bytes for _, size_bytes in cuts) < round.short_bytes:
            self._worker.complain(f"{self._flag} deletes nothing: all that it may delete would not make enough room")
            return False
        for cut in sorted((cut for cut, _ in cuts), key=_age_key):
            try:
                self._delete_once_free(cut, situation, count)
            except (InUse, SwapConflict, OSError) as error:
                spared.append(Spared(cut.save.path, reason_of(error)))
            else:
                self._after_deleting()
                return True
        self._say_why_not(spared, count)
        return False

    def _candidates(
        self, round: Round, situation: RunSituation, count: int
    ) -> tuple[list[tuple[Cut, int]], list[Spared]]:
        """The cuts that would help, each with the bytes that it frees, and the reasons against the others."""
        mounts = {round.call.mount, *round.full_mounts}
        cuts: list[tuple[Cut, int]] = []
        spared: list[Spared] = []
        for series in self._series():
            paths = (file.path for save in series.members for file in save.files)
            if len(series.members) <= count or not self._bytes_on(paths, mounts):
                continue
            sizes: list[int] = []
            for outcome in plan(situation.inspected(series), self._action, count, situation):
                round.progress(0)
                if isinstance(outcome, Spared):
                    spared.append(outcome)
                elif size_bytes := self._bytes_on(outcome.tree, mounts):
                    cuts.append((outcome, size_bytes))
                    sizes.append(size_bytes)
                if len(sizes) >= _ENOUGH_CUTS and sum(sizes) >= round.short_bytes:
                    break
        return cuts, spared

    def _say_why_not(self, spared: list[Spared], count: int) -> None:
        for path, reason in spared[:_MOST_TOLD]:
            text = f"{self._flag} leaves {self._run.short(path)} alone: {reason}"
            self._worker.complain(text, key=self._spared_key(path, reason))
        if not spared:
            what = "optimizer state" if self._action == "thin" else "checkpoints"
            hint = "" if self._series() else "; if the job has saved some, name them with --checkpoints GLOB"
            self._worker.complain(f"{self._flag} finds no {what} to delete beyond the newest {count} whole{hint}")

    def _bytes_on(self, paths: Iterable[str], mounts: Collection[str]) -> int:
        total = 0
        for file in filter(None, map(self._run.files.get, paths)):
            if stand_in := file.stand_in:
                total += file.size if self._run.mounts.holding(stand_in.data_path, file.device).point in mounts else 0
            elif file.mount in mounts:
                total += max(file.disk_bytes, 1)
        return total

    def _delete_once_free(self, cut: Cut, situation: RunSituation, count: int) -> None:
        """Outwaits a passing reader, such as the supervisor itself, for which a newer save would otherwise go first."""
        for _ in range(TRIES - 1):
            with contextlib.suppress(InUse):
                return self._delete(cut, situation, count)
            time.sleep(AGAIN_S)
            self._run.loop.catch_up(everything=False)  # the service thread has then finished what it was reading
        return self._delete(cut, situation, count)

    def _delete(self, cut: Cut, situation: RunSituation, count: int) -> None:
        series, save, tree = cut.inspected.series, cut.save, dict(cut.tree)
        self._say_promise(series)
        kept_files = [file.path for kept in cut.staying for file in kept.files]
        for path in kept_files:
            sync_path(path)  # a power cut must not find it unwritten once the older ones are gone
            self._worker.made_progress()
        text = self._report(cut)
        journalled = False

        def require_surplus() -> None:
            if self._count > count:
                raise InUse(f"{self._flag} is now {self._count}")

        def judge_again() -> None:
            nonlocal journalled
            # The job's calls on names are waiting now, so nothing that it has done is still unknown.
            is_current = self._run.loop.catch_up(everything=False)
            require_surplus()
            reason = situation.recheck(cut)
            if reason or not (is_current and all(map(os.path.exists, kept_files))):
                raise InUse(reason or "the series was changed meanwhile")
            details: RemedyDetails = {"series": series.pattern, "roots": list(cut.roots)}
            self._worker.act(self._action, save.path, bytes_of(cut), text, details)
            self.note_deleted(cut.roots, set(map(os.path.dirname, tree)))
            journalled = True

        try:
            delete_tree(
                cut.roots, tree, self._pause_writers, judge_again, require_surplus, unnoticed=self._action == "thin"
            )
        except (InUse, SwapConflict, OSError) as error:
            if journalled:
                self._worker.failed(self._action, save.path, error)
                remaining = set(filter(os.path.lexists, cut.roots))
                with _DELETED_LOCK:
                    self._deleted -= remaining
            raise
        for path in tree:
            self._spilled_links.unlinked(path)
        self._run.loop.post(partial(self._forget, self._run.mounts.holding(save.path).point, list(tree)))
        self._run.say(text)

    def _report(self, cut: Cut) -> str:
        what = f"{self._run.short(cut.save.path)} ({format_size(bytes_of(cut))})"
        if self._action == "thin":
            return f"deleted the optimizer state of {what}, as --thin allows; its model stays"
        others = " and the other ranks' parts" if cut.roots != cut.save.roots else ""
        left = counted(sum(save.is_whole for save in cut.inspected.saves if save is not cut.save), "whole save")
        return f"deleted {what}{others}, as --keep allows; {left} left"

    def _forget(self, mount: str, paths: list[str]) -> None:
        """Takes deleted paths out of the table, unless the job has used them again or the mount hangs."""
        with contextlib.suppress(OSError):
            gone = self._run.loop.on_mount(mount, lambda: [path for path in paths if not os.path.lexists(path)])
            for path in gone:
                self._run.files.forget(path)


def _age_key(cut: Cut) -> tuple[float, int]:
    """Orders cuts from the oldest. Within a series its own order holds, whatever the clocks say."""
    position = cut.inspected.saves.index(cut.save)
    return max(other.written_at for other in cut.inspected.saves[: position + 1]), position
