"""The command line. Each command is a module with `add_arguments(parser)` and `run(args) -> int`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from elbowroom import __version__
from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.text import folded

if TYPE_CHECKING:
    import argparse

# What each command does, and an example of it.
COMMANDS = {
    "run": (
        "run a job, and keep it alive when a disk, /dev/shm or RAM fills up",
        "--spill /archive -- python train.py",
    ),
    "room": ("make room for a job that is already running or held, or in a folder", "out --thin 1"),
    "checkpoints": ("list a folder's checkpoints: which are whole, and what else takes the disk", "out --latest"),
    "restore": ("move the files that --spill moved back to where the job wrote them", "out"),
    "status": ("list runs, or show one", "--watch"),
    "explain": ("say what really happened, from a run, a log or a checkpoint", "slurm-81.out"),
    "check": ("show the limits that df and free hide", "/scratch/exp --need 200G"),
    "plan": ("estimate the disk and RAM that a whole run needs, from a short one", "--saves 100"),
    "report": ("write a run's story as one HTML page", "-o run.html"),
    "demo": ("watch a job die on a full disk and at a memory limit, then survive", ""),
}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """The parser for one command, which alone is imported; for any other word, one that only lists the commands."""
    import argparse

    class Parser(argparse.ArgumentParser):
        """A parser whose errors are printed like all the others."""

        def error(self, message: str) -> NoReturn:
            raise UsageError(f"{message} (see {self.prog} --help)")

    parser = Parser(
        prog="elbowroom",
        description="Keeps training jobs alive when a disk, /dev/shm or RAM fills up, and says what really happened.",
        epilog="example: elbowroom run -- python train.py",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"elbowroom {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in [chosen] if chosen and chosen in COMMANDS else COMMANDS:
        summary, arguments = COMMANDS[name]
        example = f"example: elbowroom {name} {arguments}"
        command = commands.add_parser(name, help=summary, description=summary, epilog=example, allow_abbrev=False)
        if name == chosen:
            module = import_module(f"elbowroom.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(handler=module.run)
    return parser


def _refuse_unknown(arguments: list[str]) -> NoReturn:
    import difflib
    import shlex
    import shutil

    job = arguments[1:] if arguments[0] == "--" else arguments
    near = difflib.get_close_matches(arguments[0], COMMANDS, n=1, cutoff=0.7)
    if near and not shutil.which(arguments[0]):
        advice = f"did you mean `elbowroom {near[0]}`?"
    else:
        advice = f"to guard a job, put `run --` before it: elbowroom run -- {shlex.join(job) or 'python train.py'}"
    raise UsageError(f"{arguments[0]} is not one of its commands; {advice}")


def _dispatch(arguments: list[str]) -> int:
    if arguments[:2] == ["run", "--"]:  # there is no flag to parse, and argparse would add a tenth to the start-up
        from elbowroom.cli.run import run_job

        return run_job(arguments[2:], flags={})
    if not arguments or arguments == ["help"]:
        _parser(None).print_help()
        return 0
    if arguments[0] == "help":
        arguments = [arguments[1], "--help"]
    if arguments[0] not in COMMANDS and (arguments[0] == "--" or not arguments[0].startswith("-")):
        _refuse_unknown(arguments)
    args = _parser(arguments[0]).parse_args(arguments)
    exit_code: int = args.handler(args)
    return exit_code


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        exit_code = _dispatch(arguments)
        if sys.stdout:
            sys.stdout.flush()
        return exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 141
    except (ElbowroomError, OSError) as error:
        print("\n".join(f"elbowroom: {piece}" for piece in folded(str(error))), file=sys.stderr)
        return error.exit_code if isinstance(error, ElbowroomError) else 1
    except KeyboardInterrupt:
        return 130
