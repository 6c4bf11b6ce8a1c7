"""Names what took the memory, where the splits, loaders and steps in a journal show it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from elbowroom.diagnosis.memory.climb import Climb, RamGrowth, growth_over_steps, last_climb
from elbowroom.diagnosis.verdict import Pattern
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import LoaderRecord, MemoryPart, MemoryRecord, ProcessesRecord
from elbowroom.text import counted
from elbowroom.units import format_size

PARTS: tuple[MemoryPart, ...] = ("main_bytes", "workers_bytes", "queued_bytes", "shared_bytes", "other_bytes")

STILL_TO_GROW = 2  # a kill comes before the job, or a part of it, has shown all that it needs

_NOTABLE_SHARE = 0.1  # of the memory in use
_STALL_S = 30.0  # how long a job may stand still at its limit before it is killed
_OF_THE_SPLIT = ("prefetch", "copy-on-write", "fan-out")

R = TypeVar("R", MemoryRecord, ProcessesRecord)


@dataclass(frozen=True)
class LoaderLoad:
    """One loader, or the same one on each of `copies` ranks."""

    workers: int
    prefetch_factor: int
    batch_size: int | None
    batch_bytes: int
    making_bytes: int
    copies: int
    was_growing: bool = False

    def need_bytes(self, workers: int | None = None, prefetch: int | None = None) -> int:
        """What it needs with its queue full, a batch in the trainer's hands, and every worker making one."""
        workers, prefetch = workers or self.workers, prefetch or self.prefetch_factor
        batch, making = self.batch_bytes, self.making_bytes
        return int(self.copies * ((workers * prefetch + 1) * batch + workers * max(0, making - batch)))

    def to_allow_for(self) -> "LoaderLoad":
        """The load that settings should be chosen for."""
        if not self.was_growing:
            return self
        batch, making = STILL_TO_GROW * self.batch_bytes, STILL_TO_GROW * self.making_bytes
        return replace(self, batch_bytes=batch, making_bytes=making, was_growing=False)

    def __str__(self) -> str:
        """The terms of `need_bytes`, so that a reader can check the sum."""
        batches = self.workers * self.prefetch_factor + 1
        samples = f" (batch size {self.batch_size})" if self.batch_size else ""
        text = (
            f"{counted(self.workers, 'worker')} x prefetch_factor {self.prefetch_factor} x batches of"
            f" {format_size(self.batch_bytes)}{samples}, and one batch in use,"
            f" take {format_size(batches * self.batch_bytes)}"
        )
        if self.making_bytes > self.batch_bytes:
            text += f"; each worker needs {format_size(self.making_bytes - self.batch_bytes)} more to make one"
        if self.making_bytes > self.batch_bytes or self.copies > 1:
            ranks = f"for {self.copies} ranks " if self.copies > 1 else ""
            text += f"; {ranks}that is {format_size(self.need_bytes())} in all"
        return text


@dataclass
class Usage:
    """The job's memory as a failure came."""

    sample: MemoryRecord | None
    split: ProcessesRecord | None
    loader: LoaderLoad | None
    pattern: Pattern | None = None
    climb: Climb | None = None
    growth: RamGrowth | None = None
    fixed_bytes: int = 0  # what would be in use without the loader's batches
    sibling_bytes: int = 0  # the most that one process of a fan-out was seen to hold
    unfilled_bytes: int = 0  # what the job had been granted in its last rise, and had not yet touched


def usage_until(journal: Journal, at: float, *, was_killed: bool = False) -> Usage:
    """What the journal shows of memory up to a failure at that time."""
    samples = [record for record in journal.all("memory") if record["t"] <= at + 1]
    # A job that has yet to enter its cgroup, or is leaving it as it dies, is sampled as part of the whole machine.
    samples = [sample for sample in samples if sample["kind"] != "host"] or samples
    splits = [record for record in journal.all("processes") if record["t"] <= at + 1]
    splits = _until_the_peak([split for split in splits if split["t"] <= at] or splits, _credible_bytes)
    usage = Usage(samples[-1] if samples else None, splits[-1] if splits else None, _largest_loader(journal, at))
    if not usage.sample:
        return usage
    samples = _until_the_peak(samples, lambda sample: sample["used_bytes"])
    top_bytes, ended = samples[-1]["used_bytes"], max(at, samples[-1]["t"])
    if was_killed and usage.sample["kind"] != "host":  # it was at its limit, though perhaps too briefly for a sample
        top_bytes = max(top_bytes, usage.sample["limit_bytes"])
    usage.climb = last_climb(samples, top_bytes, ended)
    usage.growth = growth_over_steps(journal, samples, top_bytes, ended)
    if usage.split:
        # The splits of the last rise, from the one that held as it began.
        began = usage.climb.began if usage.climb else ended
        during = splits[max(0, sum(split["t"] < began for split in splits) - 1) :]
        usage.fixed_bytes = max(0, usage.split["used_bytes"] - _batch_bytes(usage.split, usage.loader))
        usage.sibling_bytes = max(split.get("largest_sibling_bytes", 0) for split in during)
        usage.unfilled_bytes = _unfilled_bytes(during, top_bytes)
        usage.pattern = _pattern(usage, during, usage.sample, ranks=len(journal.all("collectives")))
    return usage


def own_bytes(split: ProcessesRecord) -> int:
    return sum(split[part] for part in PARTS)


def _credible_bytes(split: ProcessesRecord) -> int:
    """What a split agrees on. The dying distort one: their own pages count as nobody's, shared ones for each fork."""
    return split["used_bytes"] - abs(split["used_bytes"] - own_bytes(split))


def _until_the_peak(records: list[R], size_of: Callable[[R], int]) -> list[R]:
    """The records without the last ones that may be from after the victim had gone."""
    records = sorted(records, key=lambda record: record["t"])  # a clock can be set back
    recent = [i for i, record in enumerate(records) if i >= len(records) - 3 or records[-1]["t"] - record["t"] < 2]
    return records[: 1 + max(recent, key=lambda index: (size_of(records[index]), index), default=0)]


def _pattern(usage: Usage, during: list[ProcessesRecord], sample: MemoryRecord, ranks: int) -> Pattern | None:
    first, last, loader = during[0], during[-1], usage.loader
    if is_mostly_others(last):
        return None
    batches, room = _batch_bytes(last, loader), sample["limit_bytes"] - usage.fixed_bytes
    # A jump in the size of batches can kill between two splits; the workers have posted the size by then.
    if loader and loader.need_bytes(prefetch=1) > room:
        batches = min(max(batches, room), loader.need_bytes())
    copied = last["copied_bytes"] if has_copies(last) else 0
    others_rise = _rest_bytes(last, loader) - _rest_bytes(first, loader)
    if max(batches, copied) > max(others_rise, _NOTABLE_SHARE * sample["limit_bytes"]):
        return "prefetch" if batches >= copied else "copy-on-write"
    if usage.growth:
        return "growth"
    if _has_fanned_out(first, last, sample, ranks):
        return "fan-out"
    return "peak" if usage.climb and usage.climb.is_sudden else None


def is_mostly_others(split: ProcessesRecord) -> bool:
    return 2 * own_bytes(split) < split["used_bytes"]


def has_copies(split: ProcessesRecord) -> bool:
    """Whether the workers have copied much, and hold little else. Every fork copies a little."""
    return split["copied_bytes"] > max(_NOTABLE_SHARE * split["used_bytes"], split["workers_bytes"] / 2)


def _rest_bytes(split: ProcessesRecord, loader: LoaderLoad | None) -> int:
    return own_bytes(split) - _batch_bytes(split, loader) - split["copied_bytes"]


def _has_fanned_out(first: ProcessesRecord, last: ProcessesRecord, sample: MemoryRecord, ranks: int) -> bool:
    """Whether processes side by side, other than the ranks, hold much of the memory, and the last rise was theirs."""
    together = last.get("siblings_bytes", 0)
    if last.get("siblings", 0) <= max(1, ranks) or last.get("largest_sibling_bytes", 0) > 0.75 * together:
        return False
    others_rise = own_bytes(last) - together - (own_bytes(first) - first.get("siblings_bytes", 0))
    return together > sample["limit_bytes"] / 4 and others_rise < together / 2


def _unfilled_bytes(during: list[ProcessesRecord], top_bytes: int) -> int:
    """What was granted in the last rise and not touched. It is a hint: allocators also reserve what they never use."""
    granted = sum(
        after.get("allocated_bytes", 0) - before.get("allocated_bytes", 0)
        for before, after in pairwise(during)
        if (before.get("siblings"), before["workers"]) == (after.get("siblings"), after["workers"])
    )
    return max(0, during[0]["used_bytes"] + granted - top_bytes)


def loaders_need_bytes(journal: Journal) -> int:
    """What the loaders' batches needed as the record ends."""
    load = _largest_loader(journal, journal.records[-1]["t"])
    return load.need_bytes() if load else 0


def _largest_loader(journal: Journal, at: float) -> LoaderLoad | None:
    """The largest of the loaders in use at a time. One's end is recorded late by up to a twentieth of the run."""
    latest = {record["id"]: record for record in journal.all("loader") if record["batch_bytes"]}
    since = at - max(2.0, (at - journal.records[0]["t"]) / 20) if journal.records else at
    alike: dict[tuple[object, ...], list[LoaderRecord]] = {}
    for record in latest.values():
        if record["active"] or record["t"] >= since:
            alike.setdefault((record["workers"], record["prefetch_factor"], record["batch_size"]), []).append(record)
    loads = [_load_of(journal, records, at) for records in alike.values()]
    return max(filter(None, loads), key=LoaderLoad.need_bytes, default=None)


def _load_of(journal: Journal, alike: list[LoaderRecord], at: float) -> LoaderLoad | None:
    largest = max(alike, key=lambda record: record["batch_bytes"] or 0)
    batch_bytes, prefetch_factor = largest["batch_bytes"], largest["prefetch_factor"]
    if not batch_bytes or not prefetch_factor:
        return None
    history = [(r["t"], r["batch_bytes"]) for r in journal.all("loader", id=largest["id"]) if r["batch_bytes"]]
    # Length-sorted data: the largest batch so far was among the last, and larger ones were still to come.
    began, first_bytes = history[0]
    lately = min((began + at) / 2, at - _STALL_S)
    earlier_bytes = max((size for time, size in history if time <= lately), default=first_bytes)
    return LoaderLoad(
        workers=largest["workers"],
        prefetch_factor=prefetch_factor,
        batch_size=largest["batch_size"],
        batch_bytes=batch_bytes,
        making_bytes=largest["making_bytes"] or 0,
        copies=len({record["rank"] for record in alike}),
        was_growing=batch_bytes > 1.05 * earlier_bytes,
    )


def _batch_bytes(split: ProcessesRecord, loader: LoaderLoad | None) -> int:
    """The size of the batches that are queued or being made. Pinned ones and non-tensors wait in a process's pages."""
    if not loader:
        return int(split["queued_bytes"])
    making = loader.copies * loader.workers * loader.making_bytes
    elsewhere = max(0, split["backlog_bytes"] - split["queued_bytes"])
    in_workers = min(max(0, split["workers_bytes"] - split["copied_bytes"]), making + elsewhere)
    return int(split["queued_bytes"] + max(in_workers, min(elsewhere, split["main_bytes"] + split["other_bytes"])))


def describe_split(split: ProcessesRecord) -> str:
    """`1.2 GB was in use: 210 MB by the main process, 380 MB by 4 workers, ...`. The parts add up to the total."""
    total = max(split["used_bytes"], own_bytes(split))  # they are read a moment apart
    has_peers = (
        split.get("siblings_bytes", 0) > split["workers_bytes"] and 2 * split["other_bytes"] > split["main_bytes"]
    )
    parts = {
        "the largest process" if has_peers else "the main process": split["main_bytes"],
        counted(split["workers"], "worker"): split["workers_bytes"],
        "queued batches": split["queued_bytes"],
        "shared memory and files in RAM": split["shared_bytes"],
        "elbowroom and the job's other processes": split["other_bytes"],
        "the kernel and other programs": total - own_bytes(split),
    }
    shares = [f"{format_size(size)} by {name}" for name, size in parts.items() if size and size >= total / 200]
    return f"{format_size(total)} was in use: {', '.join(shares)}"


def describe_copies(split: ProcessesRecord) -> str:
    workers = counted(split["workers"], "forked worker")
    return f"{workers} had copied {format_size(split['copied_bytes'])} of the main process's memory by touching it"


def describe_usage(usage: Usage) -> list[str]:
    """The lines of evidence: where the memory was, and the figures that its pattern rests on."""
    split, climb = usage.split, usage.climb
    figures = _describe_pattern(usage) or ([str(climb)] if climb else [])
    if split and (usage.pattern in _OF_THE_SPLIT or not climb or 2 * split["used_bytes"] > climb.to_bytes):
        return [f"when it was last measured, {describe_split(split)}", *figures]
    return figures


def _describe_pattern(usage: Usage) -> list[str]:
    split, loader = usage.split, usage.loader
    if usage.pattern == "prefetch" and loader:
        allowed = format_size(loader.to_allow_for().batch_bytes)
        guess = f"the batches were still growing, so the fixes allow for {allowed} each, which is a guess"
        return [f"in the data loader, {loader}", *([guess] if loader.was_growing else [])]
    if usage.pattern == "copy-on-write" and split:
        return [describe_copies(split)]
    if usage.pattern == "fan-out" and split:
        return [f"{split['siblings']} processes side by side held {format_size(split['siblings_bytes'])} of that"]
    return [str(usage.growth)] if usage.pattern == "growth" else []
