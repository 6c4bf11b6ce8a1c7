"""`elbowroom run`."""

from __future__ import annotations

import gc
import sys
from typing import TYPE_CHECKING

from elbowroom.errors import UsageError
from elbowroom.supervisor.options import OPTIONS, resolve_options

if TYPE_CHECKING:
    import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    import argparse

    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.description = f"{parser.description}. Each option can also be set as a variable, such as ELBOWROOM_WAIT."
    add = parser.add_argument
    for option in OPTIONS:
        if option.metavar:
            add(option.flag, metavar=option.metavar, action="append" if option.split else "store", help=option.help)
        else:
            add(option.flag, action="store_true", help=option.help)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job, as you would start it without elbowroom")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    return run_job(command, vars(args))


def run_job(command: list[str], flags: dict[str, object]) -> int:
    if not command:
        raise UsageError("no command to run; try: elbowroom run -- python train.py")
    options = resolve_options(flags)
    if sys.platform != "linux":
        from elbowroom.supervisor.entry.watch_only import run_watched

        return run_watched(command, options)
    gc.disable()  # imports leave next to no garbage, so collecting among them or going over them later is wasted
    from elbowroom.supervisor.entry.run import run_guarded

    gc.freeze()
    gc.enable()
    run_guarded(command, options, given_flags={flag for flag, value in flags.items() if value})
