"""Why a GPU was full, from what was seen of the card and of the job's steps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from elbowroom.units import GIB, format_duration, format_size

if TYPE_CHECKING:
    from collections.abc import Sequence

    from elbowroom.diagnosis.verdict import Pattern, Verdict
    from elbowroom.journal.reader import Journal
    from elbowroom.journal.records import GpuErrorRecord, GpuJobRecord, GpuRecord

_WINDOWS = 4
_LEAST_GROWTH_STEPS = 20
_RECENT_S = 120.0
_MOST_SPARED_BYTES = GIB // 2  # that a full card still shows as free
_SMALLER = "make the batches smaller, and accumulate gradients to keep the effective batch size"


@dataclass(frozen=True)
class Growth:
    """How much more of a card a process held after some steps than before them."""

    bytes: int
    steps: int
    seconds: float

    @property
    def bytes_a_step(self) -> float:
        return self.bytes / self.steps

    @property
    def bytes_a_second(self) -> float:
        return self.bytes / self.seconds


def find_growth(reports: Sequence[GpuJobRecord]) -> Growth | None:
    """What one process holds between steps, if that climbs throughout the later two thirds of its reports.

    It follows each window's lowest point, so that neither a long batch nor a single jump is growth."""
    ends = [report for report in reports if report["is_between_steps"]]
    ends = ends[len(ends) // 3 :]
    if len(ends) < _WINDOWS:
        return None
    edges = [len(ends) * number // _WINDOWS for number in range(_WINDOWS + 1)]
    lows = [min(ends[start:end], key=lambda report: report["allocated_bytes"]) for start, end in pairwise(edges)]
    rises = [_between(before, after) for before, after in pairwise(lows)]
    whole = _between(lows[0], lows[-1])
    if whole.steps < _LEAST_GROWTH_STEPS or any(min(rise.bytes, rise.steps, rise.seconds) <= 0 for rise in rises):
        return None
    rates = [rise.bytes_a_step for rise in rises]
    return whole if min(rates) > max(rates) / 3 else None


def _between(before: GpuJobRecord, after: GpuJobRecord) -> Growth:
    steps = (after["step"] or 0) - (before["step"] or 0)
    return Growth(after["allocated_bytes"] - before["allocated_bytes"], steps, after["t"] - before["t"])


def describe_rescue(reports: Sequence[GpuJobRecord]) -> tuple[str, int] | None:
    """What the rescue did and cost, and the most that a card lacked. None if the run needed none."""
    worst = max(reports, key=lambda report: report["peak_host_bytes"], default=None)
    if not worst or not worst["peak_host_bytes"]:
        return None
    lost_s = max(report["lost_s"] for report in reports)
    cost = f", and those steps took {format_duration(lost_s)} longer than usual" if lost_s and worst["step"] else ""
    size_bytes = worst["peak_host_bytes"]
    return f"up to {format_size(size_bytes)} of host RAM stood in for GPU {worst['gpu']}{cost}", size_bytes


def explain_gpu(journal: Journal, from_text: Verdict) -> Verdict:
    """Sharpens the verdict that the job's exception gave. Any other cause, and any unclear case, is left as it is."""
    exception = next((each for each in reversed(journal.all("exception")) if each["verdict"]), None)
    if from_text.cause != "gpu-memory" or not exception:
        return from_text
    error = journal.last("gpu_error", pid=exception["pid"])
    if not error or exception["t"] - error["t"] > _RECENT_S:
        return _with_neighbours(journal, from_text)
    reports = journal.all("gpu_job", pid=error["pid"])
    card = journal.last("gpu", gpu=error["gpu"])
    pattern, why, fixes = _find_pattern(error, reports, card)
    figures = (
        f"it asked for {format_size(error['request_bytes'])} with {format_size(error['free_bytes'])} free on a card of"
        f" {format_size(error['total_bytes'])}, while its tensors held {format_size(error['allocated_bytes'])}"
    )
    no_rescue, rescue_fix = _why_no_rescue(error, reports)
    place = f"GPU {error['gpu']} ran out of memory{_when(error['step'])}"
    # torch's message counts the host RAM as the card's, which misleads whoever reads only that.
    unexplained = place if describe_rescue(reports) else from_text.summary
    return replace(
        from_text,
        pattern=pattern or from_text.pattern,
        summary=f"{place}: {why}" if why else unexplained,
        evidence=[figures, *filter(None, [no_rescue, card and _describe_others(card)])],
        fixes=[*(fixes or from_text.fixes)[: 2 if rescue_fix else 3], *filter(None, [rescue_fix])],
    )


def _when(step: int | None) -> str:
    if step is None:
        return ""
    return f" after step {step:,}" if step else " in the first step"


def _find_pattern(
    error: GpuErrorRecord, reports: Sequence[GpuJobRecord], card: GpuRecord | None
) -> tuple[Pattern | None, str, list[str]]:
    lacking_bytes = error["request_bytes"] - error["free_bytes"]
    if lacking_bytes < -_MOST_SPARED_BYTES or error["request_bytes"] > error["total_bytes"]:
        # A memory fraction, or one absurd request. torch's own message tells of both.
        return None, "", []
    growth = find_growth(reports)
    ends = [report for report in reports if report["is_between_steps"]]
    if growth and ends[-1]["allocated_bytes"] - ends[0]["allocated_bytes"] >= error["reserved_bytes"] / 20:
        why = f"the job kept {format_size(growth.bytes_a_step)} more after each step, over {growth.steps:,} steps"
        return "growth", why, ["find the tensors that are kept from step to step, and store .item() or .detach().cpu()"]
    if card and sum(card["others"].values()) >= max(lacking_bytes, error["total_bytes"] / 20):
        why = f"other processes held {format_size(sum(card['others'].values()))} of the card"
        return "neighbour", why, ["use a card that is free (nvidia-smi lists each card's users)", _SMALLER]
    unused_bytes = error["reserved_bytes"] - error["allocated_bytes"]
    if unused_bytes >= max(error["request_bytes"], error["reserved_bytes"] / 10):
        why = f"PyTorch held {format_size(unused_bytes)} that was unused, but in pieces too small for the request"
        return "fragmentation", why, ["set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", _SMALLER]
    earlier = [each["peak_bytes"] for each in ends if each["t"] < error["t"] and not each["peak_host_bytes"]]
    needed_bytes = error["allocated_bytes"] + error["request_bytes"]
    if earlier and error["refusal"] != "never-fitted" and needed_bytes > earlier[-1]:
        why = f"it needed at least {format_size(needed_bytes)}, where earlier steps took {format_size(earlier[-1])}"
        return "peak", why, ["cap the length or size of the largest batches, also those of the evaluation", _SMALLER]
    return None, "", []


def _why_no_rescue(error: GpuErrorRecord, reports: Sequence[GpuJobRecord]) -> tuple[str | None, str | None]:
    """Why host RAM did not stand in for the card, and the fix for that."""
    match error["refusal"]:
        case "never-fitted":
            return "host RAM stands in only for a job that has first made a few steady steps on its own", None
        case "probing":
            return "host RAM does not stand in during a search for the batch size, or a CUDA graph's capture", None
        case "too-slow" if reports:
            cost = format_duration(reports[-1]["lost_s"])
            return f"host RAM stood in until that had cost {cost}", "to let it go on slowly, run it with --wait forever"
        case "over-share" if error["request_bytes"] <= error["total_bytes"]:
            share_bytes = error["share_bytes"] or 0
            more = f"--gpu-overflow {2 * (share_bytes + error['request_bytes']) // GIB + 1}G"
            return (
                f"the {format_size(share_bytes)} of host RAM that may stand in for the card was not enough",
                f"if the machine has the RAM to spare, allow more: {more}",
            )
        case "driver":
            return "the driver refused to let host RAM stand in", None
    return None, None


def _with_neighbours(journal: Journal, verdict: Verdict) -> Verdict:
    """Adds who else used the cards, which is all that is seen of JAX and TensorFlow."""
    cards = {card["gpu"]: card for card in journal.all("gpu")}.values()
    return replace(verdict, evidence=[*verdict.evidence, *filter(None, map(_describe_others, cards))][:6])


def _describe_others(card: GpuRecord) -> str | None:
    largest = sorted(card["others"].items(), key=lambda pair: -pair[1])[:3]
    users = ", ".join(f"process {pid} ({format_size(size)})" for pid, size in largest)
    return f"GPU {card['gpu']} was also used by {users}" if users else None
