"""The supervisor of a process that called `guard()`. It is not that process's parent, so it learns less of its end."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from elbowroom.errors import ElbowroomError
from elbowroom.journal import runs
from elbowroom.journal.liveness import is_local, process_identity, read_exit
from elbowroom.limits.memory import find_memory
from elbowroom.protocol import requests
from elbowroom.supervisor.core.notices import Notices
from elbowroom.supervisor.core.part import JobEnd
from elbowroom.supervisor.core.processes import ProcessTree
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.core.server import Client
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.service import Supervisor
from elbowroom.units import format_duration

if TYPE_CHECKING:
    from elbowroom.protocol.messages import LeaveMessage, LinesReply


def main() -> None:
    gc.freeze()  # see cli/run.py; `guard()` has switched it off for the imports
    gc.enable()
    request = json.load(sys.stdin)
    # The fork leaves the caller's family, so that its wait() and its clean-up of children pass us by.
    if os.fork():
        os._exit(0)
    # Signals are blocked, since Slurm signals every process of a step, and the job may still want to save.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        supervisor = _AttachedSupervisor(request)
        answer = supervisor.start(request["command"])
    except ElbowroomError as error:
        answer = {"refused": str(error)}
    except Exception as error:
        answer = {"failed": repr(error)}
    print(json.dumps(answer), flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if "variables" in answer:
        supervisor.stay_to_the_end()
    os._exit(0)


class _AttachedSupervisor:
    """A supervisor that stays until its process leaves the guard or ends."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._pid = request["pid"]
        self._identity = process_identity(self._pid)
        processes = ProcessTree(self._pid, with_root=True)
        self._supervisor = Supervisor(
            Options(**request["options"]), processes, Notices(), request["command"], on_leave=self._on_leave
        )
        self._run = self._supervisor.run
        self._memory = find_memory(self._pid)
        self._kills_before = self._memory.read().oom_kills
        self._end: JobEnd | None = None
        self._leaver: Client | None = None
        self._left = threading.Event()

    def start(self, command: list[str]) -> dict[str, Any]:
        run = self._run
        _tell_of_killed_forerunner(run)
        self._supervisor.open_journal(command, guest={"pid": self._pid, "identity": self._identity})
        variables = self._supervisor.job_variables(os.environ)
        lines = run.notices.take()
        self._supervisor.start(self._pid)
        return {"run": run.id, "variables": variables, "lines": lines}

    def _on_leave(self, client: Client, message: LeaveMessage) -> None:
        if client.pid != self._pid:
            _answer(client, {})
            return
        self._end = JobEnd(code=1) if message["failed"] else JobEnd()
        if self._supervisor.shm.has_names:  # the process may still use them, and they would go with us
            self._run.shared.observe = self._run.options.observe = True
            _answer(client, {"lingers": True})
            return
        self._run.notices.withhold()
        self._leaver = Client(client.connection.dup(), client.pid)  # outlives the server
        self._left.set()

    def stay_to_the_end(self) -> None:
        while not self._left.wait(0.25) and process_identity(self._pid) == self._identity:
            pass
        was_killed = self._end is None and self._memory.read().oom_kills != self._kills_before
        if self._supervisor.stop(JobEnd(signal=signal.SIGKILL) if was_killed else self._end or JobEnd()):
            self._supervisor.has_finished(None)
        if self._leaver:
            _answer(self._leaver, {"lines": self._run.notices.take()[-200:]})


def _answer(client: Client, reply: LinesReply) -> None:
    requests.answer(client.connection, json.dumps(reply).encode())


def _tell_of_killed_forerunner(run: Run) -> None:
    """Says why the last process guarded in this folder died, since a kernel that the OOM killer took could not."""
    with contextlib.suppress(OSError, ElbowroomError):
        earlier = (past for past in reversed(runs.list_runs(containing=b'"guest"')) if past.start.get("guest"))
        last = next((past for past in earlier if past.start.get("cwd") == run.cwd), None)
        if not last or not _has_ended(last, run.identity.node):
            return
        if all(end and not end["signal"] for end in map(read_exit, last.paths)):
            return
        from elbowroom.diagnosis.runs import explain_run

        verdict = explain_run(last.journals, live=False)
        if verdict.cause != "none":
            ago = format_duration(max(1, time.time() - last.journals[0].records[-1]["t"]))
            run.notices.say((f"the last process guarded here (run {last.id}) died {ago} ago:", *verdict.lines()))


def _has_ended(past: runs.StoredRun, node: str) -> bool:
    guest = past.start["guest"]
    if not is_local(guest["identity"]):
        return past.start.get("node") == node or not past.is_live
    if process_identity(guest["pid"]) == guest["identity"]:
        return False
    deadline = time.monotonic() + 5  # its supervisor may not have noticed yet
    while past.is_live and time.monotonic() < deadline:
        time.sleep(0.05)
    return True
