"""Puts a supervisor together from its parts, routes what the job sends, and ends with the verdict."""

from __future__ import annotations

import gc
import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from elbowroom.diagnosis.folders import folder_variables
from elbowroom.errors import ElbowroomError
from elbowroom.journal import give_up_reasons, runs
from elbowroom.journal.liveness import HEARTBEAT_S, SHARED_HEARTBEAT_S
from elbowroom.limits.rlimits import raise_own_limits, read_rlimits
from elbowroom.protocol import requests
from elbowroom.protocol.shared_state import GIVEN_UP_ON_SIGNAL
from elbowroom.supervisor.cluster.cluster import Cluster
from elbowroom.supervisor.core.notices import Notices
from elbowroom.supervisor.core.part import JobEnd, Part
from elbowroom.supervisor.core.preload import job_variables
from elbowroom.supervisor.core.processes import ProcessTree
from elbowroom.supervisor.core.run import JOURNAL, Run
from elbowroom.supervisor.core.sandboxes import Sandboxes
from elbowroom.supervisor.core.server import Client, Server
from elbowroom.supervisor.holds.conversations import Conversations
from elbowroom.supervisor.holds.holds import Holds
from elbowroom.supervisor.identity.run_id import identify, start_record
from elbowroom.supervisor.memory.monitor import MemoryMonitor
from elbowroom.supervisor.monitors.blind_spots import BlindSpots
from elbowroom.supervisor.monitors.exceptions import Exceptions
from elbowroom.supervisor.monitors.forecasts import Forecasts
from elbowroom.supervisor.monitors.gpu import Gpus
from elbowroom.supervisor.monitors.lost_data import LostData
from elbowroom.supervisor.monitors.notebooks import Notebooks
from elbowroom.supervisor.monitors.outer_run import OuterRun
from elbowroom.supervisor.monitors.output_room import OutputRoom
from elbowroom.supervisor.monitors.raised_limits import RaisedLimits
from elbowroom.supervisor.monitors.unseen_writers import UnseenWriters
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.remedies.remedies import Remedies
from elbowroom.supervisor.shm.shared_memory import FileSpill, SharedMemory
from elbowroom.supervisor.tracking.disks import Disks
from elbowroom.supervisor.tracking.expected_sizes import ExpectedSizes
from elbowroom.supervisor.tracking.runaway import Runaways
from elbowroom.supervisor.tracking.saves import Saves

if TYPE_CHECKING:
    from elbowroom.journal.records import Guest, LimitsRecord, StartRecord
    from elbowroom.protocol.messages import LeaveMessage, Message

Arguments = ParamSpec("Arguments")
P = TypeVar("P", bound=Part)

_STUCK_S = 15.0
_BUSY_SHARE, _MOST_BUSY_WAITS = 0.03, 8  # a service thread that uses this much of a core is slow, not stuck
_SAME_PRESS_S = 0.2  # a launcher may pass on the signal that the terminal has already sent
_INSISTING_S = 30.0


class _Heartbeat(Part):
    """Touches the journal, to show other nodes that the run is live, and tries again to write what is pending."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def tick(self, now: float) -> float:
        self.run.loop.on_mount(JOURNAL, self.run.journal.heartbeat)
        is_urgent = self.run.identity.is_on_cluster or not self.run.journal.path
        return SHARED_HEARTBEAT_S if is_urgent else HEARTBEAT_S


class Supervisor:
    """A run's parts and threads. No thread starts before `start`, so the job can be forked until then."""

    def __init__(
        self,
        options: Options,
        processes: ProcessTree,
        notices: Notices,
        command: Sequence[str] = (),
        on_leave: Callable[[Client, LeaveMessage], None] | None = None,
    ) -> None:
        self.run = run = Run(options, identify(options.name, command), processes, notices)
        self.signals: list[str] = []
        self._on_leave = on_leave  # answers when it is ready
        self._sandboxes = Sandboxes(run)
        self._server = Server(run.socket_name, self._sandboxes.on_other_user)
        self._finishing, self._finished = threading.Event(), threading.Event()
        self._end: JobEnd | None = None
        self._interrupted_at = -math.inf
        run.shared.observe = options.observe
        self._bugs: list[tuple[Exception, str]] = []
        disks = Disks(run)
        self._holds = holds = Holds(run, disks)
        self.shm = SharedMemory(run, self._disk_folder_for, _shm_spill)
        self._conversations = Conversations(run.loop, holds)
        run.loop.parts += [disks, holds, self.shm, _Heartbeat(run)]
        self._add(Exceptions, run)
        self._notebooks = self._add(Notebooks, run, holds)
        self._add(RaisedLimits, run)
        self._add(OuterRun, run)
        self._add(OutputRoom, run, disks)
        self._add(LostData, run)
        if blind_spots := self._add(BlindSpots, run):
            self._add(UnseenWriters, run, disks, blind_spots.running)
        saves = self._add(Saves, run, disks)
        holds.count_in(saves)
        if saves:
            self._add(ExpectedSizes, run, saves)
        runaways = self._add(Runaways, run)
        remedies = self._add(Remedies, run, disks, holds, saves, runaways)
        remedy_calls = (remedies.make_room_ahead, remedies.would_prune, remedies.would_spill) if remedies else ()
        self._add(Forecasts, run, disks, holds, *remedy_calls)
        self._memory = self._add(MemoryMonitor, run, disks)
        self._add(Gpus, run)
        self._add(Cluster, run, holds)
        if options.notify:
            from elbowroom.supervisor.monitors.notify import Notify

            self._add(Notify, run)

    def _add(self, make: Callable[Arguments, P], *args: Arguments.args, **kwargs: Arguments.kwargs) -> P | None:
        """Makes a part that the run can do without; None if that fails. Parts are asked in the order of these calls."""
        try:
            part = make(*args, **kwargs)
        except ElbowroomError:
            raise
        except Exception as error:
            self._bugs.append((error, f"{make.__name__} is switched off"))
            return None
        self.run.loop.parts.append(part)
        return part

    def _disk_folder_for(self, pid: int, size_bytes: int) -> str | None:
        return self._memory.disk_folder_for(pid, size_bytes) if self._memory else None

    def open_journal(self, command: Sequence[str], guest: Guest | None = None) -> None:
        run = self.run
        start: StartRecord = {"k": "start", **start_record(run.identity, command, run.options, self._holds.wait_s)}
        start["socket"] = run.socket_name
        if guest:
            start["guest"] = guest
        run.record(start, essential=True)
        limits: LimitsRecord = {"k": "limits", "rlimits": read_rlimits(), "platform": run.platform}
        limits["folders"] = folder_variables(os.environ)  # `explain` may run in another shell, or on another node
        run.record(limits, essential=True)
        if not run.journal.path:
            run.has_no_records = True
            run.say(
                "there is nowhere to write this run's records: the job is guarded, but no other command will find it",
                "  set ELBOWROOM_HOME to a folder that you can write",
            )
        for bug in self._bugs:
            run.report_bug(*bug)

    def job_variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to the job's environment."""
        variables = job_variables(self.run, environment)
        for part in self.run.loop.parts:
            part.before_job()
            variables |= part.job_environment()
        return variables

    def start(self, job_pid: int) -> None:
        self.run.job_pid = job_pid
        # Each lifted segment and each held call costs a descriptor, and the job's threads count against our limit too.
        raise_own_limits()  # the job has started, so it keeps its own
        self.run.notices.start()
        threading.Thread(target=self._take_requests, name="server", daemon=True).start()
        threading.Thread(target=self._serve, name="service", daemon=True).start()

    def on_signal(self, number: int) -> None:
        """The supervisor received a signal that the job gets too."""
        name = signal_name(number)
        if name not in self.signals:
            self.signals.append(name)
        if number in (signal.SIGINT, signal.SIGTERM):
            reason = give_up_reasons.CTRL_C if number == signal.SIGINT else give_up_reasons.SIGTERM
            self.run.loop.post(lambda: self._holds.give_up(reason))
            self.run.shared.given_up = GIVEN_UP_ON_SIGNAL  # at once, whatever the service thread is busy with
        if number == signal.SIGINT:
            since_s, self._interrupted_at = time.monotonic() - self._interrupted_at, time.monotonic()
            if _SAME_PRESS_S < since_s < _INSISTING_S:
                message: Message = {"type": "give_up", "reason": give_up_reasons.CTRL_C_TWICE}
                self.run.loop.post(lambda: self.run.loop.deliver(message, 0))

    def stop(self, end: JobEnd) -> bool:
        """Begins the last steps. False if the service thread is stuck, most likely on a hung mount."""
        self._end = end
        self.run.loop.stop()
        for _ in range(_MOST_BUSY_WAITS):
            cpu_s = time.process_time()
            if self._finishing.wait(_STUCK_S):
                return True
            if time.process_time() - cpu_s < _STUCK_S * _BUSY_SHARE:
                break
        return False

    def has_finished(self, timeout_s: float | None) -> bool:
        return self._finished.wait(timeout_s)

    def _take_requests(self) -> None:
        try:
            self._server.serve(self._on_packet)
        except Exception as error:
            self.run.report_bug(error, "nothing is guarded any more")

    def _on_packet(self, client: Client, packet: bytes) -> None:
        """Routes a packet. The server's thread touches no disk, so shared memory is served even when a mount hangs."""
        run = self.run
        if packet.startswith(b"{"):
            run.loop.post(lambda: self._on_message(client, packet))
        elif not packet:
            self._conversations.end(client, resumed=False)
            self.shm.hung_up(client)
        elif len(packet) >= requests.REQUEST_BYTES:
            request = self._sandboxes.screen(client, requests.parse_request(packet))
            if request:
                self._on_request(client, request)

    def _on_request(self, client: Client, request: requests.Request) -> None:
        if request.type == requests.RequestType.HOLD and self.shm.is_lifted(request):  # nothing waits for /dev/shm
            requests.answer(client.connection, requests.FAIL)
        elif not self._conversations.take(client, request):
            self.shm.on_request(client, request)

    def _on_message(self, client: Client, packet: bytes) -> None:
        try:
            message = json.loads(packet)
        except ValueError:
            return
        if message.get("type") == "listen":
            self.run.notices.add_listener(client, self._notebooks.relay if self._notebooks else None)
        elif message.get("type") == "leave" and self._on_leave:
            self._on_leave(client, message)
        elif "type" in message:
            reply = self.run.loop.deliver(message, client.pid)
            requests.answer(client.connection, json.dumps(reply or {}).encode())

    def _serve(self) -> None:
        run = self.run
        try:
            run.loop.serve()
            self._finishing.set()
            self._finish(self._judged(self._end or JobEnd()))
        except Exception as error:
            run.report_bug(error, "nothing is guarded any more")
        finally:
            run.shared.closed = 1
            self._server.shut()
            self._finishing.set()
            run.notices.flush(2)
            self._finished.set()

    def _judged(self, end: JobEnd) -> JobEnd:
        """The end that counts. Ray ends every worker with status 1 or a signal, also when all its tasks succeeded."""
        if not self.run.identity.member.is_pooled or end.code == 0:
            return end
        journal = self.run.journal.read_back()
        was_short = journal.last("failure") or journal.last("oom_kill") or self._holds.waiting
        return end if was_short or end.signal not in (None, signal.SIGKILL, signal.SIGTERM) else JobEnd()

    def _finish(self, end: JobEnd) -> None:
        gc.freeze()  # the process is about to end, so collections need not go over the file table again and again
        run = self.run
        self._server.drain()
        run.shared.closed = 1  # what the job left running goes on unguarded
        run.loop.catch_up()
        run.loop.run_tasks()
        run.loop.tell(lambda part: part.finish(end))
        name, age_s = signal_name(end.signal) if end.signal else None, round(run.age_s, 3)
        run.record(
            {"k": "exit", "code": end.code, "signal": name, "duration_s": age_s, "signals": self.signals},
            essential=True,
        )
        run.mounts.await_late_calls(JOURNAL)
        if end.failed:
            from elbowroom.diagnosis.own_end import explain_own_end

            verdict, is_news = explain_own_end(run.journal.read_back())
            run.record(verdict.to_record(), essential=True)
            if is_news:
                run.notices.say(tuple(verdict.lines()))
        run.loop.run_tasks()
        run.loop.tell(lambda part: part.close())
        run.journal.close()
        if run.journal.path:
            runs.prune(run.journal.path.parents[2])


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _shm_spill(run: Run) -> FileSpill:
    from elbowroom.supervisor.remedies.spill.shm import ShmSpill

    return ShmSpill(run)
