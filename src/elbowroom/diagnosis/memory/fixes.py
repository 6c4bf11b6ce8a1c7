"""What to change so that a job fits, in its own numbers."""

from bisect import bisect_right
from typing import NamedTuple

from elbowroom.diagnosis.memory.climb import RamGrowth
from elbowroom.diagnosis.memory.patterns import STILL_TO_GROW, LoaderLoad, Usage, is_mostly_others
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import ProcessesRecord
from elbowroom.limits.platform import memory_fix
from elbowroom.text import counted
from elbowroom.units import format_size

COPY_ON_WRITE_FIX = (
    "keep the items that the workers read in numpy or Arrow arrays, not in Python lists or dicts; merely reading a "
    "Python object makes a worker copy it"
)
_USABLE_SHARE = 0.9
_LONG_RISE_S = 600.0


class _MoreRam(NamedTuple):
    """Words the advice to ask for more RAM, and for more than the job had reached."""

    platform: str
    reached_bytes: int

    def fix(self, need_bytes: float, basis: str) -> str:
        return f"{memory_fix(self.platform, max(1.1 * self.reached_bytes, need_bytes / _USABLE_SHARE))} ({basis})"


def fixes_for_usage(usage: Usage, journal: Journal) -> list[str]:
    """The fixes for a kill. More RAM comes first, unless the figures show that a change would make the job fit."""
    if not usage.sample:
        return []
    limit, split, overflow = usage.sample["limit_bytes"], usage.split, journal.last("overflow")
    room = _USABLE_SHARE * limit
    reached = limit + (overflow["peak_bytes"] if overflow else 0)  # at most: a page may be in both places
    more = _MoreRam(journal.platform, reached)
    if split and is_mostly_others(split):
        return ["end the other programs that share this memory, or delete their files in /dev/shm"]
    if usage.pattern == "prefetch" and usage.loader:
        load = usage.loader.to_allow_for()
        enough = more.fix(usage.fixed_bytes + load.need_bytes(), "enough for a full queue")
        return [*_loader_fixes(load, room - usage.fixed_bytes), enough]
    if usage.pattern == "copy-on-write" and split:
        return _copying_fixes(split, room, more)
    if usage.pattern == "fan-out" and split:
        return _fan_out_fixes(split, usage.sibling_bytes, room, more)
    guessed_bytes = max(STILL_TO_GROW * _USABLE_SHARE * reached, reached + usage.unfilled_bytes)
    basis = f"a guess: it needed more than {format_size(limit)}, and did not live to show how much"
    guess = more.fix(guessed_bytes, basis)
    if usage.pattern == "growth" and usage.growth:
        return _growth_fixes(usage.growth, journal, more, guess)
    if usage.climb and usage.climb.is_steady and usage.climb.lasted_s > _LONG_RISE_S:
        return [guess, "if memory should have levelled off by then, look for what the job keeps"]
    return [guess]


def _copying_fixes(split: ProcessesRecord, room_bytes: float, more: _MoreRam) -> list[str]:
    rest, each = split["used_bytes"] - split["copied_bytes"], max(1, split["main_bytes"])
    fitting = min(split["workers"] - 1, int((room_bytes - rest) // each))
    fewer = f"use at most {counted(fitting, 'worker')}, since each may copy all {format_size(each)}"
    enough = more.fix(rest + split["workers"] * each, "enough for a whole copy in each worker")
    return [COPY_ON_WRITE_FIX, fewer, enough] if fitting > 0 else [COPY_ON_WRITE_FIX, enough]


def _fan_out_fixes(split: ProcessesRecord, sibling_bytes: int, room_bytes: float, more: _MoreRam) -> list[str]:
    rest, each = split["used_bytes"] - split["siblings_bytes"], STILL_TO_GROW * max(1, sibling_bytes)
    fitting = int((room_bytes - rest) // each)
    count = max(1, min(fitting, split["siblings"] // 2))
    fewer = f"run only {counted(count, 'worker process', 'worker processes')} at a time"
    enough = more.fix(rest + split["siblings"] * each, f"a guess, which allows {format_size(each)} for each process")
    return [fewer, enough] if fitting > 0 else [enough, fewer]


def _growth_fixes(growth: RamGrowth, journal: Journal, more: _MoreRam, guess: str) -> list[str]:
    look = f"look for what the job keeps: memory grows by about {format_size(growth.bytes_each)} a {growth.unit}"
    progress = journal.last("progress")
    total_steps = progress.get("total_steps") if progress and growth.unit == "step" else None
    if not total_steps or total_steps <= growth.last:
        return [look, guess]
    final_bytes = growth.to_bytes + (total_steps - growth.last) * growth.bytes_each
    return [more.fix(final_bytes, "enough to go on growing until the last step"), look]


def _fitting_settings(load: LoaderLoad, room_bytes: float) -> tuple[int, int] | None:
    """The workers and prefetch_factor that fit. Workers come first: they set the speed and the augmentations."""
    workers = bisect_right(range(1, load.workers + 1), room_bytes, key=lambda count: load.need_bytes(count, 1))
    factors = range(1, load.prefetch_factor + 1)
    return (workers, bisect_right(factors, room_bytes, key=lambda n: load.need_bytes(workers, n))) if workers else None


def _loader_fixes(load: LoaderLoad, room_bytes: float) -> list[str]:
    fitting = _fitting_settings(load, room_bytes)
    fixes = []
    if fitting and fitting != (load.workers, load.prefetch_factor):
        effect = "the results stay the same" if fitting[0] == load.workers else "augmentations will differ"
        needs = format_size(load.need_bytes(*fitting))
        fixes.append(f"use num_workers={fitting[0]} and prefetch_factor={fitting[1]}, which need {needs} ({effect})")
    share = room_bytes / load.need_bytes()
    samples = int(share * (load.batch_size or 0))
    if share >= 1:
        fixes.append("lower the batch size or num_workers, so that the loader holds less")
    elif samples >= 1:
        fixes.append(
            f"make the batches smaller: with {counted(load.workers, 'worker')}, a batch size of {samples} fits"
        )
    return fixes
