"""Runs the user's own clean-up command."""

import os
import signal
from collections.abc import Callable, Mapping


def run_command(command: str, variables: Mapping[str, str], started: Callable[[int], None]) -> int:
    """Returns its exit status, negative for a signal. Paths travel in `variables`, so that none can become code."""
    pid = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", command],
        {**os.environ, **variables},
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
        setsigmask=(),  # the supervisor's threads block every signal, and Python ignores these two
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    started(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
