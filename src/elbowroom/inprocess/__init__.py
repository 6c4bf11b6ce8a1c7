"""`elbowroom.guard()`: what `elbowroom run` gives, for a process that is already running."""

import atexit
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from elbowroom.errors import UsageError
from elbowroom.supervisor.options import OPTIONS, resolve_options

if TYPE_CHECKING:
    from elbowroom.inprocess.session import Session

__all__ = ["Guard", "guard", "load_ipython_extension", "unload_ipython_extension"]

_lock = threading.RLock()
_session: "Session | None" = None
_extension_guard: "Guard | None" = None


class Guard:
    """What `guard()` returns. The process is guarded from that call on, whether or not this is used in `with`."""

    def __init__(self, session: "Session | None", *, is_first: bool) -> None:
        self._session = session
        self._is_first = is_first

    @property
    def run(self) -> str | None:
        """The run's id, for `elbowroom status`, `room`, `explain` and `report`. None where nothing can be guarded."""
        return self._session.run if self._session else None

    def close(self) -> None:
        """Ends the guard, if this is the call that began it. Doing so twice is harmless."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        global _session
        with _lock:
            if self._is_first and self._session and self._session is _session and self._session.pid == os.getpid():
                _session = None
                self._session.leave(error)

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(error)

    def __repr__(self) -> str:
        return f"<elbowroom guard of run {self.run}>"


def guard(
    *,
    wait: str | float | None = None,
    spill: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    keep: int | None = None,
    on_full: str | None = None,
    notify: str | Sequence[str] = (),
    observe: bool = False,
    name: str | None = None,
    thin: int | None = None,
    checkpoints: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    overflow: str | os.PathLike[str] | None = None,
    gpu_overflow: str | int | None = None,
) -> Guard:
    """Guards this process and the children that it starts from now on.

    The arguments are the options of `elbowroom run`, and default to the same ELBOWROOM_* variables:

    wait: how long a write waits for room, in seconds or as text such as "10m" or "forever". By default 12 hours,
        but one hour under a scheduler such as Slurm or in CI, and only briefly for caches and logs.
    spill: folders on other filesystems, to which this run's files may be moved when room runs out.
    keep: allows deleting this run's old checkpoints when room runs out, down to this many.
    on_full: a shell command to run when room runs out.
    notify: apprise URLs that are told when room is running out, when a write waits, and when the job fails.
    observe: only record, and change nothing.
    name: a name for the run.
    thin: allows deleting the optimizer state of all but this many of the newest checkpoints when room runs out.
    checkpoints: globs that say which files or folders are checkpoints, whoever wrote them.
    overflow: the folder to which memory goes when RAM runs out, or "off". A local disk by default.
    gpu_overflow: how much host RAM may stand in for a full GPU, in bytes or as text such as "20G", or "off". By default
        what the job's memory limit leaves.

    In a process that is guarded already, by an earlier call or by `elbowroom run`, the run goes on, and takes up
    `wait`, `spill`, `keep`, `thin` and `checkpoints`. Raises ElbowroomError for an argument that cannot be used.
    """
    global _session
    arguments = locals()
    given: dict[str, object] = {option.name: arguments[option.name] for option in OPTIONS}
    given |= {option.name: _texts(option.name, given[option.name]) for option in OPTIONS if option.split}
    given["overflow"] = next(iter(_texts("overflow", overflow)), None)
    options = resolve_options(given)
    if sys.platform != "linux":
        print("elbowroom: the guard needs Linux, so this process is not guarded", file=sys.stderr)
        return Guard(None, is_first=False)
    from elbowroom.inprocess.session import Session, is_own_process

    if is_own_process():
        return Guard(None, is_first=False)
    with _lock:
        if _session and _session.pid == os.getpid():
            if _session.change(options):
                return Guard(_session, is_first=False)
            _session.leave(None)  # its supervisor has died
        _session = Session.begin(options)
        result = Guard(_session, is_first=True)
        atexit.register(lambda: result._close(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)))
        return result


def _texts(argument: str, value: object) -> list[str]:
    """An argument as a list of texts. The error never quotes it, since a URL holds secrets."""
    values = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    texts = []
    for each in values:
        text = os.fspath(each) if isinstance(each, os.PathLike) else each
        if isinstance(text, str):
            texts.append(text)
        elif text is not None:
            raise UsageError(f"{argument} takes text or a list of texts, not {type(text).__name__}")
    return texts


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext elbowroom`"""
    global _extension_guard
    _extension_guard = guard()


def unload_ipython_extension(shell: Any) -> None:
    if _extension_guard:
        _extension_guard.close()
