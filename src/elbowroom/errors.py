"""The errors that reach users. `elbowroom.cli.main` prints them, without a traceback."""

import errno
import os
import sys


class ElbowroomError(Exception):
    """An action failed, for a reason that the message names."""

    exit_code = 1


class UsageError(ElbowroomError, ValueError):
    """A command or function was given something that it cannot use."""

    exit_code = 2


class CannotStart(ElbowroomError):
    """The job's program could not be run; the exit code is the one that a shell would give."""

    def __init__(self, program: str, error_number: int) -> None:
        missing = error_number in (errno.ENOENT, errno.ENOTDIR)
        reason = "command not found" if missing and "/" not in program else os.strerror(error_number)
        super().__init__(f"{program}: {reason}")
        self.exit_code = 127 if missing else 126


class MissingExtra(UsageError):
    """An optional package is not installed. The hint names elbowroom's own environment, which `pip` may not be."""

    def __init__(self, feature: str, package: str | None, extra: str) -> None:
        import importlib.util
        import shlex
        import shutil

        if importlib.util.find_spec("pip"):  # also in the environments that pipx makes
            install = [sys.executable, "-m", "pip", "install"]
        elif shutil.which("uv"):
            install = ["uv", "pip", "install", "--python", sys.executable]
        else:
            install = ["pip", "--python", sys.executable, "install"]
        super().__init__(f"{feature} needs {package}; install it with: {shlex.join([*install, f'elbowroom[{extra}]'])}")
