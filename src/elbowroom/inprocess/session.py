"""One process's link to its supervisor, from `guard()` until it leaves."""

from __future__ import annotations

import contextlib
import json
import os
import runpy
import subprocess
import sys
from typing import TYPE_CHECKING, Any, cast

from elbowroom.errors import UsageError
from elbowroom.injob import channel, crash
from elbowroom.inprocess import library
from elbowroom.inprocess.cells import Cells
from elbowroom.limits.procfs import why_no_proc
from elbowroom.supervisor.core.preload import BOOT_FOLDER
from elbowroom.supervisor.options import OPTIONS, Options
from elbowroom.text import folded

if TYPE_CHECKING:
    from elbowroom.protocol.messages import HoldsReply, JoinMessage, JoinReply, LeaveMessage, LinesReply, RoomMessage

_CHANGEABLE = ("wait", "spill", "keep", "thin", "checkpoints")  # by a later `guard()`
_START = (
    "import gc, json, sys; gc.disable(); sys.path[:] = json.loads(sys.argv[1]); "
    "from elbowroom.supervisor.entry.attached import main; main()"
)


def say(*lines: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        for piece in (piece for line in lines for piece in folded(line)):
            print(f"elbowroom: {piece}", file=sys.stderr, flush=True)


def is_own_process() -> bool:
    """Whether this Python is a supervisor or an `elbowroom` command, which run the user's sitecustomize like any other.

    A variable would not do as the sign: it would reach the jobs that an `--on-full` command starts.
    """
    arguments = iter(sys.orig_argv[1:])
    for argument in arguments:
        if argument in ("-W", "-X"):
            next(arguments, None)
        elif not argument.startswith("-"):  # the script, or what follows -m or -c
            return argument == _START or os.path.basename(argument) == "elbowroom"
    return False


class Session:
    """A guarded process's side of its run."""

    def __init__(self, run: str, replaced: dict[str, str | None]) -> None:
        self.run = run
        self.pid = os.getpid()
        self._socket = os.environ["ELBOWROOM_SOCKET"]
        self._replaced = replaced  # what the variables that we set held before
        self._set = {name: os.environ[name] for name in replaced}
        self._cells = Cells.attach(self._socket, say)

    @classmethod
    def begin(cls, options: Options) -> Session | None:
        if joined := _join(options, None):
            if not joined["observe"]:
                os.environ.pop("ELBOWROOM_ONLY_OBSERVING", None)
            library.attach_if_missing(say)
            return cls(joined["run"], {})
        answer = _start_supervisor(options)
        if "refused" in answer:
            raise UsageError(answer["refused"])
        if "variables" not in answer:
            say(f"the supervisor did not start ({answer['failed']}), so this process is not guarded")
            return None
        replaced = {name: os.environ.get(name) for name in answer["variables"]}
        os.environ.update(answer["variables"])
        say(*answer["lines"])
        if "LD_PRELOAD" in replaced and (reason := library.attach()):
            say(f"cannot attach to this process ({reason}), so it is only watched; its children are guarded")
        runpy.run_path(os.path.join(BOOT_FOLDER, "sitecustomize.py"))
        return cls(answer["run"], replaced)

    def change(self, options: Options) -> bool:
        """Hands new options to the supervisor. False when that is gone."""
        return _join(options, self._socket) is not None

    def leave(self, error: BaseException | None) -> None:
        if self._cells:
            self._cells.detach()
        if isinstance(error, Exception):
            crash.report(error)
        message: LeaveMessage = {"type": "leave", "failed": isinstance(error, Exception)}
        # No time limit: files may be on their way home.
        answer = cast("LinesReply", channel.ask(message, None, self._socket) or {})
        say(*answer.get("lines", ()))
        if answer.get("lingers"):
            os.environ["ELBOWROOM_ONLY_OBSERVING"] = "1"
            return
        for name, before in self._replaced.items():
            if os.environ.get(name) == self._set[name]:
                del os.environ[name]
                os.environ.update({} if before is None else {name: before})


def _join(options: Options, socket_name: str | None) -> JoinReply | None:
    """Hands the options to a supervisor that is already there."""
    join: JoinMessage = {"type": "join", "wait_s": options.wait_s}
    answer = cast("JoinReply | None", channel.ask(join, 30, socket_name))
    if not answer or "run" not in answer:
        return None
    if options.spill or options.keep or options.thin or options.checkpoints:
        from elbowroom.fileops.spill_store import check_spill_folder

        for folder in options.spill:
            check_spill_folder(folder)
        room: RoomMessage = {"type": "room", "spill": options.spill, "keep": options.keep}
        room["thin"], room["checkpoints"] = options.thin, options.checkpoints
        reply = cast("HoldsReply", channel.ask(room, 30, socket_name) or {})
        if "refused" in reply:
            say(f"run {answer['run']} cannot take up spill or keep: {reply['refused']}")
    fixed = [option.field for option in OPTIONS if option.name not in _CHANGEABLE]
    chosen = [name for name in fixed if getattr(options, name) != getattr(Options(), name)]
    if ignored := [name for name in chosen if name not in answer["chosen"]]:
        say(f"this process is already guarded, as run {answer['run']}, so {' and '.join(ignored)} cannot be changed")
    return answer


def _start_supervisor(options: Options) -> dict[str, Any]:
    """Starts the supervisor as a process of its own, because a held call may keep this one's GIL."""
    request = {"options": vars(options), "pid": os.getpid(), "command": sys.orig_argv}
    stale = ("ELBOWROOM_SOCKET", "ELBOWROOM_PAGE", "ELBOWROOM_ONLY_OBSERVING")
    for name in stale:
        os.environ.pop(name, None)
    if reason := why_no_proc():
        return {"failed": reason}
    search_path = [entry for entry in sys.path if entry and isinstance(entry, str)]
    try:
        started = subprocess.run(
            [sys.executable, "-c", _START, json.dumps(search_path)],
            input=json.dumps(request).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if Cells.in_kernel() else None,
            start_new_session=True,  # out of reach of Ctrl-C and the interrupt button
            timeout=120,
        )
        return dict(json.loads(started.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError, TypeError, subprocess.TimeoutExpired) as error:
        return {"failed": type(error).__name__}
