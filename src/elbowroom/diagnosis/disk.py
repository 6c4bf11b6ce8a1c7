"""Whether a job died for lack of room for its files, and if so of what exactly."""

import shlex
from dataclasses import dataclass

from elbowroom.diagnosis.fillers import Filler, who_filled_it, with_overflow
from elbowroom.diagnosis.memory.patterns import loaders_need_bytes
from elbowroom.diagnosis.verdict import Cause, Verdict
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import FailureRecord, HoldRecord
from elbowroom.journal.waits import read_waits
from elbowroom.limits.mounts import SHM, usable_bytes, usable_inodes
from elbowroom.limits.platform import is_databricks_workspace, shm_fix
from elbowroom.text import short_file, short_path
from elbowroom.units import format_duration, format_size

_AT_ONCE_S = 10.0
_WINDING_DOWN_S = 120.0  # a launcher gives its other ranks 30 s, and loggers flush
_ERRNO_TEXTS = {"ENOSPC": "No space left on device", "EDQUOT": "Disk quota exceeded", "EFBIG": "File too large"}
_ROOM_CAUSES = ("disk", "quota", "inodes", "file-size", "shm", "truncated-file")
_SIGNALS_FROM_A_FAILED_WRITE = (None, "SIGBUS", "SIGXFSZ", "SIGABRT")


@dataclass(frozen=True)
class Shortage:
    record: FailureRecord | HoldRecord  # a hold that the job did not outlive
    is_certain: bool
    died_of: str | None = None  # an exception that came just after it, and does not tell of a shortage


def fatal_shortage(journal: Journal) -> Shortage | None:
    """The failure that ended the job. One that it shrugged off is none."""
    if not journal.records:
        return None
    end_t = (journal.exit or journal.records[-1])["t"]
    failures = journal.all("failure")
    if failures:
        first = len(failures) - 1
        while first and failures[first]["t"] - failures[first - 1]["t"] < _AT_ONCE_S:
            first -= 1
        if shortage := _blame(journal, failures[first:], end_t):
            return shortage
    waits = read_waits(journal)
    if not waits or waits[-1].was_resumed:
        return None
    hold, end = waits[-1].hold, waits[-1].end
    has_failed_since = bool(failures) and failures[-1]["t"] >= hold["t"]
    if has_failed_since or (end and end_t - end["t"] >= _WINDING_DOWN_S):
        return None
    return Shortage(hold, is_certain=bool(journal.exit) and not journal.last("oom_kill"))


def _blame(journal: Journal, failures: list[FailureRecord], end_t: float) -> Shortage | None:
    later = [exception for exception in journal.all("exception") if exception["t"] >= failures[0]["t"]]
    for exception in later:
        if exception["verdict"] and exception["verdict"]["cause"] in _ROOM_CAUSES:
            own = [failure for failure in failures if failure["pid"] == exception["pid"]]
            return Shortage((own or failures)[0], is_certain=True)
    if journal.last("recovered") or any(exception["verdict"] for exception in later):
        return None
    # A library may report a failed write in its own words. A process that died much later had got over it.
    for exception in later:
        before = [failure for failure in failures if 0 <= exception["t"] - failure["t"] < _AT_ONCE_S]
        if before and end_t - exception["t"] < _WINDING_DOWN_S:
            return Shortage(before[0], is_certain=False, died_of=exception["name"])
    unrelated = {exception["pid"] for exception in later}
    failures = [failure for failure in failures if failure["pid"] not in unrelated]
    if not failures:
        return None
    signal = journal.exit["signal"] if journal.exit else None
    was_stopped_while_held = signal in ("SIGINT", "SIGTERM") and any(f["held_s"] for f in failures)
    since_s = end_t - failures[-1]["t"]
    if since_s < _WINDING_DOWN_S and (signal in _SIGNALS_FROM_A_FAILED_WRITE or was_stopped_while_held):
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
    if cause == "file-size" and (ulimit := _ulimit(record)) is not None:
        return f"a file reached the size limit set by `ulimit -f`, {format_size(ulimit)}"
    if cause == "file-size":
        size = f"larger than about {format_size(record['size_bytes'])}" if "size_bytes" in record else "that large"
        return f"{mount} takes no file {size}; the disk is not full"
    if not room:
        return f"{'your quota on ' if cause == 'quota' else ''}{mount} ran out of room"
    free = f"{format_size(room['free_bytes'])} of {format_size(room['total_bytes'])} free"
    is_refusal = record["need_bytes"] > usable_bytes(room) > (room["quota_bytes"] or room["total_bytes"]) / 100
    asked = f"the job asked for {format_size(record['need_bytes'])} at once, with"
    if cause == "quota" and is_refusal:
        return f"your quota on {mount} was too small: {asked} {format_size(usable_bytes(room))} of it left"
    if cause == "quota" and room["quota_inodes"] and room["quota_free_inodes"] == 0 and not record["need_bytes"]:
        return f"your quota of {room['quota_inodes']:,} files on {mount} was used up, although df shows {free}"
    if cause == "quota":
        limit = f" of {format_size(room['quota_bytes'])}" if room["quota_bytes"] else ""
        return f"your quota{limit} on {mount} was used up, although df shows {free}"
    if cause == "inodes":
        count = f" ({room['total_inodes']:,} files)" if room["total_inodes"] else ""
        return f"{mount} ran out of inodes{count}, although df shows {free}"
    if cause == "shm":
        how = f"too small: {asked}" if is_refusal else "full:"
        return f"{SHM} (shared memory, not a disk) was {how} {free}"
    return f"{mount} ran out of space: {asked} {free}" if is_refusal else f"{mount} ran out of space ({free})"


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
    """As the remedy said at the time; an older journal knows only of inodes."""
    return record.get("can_spill", _cause(record) != "inodes")


def _fixes(journal: Journal, cause: Cause, filler: Filler, record: FailureRecord | HoldRecord) -> list[str]:
    mount, run, pattern = shlex.quote(record["mount"]), journal.start.get("run"), filler.pattern
    options = journal.start.get("options", {})
    add = "replace --observe with" if options.get("observe") else "add"
    spill = f"{add} --spill DIR, a folder on another filesystem, and elbowroom moves this run's files there when needed"
    fixes = [spill] if can_spill(record) and not options.get("spill") else []
    if cause == "shm":
        held_bytes = record["room"]["total_bytes"] if record["room"] else 0
        return [shm_fix(journal.platform, 2 * max(held_bytes + record["need_bytes"], loaders_need_bytes(journal)))]
    if cause == "file-size" and _ulimit(record) is not None:
        return ["raise the limit before starting the job (ulimit -f unlimited), or save in smaller shards"]
    if cause == "file-size":
        where = "outside /Workspace" if is_databricks_workspace(record["path"]) else "on another filesystem"
        return [f"write to a folder {where}, or save in smaller shards", *fixes]
    if cause == "inodes":
        return [f"write fewer, larger files, or delete many small ones (du --inodes -x {mount} finds them)", *fixes]
    if pattern == "runaway":
        return ["put the output outside the folder that is being read, and delete the runaway file"]
    if filler.fix:
        return [filler.fix, *fixes]
    save = journal.last("save", mount=record["mount"])
    if pattern == "checkpoints" and save and save["certain"] and save["kept"] >= 2:
        kept = f"at most {save['kept'] - 1} of {format_size(save['bytes'])} each"
        fewer = f"keep fewer checkpoints: with {kept}, there is room to save the next"
        return [fewer, f"`elbowroom plan {run} --saves N` says how much room a run of N saves needs", *fixes]
    return [_more_room(cause, record, has_neighbour=pattern == "neighbour"), *fixes]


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
    """The job looked for a checkpoint that --keep had deleted, and then failed."""
    missed, end = journal.last("missed"), journal.exit
    if not missed or not end or end["t"] - missed["t"] > _WINDING_DOWN_S:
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
