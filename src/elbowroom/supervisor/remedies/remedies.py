"""The supervisor's part for remedies. It only routes: whatever touches a disk runs on the worker's thread."""

from __future__ import annotations

import math
import os
import time
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.journal import give_up_reasons
from elbowroom.limits.mounts import usable_inodes
from elbowroom.protocol.events import Event, EventKind
from elbowroom.supervisor.core.held_call import HoldState
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.remedies.reserves import Reserves
from elbowroom.supervisor.remedies.safety.best_saves import BestSaves
from elbowroom.supervisor.remedies.safety.early_reads import EarlyReads
from elbowroom.supervisor.remedies.safety.job_links import JobLinks
from elbowroom.supervisor.remedies.worker import Worker

if TYPE_CHECKING:
    from elbowroom.checkpoints import Series
    from elbowroom.journal.records import FailureRecord, HoldRecord, Record, RoomRecord
    from elbowroom.protocol.messages import Message, Reply, RoomMessage
    from elbowroom.supervisor.core.held_call import HeldCall
    from elbowroom.supervisor.core.part import JobEnd
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.holds.holds import Holds
    from elbowroom.supervisor.remedies.earlier_attempts import EarlierAttempts
    from elbowroom.supervisor.remedies.remedy import Remedy
    from elbowroom.supervisor.remedies.safety.objections import Objections
    from elbowroom.supervisor.remedies.toolkit import Toolkit
    from elbowroom.supervisor.tracking.disks import Disks
    from elbowroom.supervisor.tracking.runaway import Runaways
    from elbowroom.supervisor.tracking.saves import Saves

_STALLED_S = 30.0
_HELD_TICK_S = 0.1
_ASK_AGAIN_S = 5.0  # calls can fail by the hundred
_ADVISE_AGAIN_S = 60.0  # advice takes up to a second, and holds can come one after another


class Remedies(Part):
    """Offers held calls to the remedies, which it loads at the first flag, and answers `elbowroom room`."""

    def __init__(self, run: Run, disks: Disks, holds: Holds, saves: Saves | None, runaways: Runaways | None) -> None:
        self.run = run
        self._disks = disks
        self._holds = holds
        self._saves = saves
        self._runaways = runaways
        self._worker = Worker(run)
        self._reserves = Reserves(run, disks, self._worker)
        self._links = JobLinks(run.loop)  # noted from the start, since `room --keep` may come later
        self._best = BestSaves()
        self._reads = EarlyReads(run.files, run.loop)
        self._toolkit: Toolkit | None = None
        self._attempts: EarlierAttempts | None = None
        self._advice: dict[str, tuple[float, list[str]]] = {}
        self._can_spill: dict[str, tuple[float, bool]] = {}
        self._last_lines: list[str] = []
        if run.options.observe:
            return
        if run.options.spill:
            from elbowroom.fileops.spill_store import check_spill_folder

            for folder in run.options.spill:
                check_spill_folder(folder)
        self._allow_remedies()
        if job := os.environ.get("SLURM_JOB_ID"):
            from elbowroom.supervisor.remedies.earlier_attempts import EarlierAttempts

            self._attempts = EarlierAttempts(run, disks, job, self._links, self._series)

    def _allow_remedies(self) -> None:
        options = self.run.options
        if options.remedies or options.checkpoints:
            self._loaded()
        if options.remedies:
            self.run.shared.remedies = 1
            self.run.shared.can_move = bool(options.spill)

    def _loaded(self) -> Toolkit:
        if self._toolkit is None:
            from elbowroom.supervisor.remedies.toolkit import Toolkit

            self._toolkit = Toolkit(
                self.run, self._disks, self._series, self._worker, self._reserves, self._links, self._best, self._saves
            )
        return self._toolkit

    @property
    def _remedies(self) -> tuple[Remedy, ...]:
        return self._toolkit.remedies if self._toolkit else ()

    def _series(self) -> list[Series]:
        return self._saves.series() if self._saves and self._saves.is_on else []

    def _would_feed_runaway(self, hold: HeldCall) -> bool:
        return bool(self._runaways and self._runaways.is_on and self._runaways.is_fed_by_room_for(hold))

    def before_job(self) -> None:
        try:
            if self._attempts or (self._toolkit and self.run.options.spill):
                start = self.run.journal.read_back().start
                if self._attempts:
                    self._attempts.adopt_earlier(start, self._loaded)
                if self.run.options.spill:
                    self._reserves.take_early(start.get("command", []))
            for remedy in self._remedies:
                remedy.take_up_options()
        except Exception as error:
            self.run.report_bug(error, "files of earlier attempts are left alone")
        self._enlist_remedies()

    def _enlist_remedies(self) -> None:
        """Makes them parts of the run, which hear of an event after this one has."""
        parts = self.run.loop.parts
        parts.extend([remedy for remedy in self._remedies if remedy.is_on and remedy not in parts])

    @property
    def _may_act(self) -> bool:
        """Whether no remedy has been switched off. Each relies on what the others have heard."""
        return self.is_on and all(remedy.is_on for remedy in self._remedies)

    def on_event(self, event: Event) -> None:
        if event.kind == EventKind.WRITE:
            self._reserves.wrote(event.path)
        self._links.on_event(event)
        self._reads.on_event(event)

    def on_record(self, record: Record) -> None:
        """Says why Ctrl-C seems to do nothing: a remedy goes on, since the job may be finishing its last save."""
        is_ctrl_c = record["k"] == "give_up" and record["reason"] == give_up_reasons.CTRL_C
        if is_ctrl_c and any(hold.being_remedied for hold in self._holds.waiting.values()):
            self.run.say(
                f"still making room for the job; to stop, Ctrl-C again or: elbowroom room {self.run.id} --give-up"
            )

    def on_hold(self, hold: HeldCall) -> bool:
        if self._reserves.give_back(hold):
            return True
        if not (self._toolkit and self.run.shared.remedies and self._may_act) or self._would_feed_runaway(hold):
            return False
        self._toolkit.rounds.offer(hold)
        self.run.loop.tick_soon(self, _HELD_TICK_S)  # the round may lose the reserve
        return True

    def make_room_ahead(self, mount: str, need_bytes: int) -> None:
        """Spills until the next save fits, on a mount that has run out before."""
        if self._toolkit and self.run.options.spill and self._may_act:
            self._worker.submit(partial(self._toolkit.spill.make_room_ahead, mount, need_bytes))

    def would_prune(self, pattern: str) -> tuple[bool, bool]:
        """Whether `--thin` and `--keep` would delete from a series, once it has saves enough."""
        from elbowroom.supervisor.remedies.prune.dry_run import would_cut

        for series in self._series():
            if series.pattern == pattern:
                would_thin = would_cut(self.run, self._objections(), series, "thin")
                return would_thin, would_cut(self.run, self._objections(), series, "delete")
        return False, False

    def can_spill(self, short: HoldRecord | FailureRecord) -> bool:
        if short["room"] and usable_inodes(short["room"]) == 0 and not short["need_bytes"]:
            return False  # a link takes an inode too
        if self.run.options.spill:
            return True  # the remedy is about to be asked in earnest, and says itself why not
        from elbowroom.supervisor.remedies.spill.dry_run import would_spill

        mount = short["mount"]
        asked_at, answer = self._can_spill.get(mount, (-math.inf, False))
        if time.monotonic() - asked_at > _ASK_AGAIN_S:
            need_bytes = math.inf if short["errno"] == "EFBIG" else short["need_bytes"]
            answer = would_spill(self.run, self._objections(), mount, need_bytes, short["path"])
            self._can_spill[mount] = (time.monotonic(), answer)
        return answer

    def would_spill(self, mount: str) -> bool:
        """Whether `--spill` would move a file from a mount, if it were given."""
        from elbowroom.supervisor.remedies.spill.dry_run import would_spill

        return would_spill(self.run, self._objections(), mount, 1)

    def advice(self, hold: HeldCall) -> list[str]:
        from elbowroom.supervisor.remedies.advice import room_advice

        if self._would_feed_runaway(hold):
            return []
        made_at, lines = self._advice.get(hold.mount, (-math.inf, []))
        if time.monotonic() - made_at > _ADVISE_AGAIN_S:
            lines = room_advice(self.run, self._disks, self._series, self._objections(), hold)
            self._advice[hold.mount] = (time.monotonic(), lines)
        return lines

    def _objections(self) -> Objections:
        """The objections for a dry run, which must not load the remedies."""
        from elbowroom.supervisor.remedies.safety.objections import Objections
        from elbowroom.supervisor.remedies.safety.spilled_links import SpilledLinks

        if self._toolkit:
            return self._toolkit.objections.afresh()
        no_links = SpilledLinks(self.run, self._worker)
        return Objections(self.run, no_links, self._links, best=self._best)

    def on_message(self, message: Message, pid: int) -> Reply | None:
        if message["type"] == "best":
            self._best.on_message(message)
        elif message["type"] == "census":
            return self._answer_peer()
        elif message["type"] == "room":
            return self._answer_room_command(message)
        return None

    def _answer_peer(self) -> Reply:
        from elbowroom.supervisor.remedies.safety.peers import describe_to_peer

        prunes = self.run.options.keep or self.run.options.thin
        judge = self._toolkit.keep.judge_for_peer() if self._toolkit and prunes and self._may_act else None
        return describe_to_peer(self.run, self._saves, judge)

    def _answer_room_command(self, message: RoomMessage) -> Reply:
        if self.run.options.observe:
            return {"refused": "it was started with --observe, which changes nothing"}
        if message.get("spill") or message.get("keep") or message.get("thin") or message.get("checkpoints"):
            self._change_options(message)
        holds = list(self._holds.waiting.values())
        problems = []
        if holds and self._runaways and self._runaways.is_on:
            problems = self._runaways.advice(holds[0])
        if holds and not (problems or self.run.shared.remedies):
            problems = ["none of --spill, --thin and --keep is given"]
        return {
            "held": len(holds),
            "working": any(hold.being_remedied or hold.state == HoldState.NEW for hold in holds),
            "problems": problems or self._worker.problems[-10:],
        }

    def _change_options(self, message: RoomMessage) -> None:
        options = self.run.options
        options.spill = list(dict.fromkeys(options.spill + (message.get("spill") or [])))
        options.checkpoints = list(dict.fromkeys(options.checkpoints + (message.get("checkpoints") or [])))
        options.keep = message.get("keep") or options.keep
        options.thin = message.get("thin") or options.thin
        record: RoomRecord = {"k": "room", "spill": options.spill, "keep": options.keep}
        self.run.record({**record, "thin": options.thin, "checkpoints": options.checkpoints}, essential=True)
        self._allow_remedies()
        self._enlist_remedies()
        self._advice.clear()
        for remedy in self._remedies:
            self._worker.submit(remedy.take_up_options)
        self._holds.offer_anew()

    def tick(self, now: float) -> float:
        self._reserves.top_up()
        if self._attempts:
            self._attempts.record_files()
        if self._holds.waiting and self._worker.stalled_s > _STALLED_S:
            self.run.say_once(
                "stalled", "making room has not advanced for 30s; check whether a filesystem has stopped answering"
            )
        return self._reserves.retry_s

    def finish(self, end: JobEnd) -> None:
        if (self._toolkit or self._worker.has_started) and not self._worker.stop(self._tidy_up, _STALLED_S):
            self._collect_last_lines(may_touch=False)
        if self._attempts:
            self._attempts.record_files(last=True)

    def _tidy_up(self) -> None:
        """The worker's last task."""
        self._reserves.release()
        self._collect_last_lines(may_touch=self._may_act)
        self._reserves.release()  # changing a link takes its reserve anew

    def _collect_last_lines(self, *, may_touch: bool) -> None:
        self._last_lines = [line for remedy in self._remedies for line in remedy.tidy_up(may_touch=may_touch)]

    def close(self) -> None:
        if self._last_lines:
            self.run.say(*self._last_lines)
