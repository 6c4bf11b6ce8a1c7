"""What to change so that a job fits, in its own numbers."""

from bisect import bisect_right

from elbowroom.diagnosis.memory.climb import Growth
from elbowroom.diagnosis.memory.patterns import LoaderLoad, Usage, is_mostly_others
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
_STILL_TO_GROW = 2  # a kill comes before the job, or one of its tasks, has shown all that it needs
_LONG_RISE_S = 600.0


def fixes_for_usage(usage: Usage, journal: Journal) -> list[str]:
    """More RAM comes first, unless the figures show that a change to the job would make it fit."""
    if not usage.sample:
        return []
    limit, split = usage.sample["limit_bytes"], usage.split
    room = _USABLE_SHARE * limit
    overflow = journal.last("overflow")
    reached = limit + (overflow["peak_bytes"] if overflow else 0)  # at most: a page may be in both places

    def more(need_bytes: float, basis: str) -> str:
        return f"{memory_fix(journal.platform, max(1.1 * reached, need_bytes / _USABLE_SHARE))} ({basis})"

    guess = more(
        max(_STILL_TO_GROW * _USABLE_SHARE * reached, reached + usage.unfilled_bytes),
        f"a guess: it needed more than {format_size(limit)}, and did not live to show how much",
    )
    if split and is_mostly_others(split):
        return ["end the other programs that share this memory, or delete their files in /dev/shm"]
    if usage.pattern == "prefetch" and usage.loader:
        load = usage.loader.to_allow_for()
        enough = more(usage.fixed_bytes + load.need_bytes(), "enough for a full queue")
        return [*_loader_fixes(load, room - usage.fixed_bytes), enough]
    if usage.pattern == "copy-on-write" and split:
        rest, each = split["used_bytes"] - split["copied_bytes"], max(1, split["main_bytes"])
        fitting = min(split["workers"] - 1, int((room - rest) // each))
        fewer = f"use at most {counted(fitting, 'worker')}, since each may copy all {format_size(each)}"
        enough = more(rest + split["workers"] * each, "enough for a whole copy in each worker")
        return [COPY_ON_WRITE_FIX, fewer, enough] if fitting > 0 else [COPY_ON_WRITE_FIX, enough]
    if usage.pattern == "fan-out" and split:
        each = _STILL_TO_GROW * max(1, usage.sibling_bytes)
        rest = split["used_bytes"] - split["siblings_bytes"]
        enough = more(rest + split["siblings"] * each, f"a guess, which allows {format_size(each)} for each process")
        fitting = int((room - rest) // each)
        return [_fewer(split, fitting), enough] if fitting > 0 else [enough, _fewer(split, 1)]
    if usage.pattern == "growth" and (growth := usage.growth):
        look = f"look for what the job keeps: memory grows by about {format_size(growth.bytes_each)} a {growth.unit}"
        if steps := _steps_left(growth, journal):
            return [
                more(growth.to_bytes + steps * growth.bytes_each, "enough to go on growing until the last step"),
                look,
            ]
        return [look, guess]
    if usage.climb and usage.climb.is_steady and usage.climb.lasted_s > _LONG_RISE_S:
        return [guess, "if memory should have levelled off by then, look for what the job keeps"]
    return [guess]


def _fewer(split: ProcessesRecord, fitting: int) -> str:
    count = max(1, min(fitting, split["siblings"] // 2))
    return f"run only {counted(count, 'worker process', 'worker processes')} at a time"


def _steps_left(growth: Growth, journal: Journal) -> float | None:
    progress = journal.last("progress")
    total = progress.get("total_steps") if progress and growth.unit == "step" else None
    return total - growth.last if total and total > growth.last else None


def _fitting_settings(load: LoaderLoad, room_bytes: float) -> tuple[int, int] | None:
    """As many workers as possible, since they set the speed, and their number changes the augmentations."""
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
