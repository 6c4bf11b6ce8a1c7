"""The verdict on a process that died of a failed allocation, on the host or on a GPU."""

import re

from elbowroom.diagnosis.memory.patterns import describe_usage, own_bytes, usage_until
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
    summary, confidence, pattern = read["summary"], read["confidence"], None
    evidence, fixes, also_possible = list(read["evidence"]), list(read["fixes"]), list(read["also_possible"])
    usage = usage_until(journal, crash["t"])
    if usage.sample:
        used, limit = format_size(usage.sample["used_bytes"]), format_size(usage.sample["limit_bytes"])
        evidence.append(f"{used} of the {limit} of host RAM was in use")
    if read["cause"] == "memory" and not journal.last("loader") and not (usage.split and usage.split.get("siblings")):
        fixes = [fix for fix in fixes if "workers" not in fix] or fixes  # a traceback does not show that it has none
    limited = journal.last("address_space", pid=crash["pid"])
    if read["cause"] == "memory" and limited and "gpu-memory" not in also_possible:
        option, what = _ULIMITS[limited["rlimit"]]
        summary = (
            f"An allocation failed under `{option}`, which caps a process's {what} however much RAM is free. It is "
            "not GPU memory."
        )
        # Far from the cap, the failed request may have been too large for the machine as well.
        is_near = limited["size_bytes"] > 0.8 * limited["limit_bytes"]
        confidence, also_possible = "certain" if is_near else "likely", []
        evidence.append(describe_address_space(limited))
        fixes = [f"lift that limit before starting the job: {option} unlimited"]
        if journal.platform in SCHEDULERS:
            fixes.append("if the scheduler sets it, ask for more virtual memory (vmem, h_vmem) when you submit the job")
    if read["cause"] == "memory" and usage.split and _is_substantial(usage.split, usage.sample, limited):
        pattern = usage.pattern
        evidence += describe_usage(usage)
    # The job went on for long without this process, so it may have failed for another reason.
    if confidence == "certain" and journal.exit and journal.exit["t"] - crash["t"] > 3600:
        confidence = "likely"
    return Verdict(
        cause=read["cause"],
        pattern=pattern,
        confidence=confidence,
        node=journal.start.get("node"),
        rank=journal.start.get("rank") if crash["rank"] is None else crash["rank"],
        summary=summary,
        evidence=evidence,
        fixes=fixes,
        also_possible=also_possible,
    )


def _is_substantial(split: ProcessesRecord, sample: MemoryRecord | None, limited: AddressSpaceRecord | None) -> bool:
    """Whether what the job held mattered, rather than one request that was too large by itself."""
    nearest = limited or sample
    return bool(nearest and own_bytes(split) > nearest["limit_bytes"] / 4)
