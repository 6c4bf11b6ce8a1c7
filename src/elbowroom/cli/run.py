"""`elbowroom run`."""

import argparse
import sys

from elbowroom.errors import UsageError
from elbowroom.supervisor.options import resolve_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.description = f"{parser.description}. Each option is also a variable: ELBOWROOM_WAIT and so on."
    add = parser.add_argument
    add(
        "--wait",
        metavar="TIME",
        help="how long every write waits for room: 90s, 2h, 0 or forever "
        "(default: 12h; 1h in a queue or CI; briefly for caches and logs)",
    )
    add("--spill", metavar="DIR", action="append", default=[], help="when room runs out, move this run's files here")
    add("--keep", metavar="N", help="when room runs out, delete old checkpoints down to the newest N")
    add("--thin", metavar="N", help="when room runs out, drop the optimizer state of all but the newest N checkpoints")
    add("--checkpoints", metavar="GLOB", action="append", default=[], help="my checkpoints, whoever wrote them")
    add("--overflow", metavar="DIR|off", help="where memory goes when RAM runs out (default: a local disk)")
    add("--on-full", metavar="CMD", help="when room runs out, run this shell command")
    add("--notify", metavar="URL", action="append", default=[], help="also send warnings to this apprise URL")
    add("--observe", action="store_true", help="only record; change nothing")
    add("--name", help="a name for the run; nodes that use the same name form one run")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job, as you would start it without elbowroom")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("no command to run; try: elbowroom run -- python train.py")
    options = resolve_options(
        wait=args.wait,
        spill=args.spill,
        keep=args.keep,
        on_full=args.on_full,
        notify=args.notify,
        observe=args.observe,
        name=args.name,
        thin=args.thin,
        checkpoints=args.checkpoints,
        overflow=args.overflow,
    )
    if sys.platform != "linux":
        from elbowroom.supervisor.entry.watch_only import run_watched

        return run_watched(command, options)
    from elbowroom.supervisor.entry.run import run_guarded

    run_guarded(command, options, given_flags={flag for flag, value in vars(args).items() if value})
