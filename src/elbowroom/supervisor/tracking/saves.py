"""Follows the job's checkpoints, and records each save, each rotation, and the newest one to resume from."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, cast

from elbowroom.limits.mounts import usable_bytes, usable_inodes
from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.tracking.read_backs import files_of, gone_back_to
from elbowroom.supervisor.tracking.saved_files import SavedFiles
from elbowroom.text import is_within

if TYPE_CHECKING:
    from elbowroom.checkpoints import Checkpoint, SeenFile, Series
    from elbowroom.checkpoints.drift import Drift, Sample
    from elbowroom.checkpoints.globs import Globs
    from elbowroom.journal.records import DropRecord, Record, RoomAtChange, SaveRecord
    from elbowroom.supervisor.core.files import WrittenFile
    from elbowroom.supervisor.core.part import JobEnd
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.tracking.disks import Disks
    from elbowroom.supervisor.tracking.finished_writes import FinishedWrites
    from elbowroom.supervisor.tracking.rotations import Rotations

_SETTLE_S = 5.0  # a first save of several files is taken to have ended after this pause
_DYING_S = 5.0  # from an exception to the end of a Python that has torch loaded
_BUSY_S, _IDLE_S = 0.1, 1.0
_REST_PER_WORK = 400  # keeps this part to a quarter of a percent of a core, however many files there are
_FREE_WORK_S = 0.002
_MOST_UNPLACED = 500
_LOOKED_INTO = 32  # series at a time
_SAMPLING_S = 1.5  # for the weights of a spilled save, which may be in a bucket
_LISTED_ROOTS = 16
_RECORDED_AT_ONCE = 16  # of a burst, since each record has to sum up the mount
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)

# When a save came or went, and a function that counts it and returns its record.
_Change = tuple[float, Callable[[], "SaveRecord | DropRecord"]]


class _Recorded:
    """What the journal has been told of one series."""

    def __init__(self, mount: str) -> None:
        self.mount = mount
        self.count = 0
        self.members: dict[tuple[int, ...], Checkpoint] = {}  # recorded as saved, and still there
        self.file: WrittenFile | None = None  # the largest of the latest save


class Saves(Part):
    """Recognises series of checkpoints among the run's files, and tells the journal of their changes."""

    def __init__(self, run: Run, disks: Disks) -> None:
        self.run = run
        self._disks = disks
        self.newest: str | None = None  # the path in the latest `checkpoint` record
        self._finished_writes: FinishedWrites | None = None
        self._sorted: dict[WrittenFile, tuple[str, bool]] = {}  # a path, and whether it may be a checkpoint's
        self._seen: list[SeenFile] = []
        self._series: list[Series] = []
        self._version = 0
        self._is_settling = False  # a save may become whole just by time passing
        self._awaits_end_mark = False  # from another guard's rank, of which no event tells
        self._has_ended_well = False
        self._published: list[Series] = self._series
        self._recorded: dict[str, _Recorded] = {}
        self._newest_roots: tuple[str, ...] = ()
        self._journal_names_one = False
        self._left_at: dict[str, float] = {}  # when the job removed each path of a recorded checkpoint; 0 if it has not
        self._rest_until = 0.0
        self._is_prompted = False  # an event has brought the next tick forward
        self._thinned: set[str] = set()  # the paths of members

    @cached_property
    def _named(self) -> Globs:
        from elbowroom.checkpoints.globs import Globs

        return Globs()

    @cached_property
    def _may_be_checkpoint(self) -> Callable[[str], bool]:
        from elbowroom.checkpoints import may_be_checkpoint

        return may_be_checkpoint

    @cached_property
    def _rotations(self) -> Rotations:
        from elbowroom.supervisor.tracking.rotations import Rotations

        return Rotations()

    @cached_property
    def _drift(self) -> Drift:
        from elbowroom.checkpoints.drift import Drift, sample_of

        def sample(path: str) -> Sample:
            return self.run.mounts.call(self.run.mounts.holding(path).point, partial(sample_of, path, _SAMPLING_S))

        return Drift(sample)

    def name_saves(self, named: Globs) -> None:
        self.run.loop.assert_here()
        if named.patterns != self._named.patterns:
            self._named, self._sorted, self._seen, self._version = named, {}, [], -1

    def series(self) -> list[Series]:
        """The series among `run.files`, for any thread; others call `catch_up` first. See `Series.is_certain`."""
        return self.run.loop.ask(self._current_series)

    def _current_series(self) -> list[Series]:
        if self._may_have_changed:
            self._recognise()
        return self._series

    @property
    def _may_have_changed(self) -> bool:
        return self._version != self.run.files.version or self._is_waiting

    def _writes(self) -> FinishedWrites:
        from elbowroom.supervisor.tracking.finished_writes import FinishedWrites

        self._finished_writes = self._finished_writes or FinishedWrites(self.run.mounts)
        return self._finished_writes

    def _candidates(self) -> list[WrittenFile]:
        known, self._sorted, candidates = self._sorted, {}, []
        for file in self.run.files.all():
            verdict = known.get(file)
            if not verdict or verdict[0] is not file.path:
                verdict = (file.path, self._may_be_saved(file.path))
            self._sorted[file] = verdict
            if verdict[1]:
                candidates.append(file)
        return candidates

    def _recognise(self) -> None:
        from elbowroom.checkpoints import recognise
        from elbowroom.supervisor.tracking.finished_writes import others_end_marks

        self._version, candidates = self.run.files.version, self._candidates()
        seen = self._writes().describe(candidates)
        if self.run.identity.may_have_peers:
            self._awaits_end_mark = True
            with contextlib.suppress(OSError):
                marks, self._awaits_end_mark = self.run.loop.on_mount("shards", partial(others_end_marks, list(seen)))
                seen += marks
        settled_before = math.inf if self._has_ended_well else time.time() - _SETTLE_S
        if seen != self._seen or self._is_settling:
            homes = {self.run.cwd or "", *(file.mount for file in candidates)}
            found = recognise(seen, settled_before=settled_before, named=self._named, homes=homes)
            if self._look_inside(found):
                self._recognise()
                return
            self._drift.is_waiting = False
            self._seen, self._series = seen, [self._as_the_run_knows(series) for series in found]
            last_members = [series.members[-1] for series in self._series]
            self._is_settling = any(not last.is_whole and last.written_at >= settled_before for last in last_members)
            self._is_settling |= self._drift.is_waiting
            self._set_aside_data(candidates, settled_before)

    def _may_be_saved(self, path: str) -> bool:
        return self._may_be_checkpoint(path) or bool(self._named.save_holding(path))

    def _look_inside(self, found: list[Series]) -> bool:
        """Where names leave a doubt, the oldest files may settle it. Whether one has shown something new."""
        from elbowroom.checkpoints.signs import in_doubt

        files = [file for checkpoint in in_doubt(found) for file in files_of(checkpoint, self.run.files)[:1]]
        return sum(map(self._writes().look_inside, files[:_LOOKED_INTO])) > 0

    def _as_the_run_knows(self, series: Series) -> Series:
        """Adds what no name or size shows: how the weights move, what `--thin` has done, and how the job rotates."""
        from dataclasses import replace

        series = self._drift.settled(series)
        members = tuple(replace(m, is_whole=False) if m.path in self._thinned else m for m in series.members)
        own = [checkpoint for checkpoint in members if checkpoint.is_the_jobs]
        by_job = series.is_certain and self._rotations.is_out_of_order(series, own)
        return replace(series, members=members, is_ranked=series.is_ranked or by_job, is_ranked_by_job=by_job)

    def _without_foreign(self, all_series: list[Series]) -> list[Series]:
        """Leaves out the saves that `--checkpoints` has only named, since the journal tells of this run's."""
        from dataclasses import replace

        found = []
        for series in all_series:
            if series.is_named:
                own = (m for m in series.members if not any(f.is_foreign for f in files_of(m, self.run.files)))
                found.append(replace(series, members=tuple(own)))
            else:
                found.append(series)
        return [series for series in found if series.members]

    def _set_aside_data(self, candidates: list[WrittenFile], settled_before: float) -> None:
        """Drops the candidates that are in no series, so that thousands of cached tensors are turned down only once."""
        used = {file.path for series in self._series for checkpoint in series.members for file in checkpoint.files}
        unused = [file for file in candidates if file.path not in used and file.changed_at < settled_before]
        if len(unused) > _MOST_UNPLACED:
            self._sorted |= {file: (file.path, False) for file in unused}

    @property
    def _is_waiting(self) -> bool:
        return (
            self._is_settling
            or self._awaits_end_mark
            or bool(self._finished_writes and self._finished_writes.is_waiting)
        )

    def on_event(self, event: Event) -> None:
        kind = event.kind
        if kind == EventKind.WRITE:
            if self._thinned:  # a run that has gone back may write the same save anew
                self._thinned = {root for root in self._thinned if not is_within(event.path, root)}
        elif kind in (EventKind.UNLINK, EventKind.RENAME):
            self._rotations.removed(event.path, self._named)
            if event.path in self._left_at:
                self._left_at[event.path] = time.time()
        elif kind == EventKind.LINK:
            self._follow_link(event)
        else:
            return
        for root in self._newest_roots:
            if self._rest_until and is_within(event.path, root):
                self._rest_until = 0.0  # the journal must not go on naming a file that is being overwritten
                self._is_prompted = False
        if not self._is_prompted:
            self._is_prompted = True
            self.run.loop.tick_soon(self, max(_BUSY_S / 2, self._rest_until - time.monotonic()))

    def _follow_link(self, event: Event) -> None:
        """timm writes `last.pth.tar`, and gives that file its numbered name by a hard link."""
        file = self.run.files.get(event.path)
        if file and not file.stand_in and self._may_be_saved(event.other) and _is_numbered_anew(event):
            self.run.files.add_second_name(file, event.other)

    def on_record(self, record: Record) -> None:
        if record["k"] == "remedy" and record["action"] == "thin":
            self._thinned.add(record["path"])
        elif record["k"] == "remedy_failed" and record["action"] == "thin":
            self._thinned.discard(record["path"])

    def tick(self, now: float) -> float:
        began = time.thread_time()
        is_first = self._finished_writes is None  # pays for the imports
        try:
            self._publish()
        finally:
            self._is_prompted = False
        rest_s = 0.0 if is_first else max(0.0, time.thread_time() - began - _FREE_WORK_S) * _REST_PER_WORK
        self._rest_until = now + min(rest_s, 60.0)
        is_busy = self._is_waiting and any(file.written_at > time.time() - _SETTLE_S for file in self._seen)
        return max(_BUSY_S if is_busy else _IDLE_S, self._rest_until - now)

    def finish(self, end: JobEnd) -> None:
        if self._may_have_changed:
            # How the job ended bears on the files that it had closed.
            self._writes().update(self._candidates(), has_succeeded=end.code == 0)
        if self._finished_writes and end.failed:
            was_interrupted = end.signal in _INTERRUPTS or (end.code or 0) - 128 in _INTERRUPTS
            if end.signal != signal.SIGKILL:  # which closes nothing while the writer still looks alive
                self._finished_writes.job_failed(time.time() - _DYING_S, was_interrupted=was_interrupted)
        elif self._finished_writes and end.code == 0:
            self._finished_writes.job_succeeded()
            self._has_ended_well = True
        self._is_settling = self._finished_writes is not None
        self._publish(last=True)

    def _publish(self, *, last: bool = False) -> None:
        all_series = self.series()
        if all_series is self._published:
            return
        from elbowroom.checkpoints import newest_whole
        from elbowroom.checkpoints.pieces import name_as_a_whole

        self._published, all_series = all_series, self._without_foreign(all_series)
        self._record_changes(all_series)
        newest = newest_whole(all_series)
        self._newest_roots = newest.roots if newest else ()
        path = name_as_a_whole(newest.roots) if newest else None
        if path != self.newest or (last and path):
            self.newest = path
            was_written = self.run.record({"k": "checkpoint", "path": path}, essential=last)
            if self._journal_names_one and not was_written:  # the budget is spent; a stale path is worse than none
                self.run.record({"k": "checkpoint", "path": None}, essential=True)
            self._journal_names_one = was_written and path is not None

    def _unrecorded(self, series: Series) -> list[Checkpoint]:
        recorded = self._recorded[series.pattern].members if series.pattern in self._recorded else {}
        return [save for save in series.members if save.is_whole and _is_news(save, recorded.get(save.step))]

    def _record_changes(self, all_series: list[Series]) -> None:
        """Records saves and drops in their order, since a job that deletes before it saves needs less room."""
        changes = sorted([*self._drops(all_series), *self._new_saves(all_series)], key=lambda change: change[0])
        if not changes:
            return
        self.run.files.refresh()
        members = (checkpoint for series in self._published for checkpoint in series.members)
        files = SavedFiles(file for checkpoint in members for file in files_of(checkpoint, self.run.files))
        for position, (_, apply) in enumerate(changes):
            record = apply()
            if position >= len(changes) - _RECORDED_AT_ONCE:
                files.set_recorded(self._recorded_saves())
                self.run.record(cast("SaveRecord | DropRecord", record | self._room(record["mount"], files)))
        self._left_at = {path: self._left_at.get(path, 0.0) for save in self._recorded_saves() for path in _paths(save)}

    def _recorded_saves(self) -> list[Checkpoint]:
        return [save for recorded in self._recorded.values() for save in recorded.members.values()]

    def _drops(self, all_series: list[Series]) -> Iterator[_Change]:
        present = {series.pattern: {checkpoint.step for checkpoint in series.members} for series in all_series}
        for pattern, recorded in self._recorded.items():
            gone = [m for step, m in recorded.members.items() if step and step not in present.get(pattern, ())]
            if gone:
                times = [self._left_at.get(path, 0.0) for checkpoint in gone for path in _paths(checkpoint)]
                yield max(times) or math.inf, partial(self._count_drop, pattern, gone, any(times))

    def _new_saves(self, all_series: list[Series]) -> Iterator[_Change]:
        for series in all_series:
            if series.is_numbered and series.pattern in self._recorded:
                known = self._recorded[series.pattern].members  # a first save may have been recorded between its files
                known |= {m.step: m for m in series.members if m.is_whole and m.step in known}
            unrecorded = self._unrecorded(series)
            certain = bool(unrecorded) and self._may_be_pruned(series)  # once, since it goes through all members
            for checkpoint in unrecorded:
                largest = max(files_of(checkpoint, self.run.files), key=attrgetter("size"), default=None)
                if largest:
                    yield largest.opened_at, partial(self._count_save, checkpoint, series, largest, certain)

    def _count_drop(self, pattern: str, gone: list[Checkpoint], by_job: bool) -> DropRecord:
        recorded = self._recorded[pattern]
        size_bytes = sum(recorded.members.pop(checkpoint.step).size_bytes for checkpoint in gone)
        return {
            "k": "drop",
            "mount": recorded.mount,
            "series": pattern,
            "count": len(gone),
            "bytes": size_bytes,
            "by": "job" if by_job else "keep" if self.run.options.keep else "other",
        }

    def _count_save(self, checkpoint: Checkpoint, series: Series, file: WrittenFile, certain: bool) -> SaveRecord:
        recorded = self._recorded.setdefault(series.pattern, _Recorded(file.mount))
        is_staged = not checkpoint.step and recorded.file not in (None, file)
        recorded.count, recorded.file = recorded.count + 1, file
        recorded.members[checkpoint.step] = checkpoint
        return {
            "k": "save",
            "mount": file.mount,
            "series": series.pattern,
            "path": checkpoint.path,
            "roots": list(checkpoint.roots) if 1 < len(checkpoint.roots) <= _LISTED_ROOTS else None,
            "step": list(checkpoint.step),
            "number": recorded.count,
            "saved_at": round(checkpoint.written_at, 3),
            "bytes": checkpoint.size_bytes,
            "files": len(checkpoint.files),
            "kept": len(recorded.members),
            "staged": is_staged,
            "certain": certain,
        }

    def recorded_checkpoint(self, record: SaveRecord) -> Checkpoint | None:
        self.run.loop.assert_here()
        recorded = self._recorded.get(record["series"])
        return recorded.members.get(tuple(record["step"])) if recorded else None

    def _may_be_pruned(self, series: Series) -> bool:
        """Whether `--keep` could apply, as far as can be told without the disk. `elbowroom plan` goes by it."""
        from elbowroom.checkpoints.retention import against_pattern

        is_followed = self.run.events_are_complete and not gone_back_to(series, self.run.files)
        return is_followed and not against_pattern(series)

    def _room(self, mount: str, files: SavedFiles) -> RoomAtChange:
        """The mount as it would be with only the saves recorded so far, which leaves out one that is being written."""
        try:
            sample = self._disks.sample(mount)
        except OSError:
            return {}
        saved_count, saved_bytes = files.saved(mount)
        ahead_count, ahead_bytes = files.ahead(mount)
        inodes = usable_inodes(sample)
        return {
            "free_bytes": usable_bytes(sample) + ahead_bytes,
            "run_bytes": sample["run_bytes"] - ahead_bytes,
            "saved_bytes": saved_bytes,
            "free_inodes": None if inodes is None else inodes + ahead_count,
            "run_files": sample["run_files"] - ahead_count,
            "saved_files": saved_count,
        }


def _is_news(save: Checkpoint, recorded: Checkpoint | None) -> bool:
    """A save without a number is a new one each time that it is written."""
    return not recorded or (not save.step and save.written_at > recorded.written_at)


def _is_numbered_anew(link: Event) -> bool:
    from elbowroom.checkpoints.names import read_name

    old, new = (read_name(os.path.basename(path)) for path in (link.path, link.other))
    return bool(new.numbers) and (not old.numbers or bool(old.words & {"tmp", "temp"}))


def _paths(checkpoint: Checkpoint) -> list[str]:
    return [*checkpoint.roots, *(file.path for file in checkpoint.files)]
