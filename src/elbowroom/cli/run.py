"""`elbowroom run`."""

import argparse
import sys

from elbowroom.errors import UsageError
from elbowroom.supervisor.options import OPTIONS, resolve_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    if not command:
        raise UsageError("no command to run; try: elbowroom run -- python train.py")
    options = resolve_options(vars(args))
    if sys.platform != "linux":
        from elbowroom.supervisor.entry.watch_only import run_watched

        return run_watched(command, options)
    from elbowroom.supervisor.entry.run import run_guarded

    run_guarded(command, options, given_flags={flag for flag, value in vars(args).items() if value})
