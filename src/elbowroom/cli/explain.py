"""`elbowroom explain`: the verdict on a recorded run, on logs, or on checkpoints."""

import argparse
import json
import os

from elbowroom.diagnosis.verdict import Verdict
from elbowroom.errors import ElbowroomError, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="RUN|LOG|DIR|FILE",
        help="a run's id or name (default: the latest run), the log files of one job (- reads standard input), "
        "a folder of checkpoints, or one checkpoint",
    )
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")


def run(args: argparse.Namespace) -> int:
    verdict = _verdict(args.sources)
    print(json.dumps(verdict.to_dict(), indent=2) if args.json else verdict)
    return 0


def _verdict(sources: list[str]) -> Verdict:
    if not sources:
        return _explain_run(None)
    first = sources[0]
    if len(sources) == 1 and first != "-" and (os.path.isdir(first) or not os.path.exists(first)):
        return _explain_run(first)  # a run is often named after its output folder
    if len(sources) == 1 and _is_checkpoint(first):
        from elbowroom.inventory.verdicts import explain_save

        return explain_save(first)
    if sources.count("-") > 1:
        raise UsageError("standard input (-) can be read only once")
    from elbowroom.diagnosis.logs import explain_files

    return explain_files(sources)


def _is_checkpoint(path: str) -> bool:
    """Whether a file is a checkpoint: by its name, or else by its contents if a log could be so named too."""
    if path.endswith((".log", ".out", ".err", ".txt")) or not os.path.isfile(path):
        return False
    from elbowroom.checkpoints import formats, names, words

    if path.endswith(".zip"):
        from elbowroom.diagnosis.logs import is_zipped_log

        if is_zipped_log(path):
            return False
    return names.split_suffix(path)[1] in words.TENSOR_SUFFIXES or (
        names.may_hold_state(os.path.basename(path)) and formats.is_intact(path) is not None
    )


def _explain_run(reference: str | None) -> Verdict:
    from elbowroom.journal.runs import find_run

    try:
        stored = find_run(reference)
    except ElbowroomError as error:
        if reference is None:
            problem = f"{error}; or give a log: elbowroom explain train.log"
        elif os.path.isdir(reference):
            from elbowroom.inventory.verdicts import explain_folder

            if verdict := explain_folder(reference):
                return verdict
            problem = f"{reference} is a folder with no checkpoint in it; name its log files"
        else:
            problem = f"{reference!r} is neither a file nor a run's id or name; `elbowroom status` lists the runs"
        raise ElbowroomError(problem) from None
    from elbowroom.diagnosis.runs import explain_run
    from elbowroom.journal.abridged import read_abridged

    return explain_run(read_abridged(stored.paths), live=stored.is_live)
