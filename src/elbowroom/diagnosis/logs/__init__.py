"""The verdict on a job from nothing but what it printed.

reading and prefilter turn files into excerpts, cleaning makes them a Log, and runs finds its last run. findings matches
the rules against that and asks progress how the job fared; judge picks the first real failure, and adds its location
and wording.
"""

import io
import os
from collections.abc import Iterable, Iterator, Sequence

from elbowroom.diagnosis.logs.judge import judge
from elbowroom.diagnosis.logs.log import Log
from elbowroom.diagnosis.logs.reading import CHUNK_BYTES, NotText, is_zipped_log, read_logs, read_stream
from elbowroom.diagnosis.verdict import Verdict
from elbowroom.errors import ElbowroomError, UsageError

__all__ = ["explain", "explain_files", "explain_text", "is_zipped_log"]


def explain(text_or_exception: str | bytes | BaseException) -> Verdict:
    """Says which resource ran out, if any, from a log's text or from an exception that was caught."""
    if isinstance(text_or_exception, BaseException):
        import traceback

        return explain_text("".join(traceback.format_exception(text_or_exception)))
    if isinstance(text_or_exception, bytes):
        return judge(_logs(read_stream(io.BytesIO(text_or_exception), "the log")))
    if not isinstance(text_or_exception, str):
        kind = type(text_or_exception).__name__
        raise UsageError(f"explain takes a log's text or an exception, not {kind}; for a file, pass path.read_bytes()")
    if "\n" not in text_or_exception and os.path.isfile(text_or_exception):
        raise UsageError("explain takes a log's text, not its name; pass Path(name).read_bytes()")
    return explain_text(text_or_exception)


def explain_text(text: str, *, guarded: bool = False) -> Verdict:
    """`guarded` says that the job ran under elbowroom, so that is not advised, and mere guesses are left out."""
    return judge([Log.read(_encoded(text))], guarded=guarded)


def explain_files(names: Sequence[str]) -> Verdict:
    """One verdict from all the logs of one job; `-` is standard input."""
    return judge(_logs((file for name in names for file in read_logs(name)), given=names))


def _logs(files: Iterable[tuple[str, Iterator[bytes]]], given: Sequence[str] = ()) -> list[Log]:
    logs, refusals = [], []
    for name, chunks in files:
        is_member = name not in (*given, "standard input", "the log")
        try:
            log = Log.read(chunks, name if is_member or len(given) > 1 else "")
        except NotText as error:
            if not is_member:  # an archive may hold other files beside its logs
                raise
            refusals.append(str(error))
            continue
        if log.original.strip():
            logs.append(log)
        else:  # one rank's empty file is normal, as long as another says something
            refusals.append(f"{name} is empty; errors go to stderr, so capture a job with: COMMAND > train.log 2>&1")
    if not logs:
        raise ElbowroomError(refusals[0])
    return logs


def _encoded(text: str) -> Iterator[bytes]:
    for start in range(0, len(text), CHUNK_BYTES):
        yield text[start : start + CHUNK_BYTES].encode(errors="replace")
