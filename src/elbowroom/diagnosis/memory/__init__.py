"""The verdict on a run that memory may have ended, from its journal."""

import math
from dataclasses import replace
from itertools import takewhile

from elbowroom.diagnosis.memory.allocations import explain_exception, is_about_a_kill
from elbowroom.diagnosis.memory.fixes import fixes_for_usage
from elbowroom.diagnosis.memory.overflow import overflow_evidence, overflow_fixes
from elbowroom.diagnosis.memory.patterns import describe_usage, usage_until
from elbowroom.diagnosis.verdict import Confidence, Verdict
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import ExceptionRecord, ExitRecord, MemoryRecord, OomKillRecord
from elbowroom.limits.platform import memory_fix
from elbowroom.text import counted, short_path
from elbowroom.units import format_duration, format_size

__all__ = ["ended_by_sigkill", "explain_memory"]

_SOON_S = 60.0  # torchrun gives the other ranks 30 s to end
_NEAR_SHARE = 0.1
_FULL_SHARE, _CRAWL_S = 0.03, 30.0
_VICTIMS = {"job": "the job", "worker": "a data loader worker"}
_ANSWERS = {
    "prefetch": "The data loader's batches did not fit, which is not a leak.",
    "copy-on-write": "Its workers were each making a copy of the main process's memory.",
    "growth": "Memory grew as the training went on, which suggests a leak or a cache.",
    "peak": "Memory had been level, and then rose suddenly.",
    "fan-out": "Several of its processes each needed much memory at the same time.",
    None: "",
}


def explain_memory(journal: Journal, *, live: bool) -> Verdict | None:
    """None when nothing points to memory. The cause is `none` for a SIGKILL that the kernel's counter rules out."""
    crashes = [record for record in journal.all("exception") if _cause_of(record) in ("memory", "gpu-memory")]
    failed = next((crash for crash in crashes if not is_about_a_kill(crash)), None)
    saw_sigkill = ended_by_sigkill(journal) or any(map(is_about_a_kill, crashes))
    kill, confidence = _best_kill(journal, saw_sigkill, live)
    # What a kill leaves behind may fail in any way, but not much later.
    if failed and failed["verdict"] and not (kill and 0 <= failed["t"] - kill["t"] < _SOON_S):
        verdict = explain_exception(journal, failed, failed["verdict"])
    elif kill:
        verdict = _explain_kill(journal, kill, confidence)
    elif saw_sigkill:
        return _explain_uncounted_kill(journal)
    elif journal.exit is None and not live and _was_near_limit(journal.all("memory")):
        happened = "The record stops with memory near its limit, so most likely the whole container was killed for it"
        verdict = _out_of_memory(journal, journal.records[-1]["t"], happened, "likely", [])
    elif journal.exit and journal.exit["signal"] and (crawl := _explain_crawl(journal, journal.exit)):
        verdict = crawl
    else:
        return None
    if checkpoint := journal.checkpoint:
        newest = f"the newest whole checkpoint is {short_path(checkpoint, journal.start.get('cwd'))}"
        verdict = replace(verdict, evidence=[*verdict.evidence, newest])
    return verdict


def _cause_of(crash: ExceptionRecord) -> str | None:
    return crash["verdict"]["cause"] if crash["verdict"] else None


def ended_by_sigkill(journal: Journal) -> bool:
    end = journal.exit
    return end is not None and (end["signal"] == "SIGKILL" or end["code"] == 137)


def _was_near_limit(samples: list[MemoryRecord]) -> bool:
    """Whether memory was near its limit, or rising fast enough to get there before the next sample."""
    if not samples:
        return False
    last, before = samples[-1], samples[max(0, len(samples) - 2)]
    rise = last["used_bytes"] - before["used_bytes"] if last["t"] - before["t"] < 2 else 0
    return bool(last["headroom_bytes"] < max(_NEAR_SHARE * last["limit_bytes"], rise))


def _best_kill(journal: Journal, saw_sigkill: bool, live: bool) -> tuple[OomKillRecord | None, Confidence]:
    """The kill that most surely ended the job. A counter may be shared, so one of its processes must have gone too."""
    ended_at = None if live or not journal.records else (journal.exit or journal.records[-1])["t"]
    rated = [(kill, _rate(journal, kill, ended_at, saw_sigkill)) for kill in journal.all("oom_kill")]
    levels: tuple[Confidence, ...] = ("certain", "likely")
    return next(((kill, level) for level in levels for kill, rating in rated if rating == level), (None, "unknown"))


def _rate(journal: Journal, kill: OomKillRecord, ended_at: float | None, saw_sigkill: bool) -> Confidence:
    """How sure it is that this kill ended the job."""
    victim, before_end_s = kill["victim"], math.inf if ended_at is None else ended_at - kill["t"]
    is_recent = before_end_s < _SOON_S
    if kill["pid"]:  # it was seen dying; a job can outlive a helper, but not a loader's worker
        return "certain" if victim != "process" or is_recent else "likely"
    if _may_hang_after(journal, kill) and not (is_recent and saw_sigkill):
        return "likely"
    if victim is None:
        # A child can come and go unseen. The first process cannot: it was alive then, so its SIGKILL is another's.
        is_recent = before_end_s < 2 and not (journal.exit and journal.exit["signal"] == "SIGKILL")
    if saw_sigkill and is_recent:
        return "certain"
    if saw_sigkill and victim == "worker":
        return "likely"
    return "likely" if is_recent and _was_tight(journal) else "unknown"


def _may_hang_after(journal: Journal, kill: OomKillRecord) -> bool:
    notices = journal.all("memory_warning", level="killed")
    return journal.may_hang and any(0 <= notice["t"] - kill["t"] < 2 for notice in notices)


def _was_tight(journal: Journal) -> bool:
    sample = journal.last("memory")
    return bool(sample and (sample["kind"] != "host" or sample["peak_bytes"] > 0.8 * sample["limit_bytes"]))


def _explain_kill(journal: Journal, kill: OomKillRecord, confidence: Confidence) -> Verdict:
    victim = _VICTIMS.get(kill["victim"] or "process", "one of the job's processes")
    where = "on this machine" if kill["counter"] == "host" else "under the job's limit"
    count = sum(record["count"] for record in journal.all("oom_kill"))
    counter = f"the kernel counted {counted(count, 'out-of-memory kill')} {where}"
    if journal.exit and (before_s := journal.exit["t"] - kill["t"]) > _SOON_S:
        counter += f"; this one came {format_duration(before_s)} before the job ended"
    # One shortage can take several processes, and only the first saw them all at work.
    bout = [each["t"] for each in journal.all("oom_kill") if each["victim"] and 0 < kill["t"] - each["t"] < _SOON_S]
    at = min(bout, default=kill["t"])
    return _out_of_memory(journal, at, f"The kernel killed {victim} for lack of memory", confidence, [counter])


def _explain_uncounted_kill(journal: Journal) -> Verdict | None:
    samples = journal.all("memory")
    if not samples:
        return None
    last = samples[-1]
    peak = f"memory peaked at {format_size(last['peak_bytes'])} of {format_size(last['limit_bytes'])}"
    is_near = last["peak_bytes"] > (1 - _NEAR_SHARE) * last["limit_bytes"]
    if last["oom_kills"] is None:
        if not is_near:
            return None
        happened = "A process was killed with memory near its limit; this kernel does not count such kills"
        return _out_of_memory(journal, last["t"], happened, "likely", [])
    if not ended_by_sigkill(journal) and not any(is_about_a_kill(r, surely=True) for r in journal.all("exception")):
        return None
    counter = (
        "no out-of-memory kill was counted" if not last["oom_kills"] else "the kills counted were of other programs"
    )
    watchers = " So does a program that watches memory for the machine or the scheduler." if is_near else ""
    return Verdict(
        cause="none",
        confidence="likely" if is_near else "certain",
        summary="It was killed with SIGKILL, but not by the kernel for lack of memory. A person (kill -9), a "
        f"scheduler's time limit or a container's stop sends that signal.{watchers}",
        evidence=[counter, peak],
        also_possible=["memory"] if is_near else [],
    )


def _explain_crawl(journal: Journal, end: ExitRecord) -> Verdict | None:
    """The verdict on a job that was ended at its limit, where the kernel may drop and reread its code for ever."""
    samples = [sample for sample in journal.all("memory") if sample["t"] < end["t"] - 1]
    full = list(takewhile(lambda each: each["headroom_bytes"] < _FULL_SHARE * each["limit_bytes"], reversed(samples)))
    if not full or end["t"] - full[-1]["t"] < _CRAWL_S or end["signal"] not in ("SIGINT", "SIGTERM"):
        return None
    limit, lasted = format_size(full[0]["limit_bytes"]), format_duration(end["t"] - full[-1]["t"])
    return Verdict(
        cause="none",
        confidence="unknown",
        summary=f"the job was ended by {end['signal']}, after {lasted} at its memory limit of {limit}; "
        "a job can slow to a crawl there without being killed",
        fixes=[f"if it had stalled, {memory_fix(journal.platform, 2 * full[0]['limit_bytes'])} (a guess)"],
        also_possible=["memory"],
    )


def _out_of_memory(journal: Journal, at: float, happened: str, confidence: Confidence, evidence: list[str]) -> Verdict:
    usage = usage_until(journal, at, was_killed=True)
    if sample := usage.sample:
        limit = "the machine has" if sample["kind"] == "host" else "the job's memory limit is"
        evidence = [*evidence, f"{limit} {format_size(sample['limit_bytes'])}"]
    return Verdict(
        cause="memory",
        pattern=usage.pattern,
        confidence=confidence,
        node=journal.start.get("node"),
        rank=journal.start.get("rank"),
        summary=f"{happened} (host RAM, not GPU memory). {_ANSWERS[usage.pattern]}".strip(),
        evidence=[*evidence, *describe_usage(usage), *overflow_evidence(journal)],
        fixes=[*fixes_for_usage(usage, journal), *overflow_fixes(journal)],
    )
