"""The verdict on a process that died of a failed allocation, on the host or on a GPU."""

import re
from collections.abc import Iterator
from dataclasses import replace

from elbowroom.diagnosis.memory.patterns import Usage, describe_usage, own_bytes, usage_until
from elbowroom.diagnosis.verdict import Verdict
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import AddressSpaceRecord, ExceptionRecord, MemoryRecord, ProcessesRecord, StoredVerdict
from elbowroom.limits.platform import SCHEDULERS
from elbowroom.units import format_size

_SIGKILL = re.compile(r"signal:? \(?(?:Killed|9|SIGKILL)|SIGKILL|(?:status|code) (?:-9|137)\b")
_VANISHED = re.compile(r"exited unexpectedly|unexpectedly terminated|abruptly died")
_ULIMITS = {"as": ("ulimit -v", "address space"), "data": ("ulimit -d", "data mappings")}


def is_about_a_kill(crash: ExceptionRecord, *, surely: bool = False) -> bool:
    """Whether an exception only tells that another process was killed or, unless `surely`, that it vanished."""
    text = "\n".join(crash["verdict"]["evidence"]) if crash["verdict"] else ""
    return bool(_SIGKILL.search(text) or (not surely and _VANISHED.search(text)))


def describe_address_space(record: AddressSpaceRecord) -> str:
    option, what = _ULIMITS[record["rlimit"]]
    size, limit, resident = map(format_size, (record["size_bytes"], record["limit_bytes"], record["resident_bytes"]))
    return (
        f"process {record['pid']} reached {size} of the {limit} of {what} that {option} allows, with {resident} in RAM"
    )


def explain_exception(journal: Journal, crash: ExceptionRecord, read: StoredVerdict) -> Verdict:
    """Adds what was measured to what the log rules made of the traceback, which is `read`."""
    usage = usage_until(journal, crash["t"])
    verdict = Verdict(
        cause=read["cause"],
        confidence=read["confidence"],
        node=journal.start.get("node"),
        rank=journal.start.get("rank") if crash["rank"] is None else crash["rank"],
        summary=read["summary"],
        evidence=[*read["evidence"], *_describe_sample(usage.sample)],
        fixes=read["fixes"],
        also_possible=list(read["also_possible"]),
    )
    if verdict.cause == "memory":
        verdict = _with_host_figures(verdict, journal, usage, journal.last("address_space", pid=crash["pid"]))
    # A job that went on for long without this process may have failed for another reason.
    if verdict.confidence == "certain" and journal.exit and journal.exit["t"] - crash["t"] > 3600:
        return replace(verdict, confidence="likely")
    return verdict


def _describe_sample(sample: MemoryRecord | None) -> Iterator[str]:
    if sample:
        yield f"{format_size(sample['used_bytes'])} of the {format_size(sample['limit_bytes'])} of host RAM was in use"


def _with_host_figures(verdict: Verdict, journal: Journal, usage: Usage, limited: AddressSpaceRecord | None) -> Verdict:
    has_workers = journal.last("loader") or (usage.split and usage.split.get("siblings"))
    if not has_workers:  # which a traceback does not show
        verdict = replace(verdict, fixes=[fix for fix in verdict.fixes if "workers" not in fix] or verdict.fixes)
    if limited and "gpu-memory" not in verdict.also_possible:
        verdict = _under_ulimit(verdict, limited, journal.platform)
    if usage.split and _is_substantial(usage.split, usage.sample, limited):
        verdict = replace(verdict, pattern=usage.pattern, evidence=[*verdict.evidence, *describe_usage(usage)])
    return verdict


def _under_ulimit(verdict: Verdict, limited: AddressSpaceRecord, platform: str) -> Verdict:
    option, what = _ULIMITS[limited["rlimit"]]
    fixes = [f"lift that limit before starting the job: {option} unlimited"]
    if platform in SCHEDULERS:
        fixes.append("if the scheduler sets it, ask for more virtual memory (vmem, h_vmem) when you submit the job")
    # Far from the cap, the failed request may have been too large for the machine as well.
    is_near = limited["size_bytes"] > 0.8 * limited["limit_bytes"]
    return replace(
        verdict,
        confidence="certain" if is_near else "likely",
        summary=f"An allocation failed under `{option}`, which caps a process's {what} however much RAM is free. "
        "It is not GPU memory.",
        evidence=[*verdict.evidence, describe_address_space(limited)],
        fixes=fixes,
        also_possible=[],
    )


def _is_substantial(split: ProcessesRecord, sample: MemoryRecord | None, limited: AddressSpaceRecord | None) -> bool:
    """Whether what the job held mattered, rather than one request that was too large by itself."""
    nearest = limited or sample
    return bool(nearest and own_bytes(split) > nearest["limit_bytes"] / 4)
