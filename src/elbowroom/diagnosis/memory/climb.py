"""How memory got to its top: its last rise, and whether it grew with the job's steps."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from elbowroom.journal.reader import Journal
from elbowroom.journal.records import MemoryRecord
from elbowroom.units import format_duration, format_size

_LONGEST_PEAK_S = 300.0  # a save or a load of the largest models
_LEAST_RISE = 0.02  # of the top; a slow leak needs only the room that was left
_LEAST_PEAK = 0.1
_FEWEST = {"step": 10, "checkpoint": 3}  # that a rise has to span before it is called growth


@dataclass(frozen=True)
class Climb:
    """The last rise of memory in time."""

    began: float
    lasted_s: float
    from_bytes: int
    to_bytes: int
    is_steady: bool
    is_sudden: bool  # it came at the end, on top of a level

    def __str__(self) -> str:
        sizes = f"from {format_size(self.from_bytes)} to {format_size(self.to_bytes)}"
        if self.lasted_s < 1:
            return f"memory rose {sizes} in its last moments"
        verb = "rose steadily" if self.is_steady else "rose"
        return f"memory {verb} {sizes} in the last {format_duration(self.lasted_s)}"


@dataclass(frozen=True)
class RamGrowth:
    """A rise of RAM that kept pace with the job's steps or checkpoints."""

    unit: str  # "step" or "checkpoint"
    first: int
    last: int
    from_bytes: int
    to_bytes: int

    @property
    def bytes_each(self) -> float:
        return (self.to_bytes - self.from_bytes) / (self.last - self.first)

    def __str__(self) -> str:
        return (
            f"memory grew from {format_size(self.from_bytes)} at {self.unit} {self.first:,}"
            f" to {format_size(self.to_bytes)} at {self.unit} {self.last:,}"
        )


def last_climb(samples: list[MemoryRecord], top_bytes: int, ended: float) -> Climb | None:
    """The rise since the middle of the run. `samples` end where memory was highest, and it went on to `top_bytes`."""
    floor_at, age_s = _floors(samples), ended - samples[0]["t"]
    middle = ended - age_s / 2
    level = floor_at(middle)
    if top_bytes - level < _LEAST_RISE * top_bytes:
        return None
    # A sample is recorded only when it has changed, so a level lasts until the first one above it.
    ceiling = level + (top_bytes - level) / 20
    began = next((sample["t"] for sample in samples if floor_at(sample["t"]) > ceiling), ended)
    lasted_s = ended - began
    thirds = [level, floor_at(began + lasted_s / 3), floor_at(ended - lasted_s / 3), top_bytes]
    is_sudden = lasted_s <= min(age_s / 4, _LONGEST_PEAK_S) and top_bytes - level >= _LEAST_PEAK * top_bytes
    return Climb(began, lasted_s, level, top_bytes, _is_spread(thirds) and not is_sudden, is_sudden)


def growth_over_steps(journal: Journal, samples: list[MemoryRecord], top_bytes: int, ended: float) -> RamGrowth | None:
    """The rise of memory all through the later steps that were seen, or else through the later checkpoints."""
    steps = [(each["t"], int(step)) for each in journal.all("progress") if (step := each.get("step"))]
    if not steps and (latest := journal.last("gpu_job")):  # on a GPU, any loop's optimizer steps are counted
        steps = [(each["t"], step) for each in journal.all("gpu_job", pid=latest["pid"]) if (step := each["step"])]
    saves = journal.all("save")
    saved = [(save["t"], save["number"]) for save in saves if save["series"] == saves[0]["series"]]
    floor_at = _floors(samples)
    for unit, marks in (("step", steps), ("checkpoint", saved)):
        marks = [mark for mark in marks if mark[0] <= ended][1:]  # the first step makes the optimizer's state
        while len(marks) >= 4:  # a leak may have begun late
            chosen = [marks[(len(marks) - 1) * third // 3] for third in range(4)]
            sizes = [floor_at(time) for time, _ in chosen]
            growth = RamGrowth(unit, chosen[0][1], chosen[-1][1], sizes[0], sizes[-1])
            # What ran out may rather be something large that came on top, such as an evaluation.
            least_bytes = max(_LEAST_RISE * top_bytes, top_bytes - sizes[-1])
            is_long = growth.last - growth.first >= _FEWEST[unit]
            if is_long and sizes[-1] - sizes[0] >= least_bytes and _is_spread(sizes):
                return growth
            marks = marks[len(marks) // 2 :]
    return None


def _floors(samples: list[MemoryRecord]) -> Callable[[float], int]:
    """What was never given back after a time. This hides each epoch's rise and fall, and earlier peaks."""
    times = [sample["t"] for sample in samples]
    floors = list(accumulate((sample["used_bytes"] for sample in reversed(samples)), min))[::-1]
    return lambda time: floors[max(0, bisect_right(times, time) - 1)]


def _is_spread(sizes: list[int]) -> bool:
    """Whether each stretch has a fair part of the whole rise, as opposed to one jump or a rise that levels off."""
    return all(after - before > (sizes[-1] - sizes[0]) / 8 for before, after in pairwise(sizes))
