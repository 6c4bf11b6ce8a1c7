"""Decides what happens to calls that are short of room: offer them to the remedies, tell the user, give up, re-arm."""

from __future__ import annotations

import contextlib
import errno
import math
import time
from typing import TYPE_CHECKING, cast

from elbowroom.diagnosis import hold_wording
from elbowroom.journal import give_up_reasons
from elbowroom.limits.mounts import usable_bytes, usable_inodes
from elbowroom.protocol import requests
from elbowroom.protocol.events import Event, EventKind
from elbowroom.protocol.shared_state import GIVEN_UP_ON_SIGNAL
from elbowroom.supervisor.core.files import WrittenFile
from elbowroom.supervisor.core.held_call import HeldCall, HoldState
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.core.server import Client
from elbowroom.supervisor.holds.brief import BriefWaits
from elbowroom.supervisor.holds.notice import hold_notice, refusal_notice
from elbowroom.supervisor.options import default_wait_s
from elbowroom.supervisor.tracking.disks import Disks
from elbowroom.supervisor.tracking.file_groups import shape_of
from elbowroom.units import MIB, format_duration

if TYPE_CHECKING:
    from elbowroom.checkpoints import Series
    from elbowroom.journal.records import DiskSample, ErrnoName, FailureRecord, HoldRecord, Record
    from elbowroom.protocol.messages import Message, Reply
    from elbowroom.supervisor.tracking.saves import Saves

_OFFER_AGAIN_S, _ASK_AGAIN_S = 3.0, 0.1  # after a round that made no room, and after one that did
_SETTLE_S = 0.25  # a call that goes on and stops again within this time is still the same hold to the user
_LASTING_ROOM_S = 3.0
_LISTED = 10  # rows of the largest files, when the user asks
_SIGNAL_GRACE_S = 30.0  # what Slurm, Kubernetes and torchrun allow between TERM and KILL


class _Episode:
    """The time from the first call that waits on a mount until the last one has gone on."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.ended: float | None = None
        self.recorded = self.announced = self.failed = False


class _Shortage:
    """A failure after giving up: what has to change before calls wait again."""

    def __init__(self, request: requests.Request, free_bytes: int) -> None:
        self.path = request.path
        self.size_bytes = request.size_bytes
        self.need_bytes = request.need_bytes
        self.free_bytes = free_bytes
        self.room_since: float | None = None


class Holds(Part):
    """Owns the state of every held call. Service thread only."""

    def __init__(self, run: Run, disks: Disks) -> None:
        self.run = run
        self._disks = disks
        # A write that was half done returns short, and the rest comes as a new call. So what the user gave up on is
        # the file, until it is opened anew.
        self._abandoned_paths: set[str] = set()
        self.waiting: dict[Client, HeldCall] = {}
        self._episodes: dict[str, _Episode] = {}
        self._shortages: dict[str, _Shortage] = {}
        self._given_up_at: float | None = None
        self._failed_paths: dict[str, float] = {}
        self._brief = BriefWaits(run)
        self._told_of_refusal: set[str] = set()  # mounts
        self._saves: Saves | None = None
        self._saved_bytes: dict[str, int] = {}  # of each series' latest save
        self.set_wait(default_wait_s() if run.options.wait_s is None else run.options.wait_s)

    def count_in(self, saves: Saves | None) -> None:
        """Lets notices speak of checkpoints."""
        self._saves = saves

    def set_wait(self, seconds: float) -> None:
        self.run.loop.assert_here()
        self.wait_s = seconds
        self.run.shared.set_wait(seconds)
        self.run.shared.holds_all = self.run.options.wait_s is not None

    def time_left_s(self) -> float:
        """How long a hold that begins now may last."""
        latest_end_ms = self.run.shared.latest_end_ms
        return min(self.wait_s, max(0, latest_end_ms / 1000 - time.monotonic()) if latest_end_ms else math.inf)

    def _time_left_for(self, hold: HeldCall) -> float:
        if hold.brief_until is None:
            return self.time_left_s()
        return min(self.time_left_s(), hold.brief_until - hold.began)

    def begin(self, client: Client, hold: HeldCall) -> None:
        if not self.waiting:  # once for a burst of calls, since it takes the sizes of files
            self.run.loop.catch_up(everything=False)
        hold.mount = self._disks.ran_short(hold.path, hold.device)
        self._set_deadline(hold)
        self.waiting[client] = hold
        self._brief.count_time(self.waiting.values())
        self.run.shared.held_calls = len(self.waiting)
        self._close_episodes(hold.began - _SETTLE_S)
        episode = self._episodes.setdefault(hold.mount, _Episode(hold.began))
        episode.ended = None
        if not episode.recorded and self._may_wait(hold):
            episode.recorded = True
            self._record_hold(hold)
        if hold.path in self._abandoned_paths:
            hold.enter(HoldState.ABANDONED)
            self._leave_waiting(hold)
        else:
            self._offer(hold)
        self.run.loop.tick_soon(self)

    def _set_deadline(self, hold: HeldCall) -> None:
        """A call that gets the whole wait gives it to the others on its mount, and the user is told anew."""
        hold.brief_until = self._brief.deadline_for(hold)
        if hold.brief_until is not None:
            return
        brief = [other for other in self.waiting.values() if other.mount == hold.mount and other.brief_until]
        for other in brief:
            other.brief_until = None
            other.send(requests.TRYING if other.state == HoldState.TRYING else requests.WAIT)
        if brief:
            self._episodes[hold.mount] = _Episode(self._episodes[hold.mount].began)

    def _record_hold(self, hold: HeldCall) -> None:
        wait_s = self._time_left_for(hold)
        self._record_short(
            {
                "k": "hold",
                "mount": hold.mount,
                "path": hold.path,
                "call": hold.call,
                "pid": hold.pid,
                "errno": _errno_name(hold.errno),
                "need_bytes": hold.need_bytes,
                "size_bytes": hold.size_bytes,
                "wait_s": None if math.isinf(wait_s) else wait_s,
                "room": self._disks.best_sample(hold.mount),
            }
        )

    def _record_short(self, record: HoldRecord | FailureRecord, *, essential: bool = False) -> None:
        """Records a hold or failure, with what a notification, `status` and the verdict need to advise and blame."""
        record["can_spill"] = any(self.run.loop.each(lambda part: part.can_spill(record)))
        record["unseen"] = self.run.unseen_writes
        self.run.record(record, essential=essential)

    def _may_wait(self, hold: HeldCall) -> bool:
        return self._time_left_for(hold) > 0 and not self.run.shared.given_up

    def _offer(self, hold: HeldCall) -> None:
        if hold.has_left:
            return
        if hold.state == HoldState.WAITING:
            hold.enter(HoldState.RECHECKING)
        else:
            hold.enter(HoldState.TRYING)
            hold.send(requests.TRYING + self._brief.terms(hold))
        if not any(self.run.loop.each(lambda part: part.on_hold(hold))):
            self.remedy_finished(hold, freed_room=False)

    def offer_anew(self) -> None:
        """The user has allowed another remedy."""
        self.run.loop.assert_here()
        self._abandoned_paths.clear()
        for hold in self.waiting.values():
            if hold.state in (HoldState.WAITING, HoldState.RETRYING):
                hold.enter(HoldState.NEW)
                hold.offer_at = 0.0
        self.run.loop.tick_soon(self)

    def remedy_finished(self, hold: HeldCall, freed_room: bool) -> None:
        if hold.being_remedied:
            hold.enter(HoldState.RETRYING if freed_room else HoldState.WAITING)
            hold.offer_at = time.monotonic() + (_ASK_AGAIN_S if freed_room else _OFFER_AGAIN_S)
        if hold.state == HoldState.RETRYING:
            hold.send(requests.RETRY)
        elif hold.active:
            self._leave_waiting(hold)

    def _leave_waiting(self, hold: HeldCall) -> None:
        sample = self._disks.best_sample(hold.mount)
        if hold.errno != errno.EFBIG and hold.need_bytes > sample["total_bytes"] > 0:
            hold.send(requests.FAIL)  # it can never fit, so waiting would only delay the error
            return
        hold.send(requests.WAIT + self._brief.terms(hold))
        episode = self._episodes[hold.mount]
        if self._may_wait(hold) and not episode.announced:
            episode.announced = True
            self.run.loop.catch_up()
            advice = [line for lines in self.run.loop.each(lambda part: part.advice(hold)) for line in lines]
            sample = self._disks.best_sample(hold.mount, fresh_quota=hold.errno == errno.EDQUOT)
            series = self._series()
            notice = hold_notice(self.run, hold, sample, self._time_left_for(hold), series, self._saved_bytes)
            self.run.say(*notice, *(f"  {line}" for line in advice))

    def _series(self) -> list[Series]:
        """The run's series. The loop asks for them, so that a fault in their recognition is not blamed on this part."""
        saves = self._saves
        answers = self.run.loop.each(lambda part: saves.series() if saves and part is saves else [])
        return [series for answer in answers for series in answer]

    def end(self, client: Client, *, resumed: bool) -> None:
        if hold := self.waiting.pop(client, None):
            hold.enter(HoldState.ENDED)
            self.run.shared.held_calls = len(self.waiting)
            self._brief.count_time(self.waiting.values())
            episode = self._episodes[hold.mount]
            episode.failed |= not resumed
            if not resumed and self.run.shared.given_up:  # a call that was held ahead of its error has no failure yet
                self._note_timed_out(time.monotonic() - hold.began)
            if all(other.mount != hold.mount for other in self.waiting.values()):
                episode.ended = time.monotonic()
            self.run.loop.tick_soon(self)

    def failed(self, client: Client, request: requests.Request) -> None:
        """A call got its error. The process waits for this, so that the disk is seen before any clean-up."""
        now, path = time.time(), request.path
        is_first = not self._failed_paths
        self.run.loop.catch_up(everything=is_first)
        mount = self._disks.ran_short(path, request.device)
        if (file := self.run.files.get(path)) and request.inode == file.inode:
            self.run.files.mark_cut_short(file)
        sample: DiskSample | None = None
        with contextlib.suppress(OSError):
            sample = self._disks.sample(mount, fresh_quota=is_first)
        interrupted = request.flags & requests.INTERRUPTED
        if client in self.waiting and not (interrupted or self.run.shared.given_up):
            self._note_refusal(self.waiting[client])
        if sample and (self.run.shared.given_up or interrupted):
            if interrupted:
                self._note_given_up(give_up_reasons.INTERRUPTED)
            else:
                self._note_timed_out(request.held_ms / 1000)
            self._shortages[mount] = _Shortage(request, usable_bytes(sample))
        if now - self._failed_paths.get(path, -math.inf) >= 1:
            if len(self._failed_paths) > 100:
                self._failed_paths.clear()
            self._failed_paths[path] = now
            self._record_failure(client, request, mount, sample, essential=is_first)
        self.run.loop.tick_soon(self)

    def _note_refusal(self, hold: HeldCall) -> None:
        """Says so if the call's brief wait is over: once for each mount, and after each notice of a hold."""
        if hold.brief_until is None:
            return
        self._brief.note_refused(hold)
        episode = self._episodes[hold.mount]
        if episode.announced or hold.mount not in self._told_of_refusal:
            self.run.say(*refusal_notice(self.run, hold, was_announced=episode.announced))
        self._told_of_refusal.add(hold.mount)
        episode.announced = False

    def _record_failure(
        self, client: Client, request: requests.Request, mount: str, sample: DiskSample | None, *, essential: bool
    ) -> None:
        name, is_late = _errno_name(request.errno), bool(request.flags & requests.LATE)
        self._record_short(
            {
                "k": "failure",
                "call": request.call,
                "errno": name,
                "path": request.path,
                "mount": mount,
                "pid": client.pid,
                "size_bytes": request.size_bytes,
                "need_bytes": request.need_bytes,
                "held_s": request.held_ms / 1000,
                "late": is_late,
                "file_size_limit": request.size_limit if request.size_limit >= 0 else None,
                "room": sample,
            },
            essential=essential,
        )
        if is_late and not self.run.options.observe:
            self.run.say_once(
                f"late {mount}",
                f"{self.run.short(request.path)}: {name} from {request.call} on {mount} may belong to an earlier "
                "write, so the job gets it: trying again could hide lost data",
            )

    def give_up(self, reason: str) -> None:
        self.run.loop.assert_here()
        self.run.shared.given_up = 1
        self._note_given_up(reason)
        self._given_up_at = time.monotonic()
        self.run.loop.tick_soon(self)

    def _note_timed_out(self, held_s: float) -> None:
        if self.run.shared.given_up != GIVEN_UP_ON_SIGNAL:  # whose `give_up` is on its way, with the true reason
            self._note_given_up(give_up_reasons.timed_out(held_s))

    def _note_given_up(self, reason: str) -> None:
        if self._given_up_at is None:
            self._given_up_at = time.monotonic()
            self.run.record({"k": "give_up", "reason": reason})
            if any(episode.announced and not episode.ended for episode in self._episodes.values()):
                self.run.say(f"gave up waiting ({reason}); the job gets its error")

    def rearm(self) -> None:
        self.run.loop.assert_here()
        if self._given_up_at is not None:
            self.run.record({"k": "rearm"})
        self.run.shared.given_up = 0
        self.run.shared.rearmed_ms = round(time.monotonic() * 1000)
        self._given_up_at = None
        self._shortages.clear()
        self._abandoned_paths.clear()

    def on_event(self, event: Event) -> None:
        if self._abandoned_paths and event.kind == EventKind.WRITE:
            self._abandoned_paths.discard(event.path)

    def on_record(self, record: Record) -> None:
        if record["k"] == "save":
            self._saved_bytes[record["series"]] = record["bytes"]

    def on_message(self, message: Message, pid: int) -> Reply | None:
        if message["type"] == "cell":
            self._brief.restart()
        if message["type"] == "largest":
            return {"lines": self._largest_files()}
        if message["type"] == "give_up":
            self.give_up(str(message.get("reason", give_up_reasons.ASKED)))
            for hold in self.waiting.values():
                hold.enter(HoldState.ABANDONED)
            self._abandoned_paths.update(hold.path for hold in self.waiting.values() if hold.fd >= 0)
            return {"held": len(self.waiting)}
        return None

    def _largest_files(self) -> list[str]:
        """Lists the largest files on the mounts where calls wait, or else on all that the run has written to."""
        from elbowroom.supervisor.holds.largest import largest_closed_lines

        self.run.loop.catch_up()
        mounts = {hold.mount for hold in self.waiting.values()} or {file.mount for file in self.run.files.own()}
        series = self._series()
        return [line for mount in sorted(mounts) for line in largest_closed_lines(self.run, mount, series, _LISTED)]

    def tick(self, now: float) -> float:
        for hold in list(self.waiting.values()):
            if hold.state in (HoldState.NEW, HoldState.RETRYING, HoldState.WAITING) and now >= hold.offer_at:
                self._offer(hold)
        self._close_episodes(now - _SETTLE_S)
        if self._may_rearm(now):
            self.rearm()
        return 0.05 if self._episodes or self._given_up_at is not None else math.inf

    def _may_rearm(self, now: float) -> bool:
        if self._given_up_at is None or self.waiting:
            return False
        if not self._shortages:
            return now - self._given_up_at > _SIGNAL_GRACE_S
        # Every mount is asked, since each keeps the time from which it has had room.
        have_room = [self._room_is_back(mount, shortage, now) for mount, shortage in self._shortages.items()]
        return all(have_room)

    def _close_episodes(self, ended_before: float) -> None:
        for mount, episode in list(self._episodes.items()):
            if episode.ended is not None and (episode.failed or episode.ended <= ended_before):
                del self._episodes[mount]
                self._record_end(mount, episode, round(episode.ended - episode.began, 3))

    def _record_end(self, mount: str, episode: _Episode, held_s: float) -> None:
        if not episode.failed:
            self.run.record({"k": "resume", "mount": mount, "held_s": held_s})
            if episode.announced:
                self.run.say(f"{hold_wording.RESUMED} after {format_duration(held_s)}")
        elif episode.recorded:
            self.run.record({"k": "hold_end", "mount": mount, "held_s": held_s})

    def _room_is_back(self, mount: str, shortage: _Shortage, now: float) -> bool:
        try:
            sample = self._disks.sample(mount)
        except OSError:
            return True
        gained = usable_bytes(sample) - shortage.free_bytes
        enough = min(max(shortage.need_bytes, 1), MIB)
        if usable_inodes(sample) == 0 or usable_bytes(sample) < enough or (shortage.need_bytes and gained <= 0):
            shortage.room_since = None
            return False
        shortage.room_since = shortage.room_since or now
        # A dying job that deletes its own half-written file has not brought room back, unless it then lives on.
        file = self.run.files.get(shortage.path)
        own_bytes = max(0, shortage.size_bytes - (file.size if file and not file.missing_since else 0))
        return not own_bytes or gained > own_bytes + 65536 or now - shortage.room_since > _LASTING_ROOM_S

    def on_switched_off(self) -> None:
        self.run.stand_down()  # nobody would tell the user about a hold

    def finish(self, end: object) -> None:
        for client in list(self.waiting):
            self.end(client, resumed=False)
        self._close_episodes(math.inf)
        files = self.run.files.all() if self._failed_paths else []
        if files and all(_was_written_since(at, path, files) for path, at in self._failed_paths.items()):
            self.run.record({"k": "recovered"})


def _errno_name(number: int) -> ErrnoName:
    return cast("ErrnoName", errno.errorcode[number])


def _was_written_since(failed_at: float, failed_path: str, files: list[WrittenFile]) -> bool:
    """Whether the job has since written that file, or a later one like it, without an error."""
    alike = [file for file in files if shape_of(file.path) == shape_of(failed_path)]
    latest = max(alike, key=lambda file: file.opened_at, default=None)
    return latest is not None and not latest.cut_short and latest.size > 0 and latest.opened_at > failed_at
