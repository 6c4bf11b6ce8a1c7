"""`--notify`: tells someone who is not watching the terminal. The URLs hold secrets, so none is printed or recorded."""

from __future__ import annotations

import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from elbowroom.diagnosis import hold_wording
from elbowroom.diagnosis.damage import damage_lines
from elbowroom.errors import MissingExtra, UsageError
from elbowroom.journal.runs import NOTIFIED
from elbowroom.journal.secrets import redact
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.core.run import JOURNAL, Run
from elbowroom.text import printable
from elbowroom.units import format_duration

if TYPE_CHECKING:
    from elbowroom.journal.records import DamagedFile, HoldRecord, Record, VerdictRecord

_FLUSH_S = 8.0  # at the end; well inside the 30 s that schedulers allow between TERM and KILL
_RETRY_AFTER_S = (2.0, 20.0)
_KEPT_MESSAGES = 20
_NAMED_FILES = 20
# With --spill or --keep a hold can come, and be over at once, with every checkpoint. After one has been reported, the
# next is news only if it lasts, or comes much later.
_LASTING_HOLD_S = 30.0
_QUIET_S = 6 * 3600.0
_SHORTAGES = {"EDQUOT": "Your quota on {} is used up", "EFBIG": "A file has grown too large for {}"}


class Notification(NamedTuple):
    """One message, as apprise takes it."""

    title: str
    body: str
    kind: str  # one of apprise's: warning, success or failure


class Endpoint:
    """One URL, with a thread of its own, so that a dead one delays neither the supervisor nor the other URLs."""

    def __init__(self, url: str, number: int, on_failure: Callable[[str], None]) -> None:
        try:
            import apprise
        except ImportError:
            raise MissingExtra("--notify", "apprise", "notify") from None
        scheme = re.match(r"[a-zA-Z][a-zA-Z0-9]{0,19}://", url)
        self.label = f"--notify URL {number}" + (f" ({scheme[0]}...)" if scheme else "")
        self._apprise = apprise.Apprise(asset=apprise.AppriseAsset(app_id="elbowroom", async_mode=False))
        if not self._apprise.add(url):
            raise UsageError(
                f"{self.label} is not one that apprise can use; they look like ntfys://TOPIC, slack://TOKEN/CHANNEL, "
                "mailtos://USER:PASSWORD@HOST or, for a plain webhook, jsons://HOST/PATH"
            )
        self._on_failure = on_failure
        self._waiting: deque[Notification] = deque(maxlen=_KEPT_MESSAGES)
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None  # not yet: the job is forked after the parts are made

    def send(self, notification: Notification) -> None:
        with self._changed:
            self._waiting.append(notification)
            self._changed.notify()
        if self._thread is None:
            self._thread = threading.Thread(target=self._deliver_all, name="notify", daemon=True)
            self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify()

    def wait(self, deadline: float) -> None:
        if self._thread:
            self._thread.join(max(0.0, deadline - time.monotonic()))
            if self._thread.is_alive():
                self._on_failure(self.label)

    def _deliver_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing.is_set())
                if not self._waiting:
                    return
                notification = self._waiting.popleft()
            if not self._deliver(notification):
                self._on_failure(self.label)

    def _deliver(self, notification: Notification) -> bool:
        title, body, kind = notification
        for pause_s in (*_RETRY_AFTER_S, 0):
            was_closing = self._closing.is_set()
            try:
                if self._apprise.notify(title=title, body=body, notify_type=kind, body_format="text"):
                    return True
            except Exception:  # its message may quote the URL, so it must not reach a traceback
                return False
            if was_closing:
                break
            self._closing.wait(pause_s)
        return False


class Notify(Part):
    """Sends the records that are news to every URL."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._endpoints = [Endpoint(url, number, self._failed) for number, url in enumerate(run.options.notify, 1)]
        self._unreported: dict[str, tuple[float, HoldRecord]] = {}  # holds by mount, and when each becomes news
        self._reported: set[str] = set()
        self._last_hold_at = -math.inf
        self._ending = ""
        self._has_overflowed = False
        self._gpu_levels: set[str] = set()  # those that were sent
        self._damaged: list[DamagedFile] = []
        self._told_damaged: set[str] = set()

    def on_record(self, record: Record) -> None:
        match record["k"]:
            case "forecast" if record["text"]:
                self._send("is running out of room", [record["text"]], "warning")
            case "overflow" if record["peak_bytes"] and not self._has_overflowed:
                self._has_overflowed = True
                text = (
                    f"Memory is nearly full, so memory that is not in use moves to {record['folder']}. The job goes on."
                )
                self._send("is overflowing to disk", [text], "warning")
            case "memory_warning" if record["level"] == "killed":
                self._send("has lost a process, and may hang", [record["text"]], "failure")
            case "memory_warning":
                self._send("is running out of memory", [record["text"]], "warning")
            case "gpu_warning" if record["level"] not in self._gpu_levels:
                self._gpu_levels.add(record["level"])
                self._send("is running out of GPU memory", [record["text"]], "warning")
            case "hold":
                now = time.monotonic()
                due = now + _LASTING_HOLD_S if now - self._last_hold_at < _QUIET_S else now
                self._unreported[record["mount"]] = (due, record)
                self.run.loop.tick_soon(self, self.tick(now))
            case "resume":
                self._unreported.pop(record["mount"], None)
                if record["mount"] in self._reported:
                    self._reported.remove(record["mount"])
                    waited = format_duration(record["held_s"])
                    self._send("resumed", [f"{record['mount']} has room again; the job waited {waited}."], "success")
            case "give_up":
                if self._reported or self._unreported:
                    self._send("gave up waiting", [f"The job gets its error: {record['reason']}."], "failure")
                self._reported.clear()
                self._unreported.clear()
                self._last_hold_at = -math.inf
            case "failure":
                self._unreported.pop(record["mount"], None)
                if record["held_s"] and record["mount"] in self._reported:  # a brief wait, which ends with no `give_up`
                    self._reported.remove(record["mount"])
                    self._send("gave up waiting", [f"The job gets its error for {record['path']}."], "failure")
            case "damaged":
                self._damaged = record["files"]
                if not self._told_damaged:  # any that follow are told together, at the end
                    self._report_damage()
            case "exit":
                self._report_damage()
                self._ending = record["signal"] or f"exit {record['code']}"
            case "verdict":
                self._report_verdict(record)

    def tick(self, now: float) -> float:
        for mount, (due, hold) in list(self._unreported.items()):
            if due <= now:
                del self._unreported[mount]
                self._reported.add(mount)
                self._last_hold_at = now
                self._report_hold(hold)
        return min((due - now for due, _ in self._unreported.values()), default=math.inf)

    def _report_hold(self, hold: HoldRecord) -> None:
        shortage = _SHORTAGES.get(hold["errno"], "{} is full").format(hold["mount"])
        wait = "for as long as it takes" if hold["wait_s"] is None else f"up to {format_duration(hold['wait_s'])}"
        spill = f"; or run: elbowroom room {self.run.id} --spill DIR" if hold.get("can_spill") else "."
        lines = [
            f"{shortage}. Holding {hold['path']}; {hold_wording.WAITING}, {wait}.",
            f"It goes on by itself once there is room{spill}",
        ]
        self._send("is waiting for room", list(map(self.run.without_vain_commands, lines)), "warning")

    def _report_damage(self) -> None:
        if untold := {file["path"] for file in self._damaged} - self._told_damaged:
            self._told_damaged |= untold
            self._send("has damaged files", damage_lines(self._damaged, None, _NAMED_FILES, self.run.id), "failure")

    def _report_verdict(self, verdict: VerdictRecord) -> None:
        if not self._is_first_to_fail(verdict["cause"]):
            return
        lines = [verdict["summary"], *verdict["evidence"], *(f"Fix: {fix}" for fix in verdict["fixes"])]
        cause = "" if verdict["cause"] == "none" else f": {verdict['cause']}, {verdict['confidence']}"
        self._send(f"failed ({self._ending}){cause}", lines, "failure")

    def _is_first_to_fail(self, cause: str) -> bool:
        """Whether no other rank has reported this cause, or that is unknown. When one rank fails, they all do."""
        journal, member = self.run.journal.path, self.run.identity.member
        if journal and member.rank is not None and not member.is_pooled:
            marker = journal.with_name(cause + NOTIFIED)
            try:
                self.run.loop.on_mount(JOURNAL, lambda: marker.touch(0o600, exist_ok=False))
            except OSError as error:
                return not isinstance(error, FileExistsError)
        return True

    def _send(self, what: str, texts: list[str], kind: str) -> None:
        identity = self.run.identity
        run = f"{identity.name} ({identity.run})" if identity.name else identity.run
        body = "\n".join(printable(redact(line)) for text in texts for line in text.splitlines())
        for endpoint in self._endpoints:
            endpoint.send(Notification(printable(f"elbowroom: run {run} on {identity.node} {what}"), body, kind))

    def _failed(self, label: str) -> None:
        self.run.say_once(label, f"a notification could not be delivered to {label}")

    def close(self) -> None:
        deadline = time.monotonic() + _FLUSH_S
        for endpoint in self._endpoints:
            endpoint.close()
        for endpoint in self._endpoints:
            endpoint.wait(deadline)
