"""Starts the job and stands in for it: its signals, its stops and its exit status.

The job stays in the supervisor's process group, so the terminal and the shell treat the pair as they would the job.
All of this runs on the main thread with every signal blocked, and depends on no other part of the supervisor.
"""

import contextlib
import errno
import os
import resource
import select
import signal
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from elbowroom.errors import CannotStart
from elbowroom.supervisor.core.part import JobEnd
from elbowroom.supervisor.core.preload import WITNESS

_ALL = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *_STOPS)
_OWN_AFFAIRS = (signal.SIGCHLD, signal.SIGIO, signal.SIGURG, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGXCPU)
_WNOTHREAD = 0x20000000  # leaves programs that other threads have started to those threads
_WITNESS_S = 0.05  # Slurm signals the processes of a step one after another


class _Witness:
    """An idle process beside the job. A signal that it gets too went to the whole group, so the job has it already."""

    def __init__(self, command: Sequence[str]) -> None:
        self.pid = 0
        self._seen: list[tuple[int, int, float]] = []
        self._reports, report_end = os.pipe()
        with contextlib.suppress(OSError):
            # It carries the job's words, so that `pkill -f train.py`, which also finds the supervisor, finds it too.
            actions = [(os.POSIX_SPAWN_DUP2, report_end, 1), (os.POSIX_SPAWN_CLOSE, 0), (os.POSIX_SPAWN_CLOSE, 2)]
            self.pid = os.posix_spawn(WITNESS, ["signal-witness", *command], {}, file_actions=actions)
        os.close(report_end)

    def also_got(self, info: signal.struct_siginfo) -> bool:
        began = time.monotonic()
        while self.pid:
            self._seen = [entry for entry in self._seen if entry[2] > began - 1]
            for entry in self._seen:
                if entry[:2] == (info.si_signo, info.si_pid):
                    self._seen.remove(entry)
                    return True
            if not select.select([self._reports], [], [], max(0.0, began + _WITNESS_S - time.monotonic()))[0]:
                break
            if not (report := os.read(self._reports, 16)):
                self.pid = 0
                break
            number, sender, at_ms = struct.unpack("=iiq", report)
            self._seen.append((number, sender, at_ms / 1000))
        return info.si_code > 0 and info.si_signo in _FROM_TERMINAL

    def dismiss(self) -> None:
        if self.pid:
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


class Job:
    """The job's first process."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL)
        self._ignored = {number for number in _ALL if signal.getsignal(number) == signal.SIG_IGN}
        self._ignored -= {signal.SIGPIPE, signal.SIGXFSZ}  # Python's doing, not the caller's
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._stop_asked: int | None = None
        self._is_stopped = False
        self.witness = _Witness(command)
        failure, failure_end = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            self._become(command, environment, failure_end)
        os.close(failure_end)
        error = os.read(failure, 16)
        os.close(failure)
        if error:
            os.waitpid(self.pid, 0)
            self.witness.dismiss()
            raise CannotStart(command[0], int(error))

    def _become(self, command: Sequence[str], environment: Mapping[str, str], failure_end: int) -> NoReturn:
        try:
            for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD):
                signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            try:
                os.execvpe(command[0], list(command), environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment)  # a script without #!
        except BaseException as error:
            os.write(failure_end, b"%d" % (getattr(error, "errno", None) or errno.ENOENT))
        finally:
            os._exit(127)

    def wait(self, on_signal: Callable[[int], None]) -> JobEnd:
        while not (end := self._reap()):
            with contextlib.suppress(Exception):  # nothing may end this loop but the job
                self._pass_on(signal.sigwaitinfo(_ALL), on_signal)
        self.witness.dismiss()
        return end

    def _reap(self) -> JobEnd | None:
        """Collects the job's orphans too, which a container's first process has to."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED | _WNOTHREAD)
            if not pid:
                break
            if pid == self.witness.pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                self.witness.pid = 0
            if pid != self.pid:
                continue
            if os.WIFEXITED(status):
                return JobEnd(code=os.WEXITSTATUS(status))
            if os.WIFSIGNALED(status):
                return JobEnd(signal=os.WTERMSIG(status))
            self._is_stopped = os.WIFSTOPPED(status)
        # Only when asked to: whoever stops the job alone will also continue it alone.
        if self._is_stopped and self._stop_asked:
            number, self._stop_asked = self._stop_asked, None
            _suffer(number)
        return None

    def _pass_on(self, info: signal.struct_siginfo, on_signal: Callable[[int], None]) -> None:
        number = info.si_signo
        if number in _OWN_AFFAIRS and (info.si_code > 0 or info.si_pid == os.getpid()):
            return
        if number in _STOPS or number == signal.SIGCONT:
            self._stop_asked = number if number in _STOPS else None
        if not (self.witness.also_got(info) and os.getpgid(self.pid) == os.getpgrp()):
            os.kill(self.pid, number)
        if number not in self._ignored:  # after the job has it, so that it sees the signal before a write's error
            on_signal(number)


def interrupted() -> bool:
    """Whether INT or TERM has come since the job ended."""
    return signal.sigtimedwait({signal.SIGINT, signal.SIGTERM}, 0) is not None


def _suffer(number: int) -> None:
    """Lets a signal have its default effect on this process."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})


def exit_like(end: JobEnd) -> NoReturn:
    if end.signal:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the job's core file is the one that matters
            _suffer(end.signal)
    os._exit(128 + end.signal if end.signal else end.code or 0)  # a container's first process is immune to its signals
