"""`elbowroom report`: a run's story as one HTML page."""

import argparse
import contextlib
import os
import sys

from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.journal.abridged import read_abridged
from elbowroom.journal.runs import find_run
from elbowroom.report.page import render
from elbowroom.text import printable
from elbowroom.units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run's id or name (default: the latest run)")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: elbowroom-<run id>.html; - is standard output")


def run(args: argparse.Namespace) -> int:
    if args.output == "":
        raise UsageError("the file after -o is an empty string; is a variable unset?")
    stored = find_run(args.run)
    page = render(stored.id, read_abridged(stored.paths)).encode()
    if args.output == "-":
        sys.stdout.buffer.write(page)
        return 0
    name = f"elbowroom-{stored.id.replace(os.sep, '_')}.html"
    path = os.path.expanduser(args.output or name)
    if os.path.isdir(path) or path.endswith(os.sep):
        path = os.path.join(path, name)
    try:
        _write_whole(path, page)
    except OSError as error:
        problem = f"cannot write {path} ({format_size(len(page))}): {error.strerror}"
        raise ElbowroomError(f"{problem}; name another place with -o FILE") from None
    print(printable(path))
    return 0


def _write_whole(path: str, data: bytes) -> None:
    """Writes the whole page or nothing, and then leaves an earlier one as it was: the disk may be the full one."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
        with open(path, "wb") as file:
            file.write(data)
        return
    target = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(target), f".elbowroom-report-{os.urandom(4).hex()}")
    try:
        with open(partial, "xb") as file:
            file.write(data)
        os.replace(partial, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
