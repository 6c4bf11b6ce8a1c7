"""Whether a job died for lack of room for its files, and if so of what exactly."""

import shlex
from dataclasses import dataclass

from elbowroom.diagnosis.fillers import Filler, who_filled_it, with_overflow
from elbowroom.diagnosis.memory.patterns import loaders_need_bytes
from elbowroom.diagnosis.verdict import Cause, Verdict
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import DiskSample, ExceptionRecord, FailureRecord, HoldRecord
from elbowroom.journal.waits import read_waits
from elbowroom.limits.mounts import SHM, usable_bytes, usable_inodes
from elbowroom.limits.platform import is_databricks_workspace, shm_fix
from elbowroom.text import short_file, short_path
from elbowroom.units import format_duration, format_size

_AT_ONCE_S = 10.0
WINDING_DOWN_S = 120.0  # a launcher gives its other ranks 30 s, and loggers flush
_ERRNO_TEXTS = {"ENOSPC": "No space left on device", "EDQUOT": "Disk quota exceeded", "EFBIG": "File too large"}
_ROOM_CAUSES = ("disk", "quota", "inodes", "file-size", "shm", "truncated-file")
_SIGNALS_FROM_A_FAILED_WRITE = (None, "SIGBUS", "SIGXFSZ", "SIGABRT")


@dataclass(frozen=True)
class Shortage:
    """The call for which there was no room, and how sure it is that the job died of that."""

    record: FailureRecord | HoldRecord
    is_certain: bool
    died_of: str | None = None  # an exception that came just after it, and does not tell of a shortage


def fatal_shortage(journal: Journal) -> Shortage | None:
    """The failure that ended the job, or the hold that it did not outlive. One that it shrugged off is none."""
    if not journal.records:
        return None
    end_t = (journal.exit or journal.records[-1])["t"]
    return _fatal_failure(journal, end_t) or _fatal_hold(journal, end_t)


def _fatal_hold(journal: Journal, end_t: float) -> Shortage | None:
    waits = read_waits(journal)
    if not waits or waits[-1].was_resumed:
        return None
    hold, end, failure = waits[-1].hold, waits[-1].end, journal.last("failure")
    has_failed_since = failure and failure["t"] >= hold["t"]
    if has_failed_since or (end and end_t - end["t"] >= WINDING_DOWN_S):
        return None
    return Shortage(hold, is_certain=bool(journal.exit) and not journal.last("oom_kill"))


def _last_burst(failures: list[FailureRecord]) -> list[FailureRecord]:
    """The last failure, and those that led up to it without a pause."""
    first = len(failures) - 1
    while first > 0 and failures[first]["t"] - failures[first - 1]["t"] < _AT_ONCE_S:
        first -= 1
    return failures[first:]


def _fatal_failure(journal: Journal, end_t: float) -> Shortage | None:
    failures = _last_burst(journal.all("failure"))
    if not failures:
        return None
    later = [exception for exception in journal.all("exception") if exception["t"] >= failures[0]["t"]]
    for exception in later:
        if exception["verdict"] and exception["verdict"]["cause"] in _ROOM_CAUSES:
            own = [failure for failure in failures if failure["pid"] == exception["pid"]]
            return Shortage((own or failures)[0], is_certain=True)
    if journal.last("recovered") or any(exception["verdict"] for exception in later):
        return None
    unrelated = {exception["pid"] for exception in later}
    unreported = [failure for failure in failures if failure["pid"] not in unrelated]
    return _before_an_exception(failures, later, end_t) or _before_the_exit(journal, unreported, end_t)


def _before_an_exception(failures: list[FailureRecord], later: list[ExceptionRecord], end_t: float) -> Shortage | None:
    """A failure just before one of the last exceptions, since a library may report it in its own words."""
    for exception in later:
        before = [failure for failure in failures if 0 <= exception["t"] - failure["t"] < _AT_ONCE_S]
        if before and end_t - exception["t"] < WINDING_DOWN_S:
            return Shortage(before[0], is_certain=False, died_of=exception["name"])
    return None


def _before_the_exit(journal: Journal, failures: list[FailureRecord], end_t: float) -> Shortage | None:
    if not failures:
        return None
    signal = journal.exit["signal"] if journal.exit else None
    was_stopped_while_held = signal in ("SIGINT", "SIGTERM") and any(f["held_s"] for f in failures)
    since_s = end_t - failures[-1]["t"]
    if since_s < WINDING_DOWN_S and (signal in _SIGNALS_FROM_A_FAILED_WRITE or was_stopped_while_held):
        return Shortage(failures[0], is_certain=since_s < _AT_ONCE_S and bool(journal.exit))
    return None


def explain_shortage(journal: Journal, shortage: Shortage) -> Verdict:
    record, cwd = shortage.record, journal.start.get("cwd")
    mount, room = record["mount"], record["room"]
    cause = _cause(record)
    filler = who_filled_it(journal, record, room) if room and cause in ("disk", "quota") else Filler(None, [])
    if cause == "disk":
        filler = with_overflow(filler, journal, record)
    runaway = journal.last("runaway", mount=mount)
    if runaway and cause != "shm":
        path = short_path(runaway["path"], cwd)
        filler = Filler("runaway", [f"{path} is a runaway: the job was reading it while writing it"])
    failed = [_what_failed(record, cwd)]
    if shortage.died_of:
        failed.append(f"the job then died of {shortage.died_of}, whose message does not say whether that was why")
    return Verdict(
        cause=cause,
        pattern=filler.pattern,
        confidence="certain" if shortage.is_certain else "likely",
        mount=mount,
        path=record["path"],
        summary=_summary(cause, record),
        evidence=[*failed, *filler.evidence, *_state_of_files(journal, cwd)],
        fixes=_fixes(journal, cause, filler, record),
    )


def _cause(record: FailureRecord | HoldRecord) -> Cause:
    room = record["room"]
    if record["errno"] == "EFBIG":
        return "file-size"
    if record["mount"] == SHM:
        return "shm"
    if record["errno"] == "EDQUOT":
        return "quota"
    is_about_a_name = record["call"] in ("open", "mkdir", "mkstemp", "mkfifo", "symlink", "link", "tmpfile", "rename")
    return "inodes" if room and is_about_a_name and usable_inodes(room) == 0 else "disk"


def _ulimit(record: FailureRecord | HoldRecord) -> int | None:
    return record.get("file_size_limit") if record["k"] == "failure" else None


def _summary(cause: Cause, record: FailureRecord | HoldRecord) -> str:
    mount, room = record["mount"], record["room"]
    if cause == "file-size":
        return _file_size_summary(record)
    if cause == "quota":
        return _quota_summary(record)
    if not room:
        return f"{mount} ran out of room"
    if cause == "inodes":
        count = f" ({room['total_inodes']:,} files)" if room["total_inodes"] else ""
        return f"{mount} ran out of inodes{count}, although df shows {_free(room)}"
    request = _refused_request(record, room)
    if cause == "shm":
        how = f"too small: {request}, with" if request else "full:"
        return f"{SHM} (shared memory, not a disk) was {how} {_free(room)}"
    if request:
        return f"{mount} ran out of space: {request}, with {_free(room)}"
    return f"{mount} ran out of space ({_free(room)})"


def _file_size_summary(record: FailureRecord | HoldRecord) -> str:
    if (ulimit := _ulimit(record)) is not None:
        return f"a file reached the size limit set by `ulimit -f`, {format_size(ulimit)}"
    size = f"larger than about {format_size(record['size_bytes'])}" if "size_bytes" in record else "that large"
    return f"{record['mount']} takes no file {size}; the disk is not full"


def _quota_summary(record: FailureRecord | HoldRecord) -> str:
    mount, room = record["mount"], record["room"]
    if not room:
        return f"your quota on {mount} ran out of room"
    if request := _refused_request(record, room):
        return f"your quota on {mount} was too small: {request}, with {format_size(usable_bytes(room))} of it left"
    if room["quota_inodes"] and room["quota_free_inodes"] == 0 and not record["need_bytes"]:
        limit = f" of {room['quota_inodes']:,} files"
    else:
        limit = f" of {format_size(room['quota_bytes'])}" if room["quota_bytes"] else ""
    return f"your quota{limit} on {mount} was used up, although df shows {_free(room)}"


def _free(room: DiskSample) -> str:
    return f"{format_size(room['free_bytes'])} of {format_size(room['total_bytes'])} free"


def _refused_request(record: FailureRecord | HoldRecord, room: DiskSample) -> str | None:
    """A clause on one large request, if that was refused while a fair part of the room was left."""
    is_refusal = record["need_bytes"] > usable_bytes(room) > (room["quota_bytes"] or room["total_bytes"]) / 100
    return f"the job asked for {format_size(record['need_bytes'])} at once" if is_refusal else None


def _what_failed(record: FailureRecord | HoldRecord, cwd: str | None) -> str:
    error = f"{record['errno']} ({_ERRNO_TEXTS[record['errno']]})"
    call = f"{record['call']} on {short_file(record['path'], cwd)}"
    unmet = f"; that call asked for {format_size(record['need_bytes'])} more" if record["need_bytes"] else ""
    if record["k"] == "hold":
        return f"{call} met {error}, and was waiting for room when the job was ended{unmet}"
    waited = f", after waiting {format_duration(record['held_s'])}" if record["held_s"] >= 0.5 else ""
    late = "; the write that was lost may be an earlier one" if record["late"] else ""
    return f"{call} failed with {error}{waited}{unmet}{late}"


def _state_of_files(journal: Journal, cwd: str | None) -> list[str]:
    lines = []
    if cut_short := journal.last("cut_short"):
        paths = [short_path(path, cwd) for path in cut_short["paths"]]
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        lines.append(f"left cut short, do not load: {', '.join(paths[:3])}{more}")
    if newest := journal.checkpoint:
        lines.append(f"newest whole checkpoint: {short_path(newest, cwd)}")
    return lines


def can_spill(record: FailureRecord | HoldRecord) -> bool:
    """Whether a spill could have helped, as the remedy said at the time. An older journal knows only of inodes."""
    return record.get("can_spill", _cause(record) != "inodes")


def _fixes(journal: Journal, cause: Cause, filler: Filler, record: FailureRecord | HoldRecord) -> list[str]:
    if cause == "shm":
        held_bytes = record["room"]["total_bytes"] if record["room"] else 0
        return [shm_fix(journal.platform, 2 * max(held_bytes + record["need_bytes"], loaders_need_bytes(journal)))]
    if cause == "file-size" and _ulimit(record) is not None:
        return ["raise the limit before starting the job (ulimit -f unlimited), or save in smaller shards"]
    spill = _spill_fixes(journal, record)
    if cause == "file-size":
        where = "outside /Workspace" if is_databricks_workspace(record["path"]) else "on another filesystem"
        return [f"write to a folder {where}, or save in smaller shards", *spill]
    if cause == "inodes":
        mount = shlex.quote(record["mount"])
        return [f"write fewer, larger files, or delete many small ones (du --inodes -x {mount} finds them)", *spill]
    if filler.pattern == "runaway":
        return ["put the output outside the folder that is being read, and delete the runaway file"]
    if filler.fix:
        return [filler.fix, *spill]
    save = journal.last("save", mount=record["mount"])
    if filler.pattern == "checkpoints" and save and save["certain"] and save["kept"] >= 2:
        kept = f"at most {save['kept'] - 1} of {format_size(save['bytes'])} each"
        plan = f"`elbowroom plan {journal.start.get('run')} --saves N` says how much room a run of N saves needs"
        return [f"keep fewer checkpoints: with {kept}, there is room to save the next", plan, *spill]
    return [_more_room(cause, record, has_neighbour=filler.pattern == "neighbour"), *spill]


def _spill_fixes(journal: Journal, record: FailureRecord | HoldRecord) -> list[str]:
    options = journal.start.get("options", {})
    if options.get("spill") or not can_spill(record):
        return []
    add = "replace --observe with" if options.get("observe") else "add"
    return [
        f"{add} --spill DIR, a folder on another filesystem, and elbowroom moves this run's files there when needed"
    ]


def _more_room(cause: Cause, record: FailureRecord | HoldRecord, *, has_neighbour: bool) -> str:
    mount, room = shlex.quote(record["mount"]), record["room"]
    wanted_bytes = record["need_bytes"] + (room["run_bytes"] if room else 0)
    needs = f"; this run needs at least {format_size(wanted_bytes)}" if wanted_bytes else ""
    free = f"free room on {mount} (`du -xh -d2 {mount}` shows what takes it)"
    if cause == "quota":
        return f"{free}, or ask for a larger quota{needs}"
    if room and not has_neighbour and wanted_bytes > room["total_bytes"] / 2:  # there is little else to delete
        return f"write to a larger disk{needs}"
    return f"{free}, or write to another disk{needs}"


def explain_missed_file(journal: Journal) -> Verdict | None:
    """The verdict on a job that looked for a checkpoint which --keep or --thin had deleted, and then failed."""
    missed, end = journal.last("missed"), journal.exit
    if not missed or not end or end["t"] - missed["t"] > WINDING_DOWN_S:
        return None
    deletions = [r for r in journal.all("remedy", action="delete") if missed["path"].startswith(r["path"])]
    thinnings = [r for r in journal.all("remedy", action="thin") if missed["path"] in r.get("roots", ())]
    flag, deletions = ("--thin", thinnings) if thinnings else ("--keep", deletions)
    hold = journal.last("hold")
    cwd = journal.start.get("cwd")
    name = short_path(missed["path"], cwd)
    not_found = any(exception["name"] == "FileNotFoundError" for exception in journal.all("exception"))
    return Verdict(
        cause="quota" if hold and hold["errno"] == "EDQUOT" else "disk",
        pattern="checkpoints",
        confidence="certain" if not_found or end["t"] - missed["t"] < _AT_ONCE_S else "likely",
        mount=hold["mount"] if hold else None,
        path=missed["path"],
        summary=f"the job tried to read {name}, which {flag} had deleted to make room",
        evidence=[*(deletion["text"] for deletion in deletions[-1:]), *_state_of_files(journal, cwd)],
        fixes=[f"this job reads its old checkpoints back, so use --spill DIR rather than {flag}"],
    )
