"""`elbowroom run` on Linux, from start to exit."""

import contextlib
import os
import sys
import time
from collections.abc import Collection, Sequence
from typing import NoReturn

from elbowroom import libc
from elbowroom.errors import CannotStart, ElbowroomError
from elbowroom.limits.procfs import why_no_proc
from elbowroom.supervisor.core.notices import Notices
from elbowroom.supervisor.core.part import JobEnd
from elbowroom.supervisor.core.processes import ProcessTree
from elbowroom.supervisor.entry.job import Job, exit_like, interrupted
from elbowroom.supervisor.entry.nesting import inherit
from elbowroom.supervisor.monitors.blind_spots import UNSEEN, blind_spot_notice
from elbowroom.supervisor.monitors.launchers import is_launcher
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.service import Supervisor
from elbowroom.text import printable


def run_guarded(command: Sequence[str], options: Options, given_flags: Collection[str] = ()) -> NoReturn:
    environment = _original_environment()
    environment.pop("ELBOWROOM_ONLY_OBSERVING", None)  # an outer run's; this one sets its own
    closed = _plug_standard_descriptors()
    libc.leave_outer_guard()
    libc.adopt_orphans()
    if reason := why_no_proc():
        _run_unguarded(command, environment, reason)
    try:
        options, notice = inherit(options, given_flags)
        supervisor = Supervisor(options, ProcessTree(os.getpid()), Notices(), command)
        supervisor.open_journal(command)
        if notice:
            supervisor.run.say(notice)
        blind_spot = blind_spot_notice(command)
        # In a container or on another node, the library and the hooks could only do harm.
        added = {} if is_launcher(command) else supervisor.job_variables(environment)
        if blind_spot:
            supervisor.run.has_unseen_programs = True
            supervisor.run.say_once(UNSEEN, *blind_spot)
    except ElbowroomError:
        raise
    except Exception as error:
        _run_unguarded(command, environment, repr(error))

    try:
        job = Job(command, environment | added)
    except CannotStart as error:
        supervisor.run.record({"k": "exit", "code": error.exit_code, "signal": None, "duration_s": 0, "signals": []})
        supervisor.run.journal.close()
        raise
    started = False
    with contextlib.suppress(Exception):
        supervisor.run.processes.strangers.add(job.witness.pid)
        _let_go_of({0, 1} - closed)
        supervisor.start(job.pid)
        started = True
    if not started:
        supervisor.run.shared.closed = 1
    end = job.wait(supervisor.on_signal)
    with contextlib.suppress(Exception):
        if started:
            _see_out(supervisor, end)
    exit_like(end)


def _run_unguarded(command: Sequence[str], environment: dict[str, str], reason: str) -> NoReturn:
    with contextlib.suppress(Exception):
        print(f"elbowroom: cannot guard here ({printable(reason)}); the job runs unguarded", file=sys.stderr)
    exit_like(Job(command, environment).wait(lambda number: None))


def _see_out(supervisor: Supervisor, end: JobEnd) -> None:
    if not supervisor.stop(end):
        return
    # Bringing files home can take long, and is safe to cut off. A signal in the first moments was meant for the job.
    began = time.monotonic()
    while not supervisor.has_finished(0.1):
        if interrupted() and time.monotonic() - began > 2:
            return


def _original_environment() -> dict[str, str]:
    """The environment as the caller gave it: in the C locale, Python has added LC_CTYPE to its own."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        environment.pop("LC_CTYPE", None)
        if given:
            environment["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
    return environment


def _plug_standard_descriptors() -> set[int]:
    """Keeps the journal from becoming descriptor 2. What was closed is closed again for the job, on exec."""
    closed = set()
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        closed.add(fd)
    os.close(fd)
    return closed


def _let_go_of(fds: set[int]) -> None:
    """Points the descriptors at /dev/null, so that a pipe's other end learns at once when the job closes it."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd)
    os.close(null)
