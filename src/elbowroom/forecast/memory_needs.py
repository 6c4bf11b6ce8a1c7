"""What one node needs of /dev/shm, RAM and its GPUs: the peaks that were seen, since none grows with each save."""

from collections.abc import Sequence

from elbowroom.forecast.needs import ResourceNeed
from elbowroom.forecast.rates import Point, sliced, steady_rate
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import ProcessesRecord
from elbowroom.limits.mounts import SHM
from elbowroom.units import format_size

_SHORTEST_TREND_S = 60.0


def shm_need(journal: Journal, node: str | None, duration_s: float) -> ResourceNeed | None:
    samples = journal.all("shm")
    if not samples:
        return None
    available = max(sample["free_bytes"] + sample["run_bytes"] for sample in samples[-3:])
    # A loader unlinks its segments at once, so they show among the processes' memory rather than by name.
    peaks = [sample["run_bytes"] + sample["lifted_bytes"] for sample in samples]
    peaks += [split["queued_bytes"] for split in journal.all("processes")]
    need = max(peaks)
    if lift := journal.last("lift"):
        need = max(need, available + (lift["size_bytes"] or 1))
    if need <= available:
        return ResourceNeed("shm", SHM, node, need, available, fits=True)
    fixes = [
        "start it with `elbowroom run`, which keeps what does not fit in ordinary RAM",
        f"give /dev/shm more than {format_size(need)} (docker run --shm-size; in Kubernetes an emptyDir in Memory)",
    ]
    return ResourceNeed("shm", SHM, node, need, available, False, fixes)


def _rise_to_come(levels: Sequence[Point], began: float, ended: float, duration_s: float) -> float:
    """How much more the rest of `duration_s` takes, if the rise of the later half goes on."""
    ran_s = ended - began
    points = sliced(levels, ended - ran_s / 2)
    if ran_s < _SHORTEST_TREND_S or len(points) <= 6:
        return 0.0
    return max(0.0, steady_rate(points, confidence=4)) * max(0.0, duration_s - ran_s)


def _note_on_rise(final_bytes: float, need_bytes: int) -> list[str]:
    """A rise is only noted, and not counted in, since a cache that is still filling looks just like a leak."""
    if final_bytes <= need_bytes * 1.1:
        return []
    return [f"it was still rising; if that never levels off, it reaches {format_size(final_bytes)} (a guess)"]


def _own_bytes(split: ProcessesRecord) -> int:
    parts = split["main_bytes"], split["workers_bytes"], split["queued_bytes"], split["shared_bytes"]
    return sum(parts) + split["other_bytes"]


def _others_bytes(journal: Journal) -> int | None:
    """What other programs held under the same limit. None where the limit was the job's alone."""
    first, split = journal.all("memory")[0], max(journal.all("processes"), key=_own_bytes, default=None)
    if not split:
        return first["used_bytes"] if first.get("kind") == "host" else None
    others = max(0, split["used_bytes"] - _own_bytes(split))
    return others if first["kind"] == "host" or min(others, first["used_bytes"]) > split["used_bytes"] / 4 else None


def memory_need(journal: Journal, node: str | None, duration_s: float) -> ResourceNeed | None:
    samples = journal.all("memory")
    if not samples:
        return None
    last, notes = samples[-1], []
    need, available = last["peak_bytes"], last["limit_bytes"]
    others = _others_bytes(journal)
    if others is not None:
        need, available = max(map(_own_bytes, journal.all("processes")), default=0), max(0, available - others)
        need = need or max(0, last["peak_bytes"] - others)
        rise = last["peak_bytes"] - others
        if rise > 1.5 * need + available / 20:
            notes.append(f"for a moment {format_size(rise)} was taken, by this job or by another")
    was_killed = any(kill["victim"] for kill in journal.all("oom_kill"))
    if was_killed:
        need = max(need, available + 1)
        notes.append("the run was killed at this limit, so it needs more; how much more was not seen")
    overflow = journal.last("overflow")
    if overflow and overflow["peak_bytes"]:
        need = max(need, overflow["enough_bytes"] - (others or 0))
        notes.append(f"{format_size(overflow['peak_bytes'])} overflowed to disk; without `elbowroom run` it needs RAM")
    if any(loader["held_s"] for loader in journal.all("loader")):
        notes.append("data loaders were held back to stay within this; without `elbowroom run` it needs more")
    levels = [(sample["t"], sample["used_bytes"]) for sample in samples]
    if others is not None:
        levels = [(split["t"], _own_bytes(split)) for split in journal.all("processes")]
    if rise_bytes := _rise_to_come(levels, samples[0]["t"], last["t"], duration_s):
        notes += _note_on_rise(levels[-1][1] + rise_bytes, need)
    fits = need <= available
    fixes = [] if fits else [f"ask for more than {format_size(need)}; `elbowroom explain` says what took it"]
    return ResourceNeed("memory", None, node, need, available, fits, fixes, notes)


def gpu_need(journal: Journal, node: str | None, duration_s: float) -> ResourceNeed | None:
    """The need of the tightest card."""
    needs = [_card_need(journal, node, duration_s, gpu) for gpu in {sample["gpu"] for sample in journal.all("gpu")}]
    return min(needs, key=lambda need: need.available_bytes - need.need_bytes, default=None)


def _card_need(journal: Journal, node: str | None, duration_s: float, gpu: int) -> ResourceNeed:
    samples, notes = journal.all("gpu", gpu=gpu), []
    fullest = max(samples, key=lambda sample: sample["run_bytes"] or sample["used_bytes"])
    need = fullest["run_bytes"] or fullest["used_bytes"]
    available = fullest["total_bytes"] - (fullest["used_bytes"] - need)
    if others := sum(fullest["others"].values()):
        notes.append(f"other processes held {format_size(others)} of the card, which is not counted as available")
    reports = journal.all("gpu_job", gpu=gpu)
    if host_bytes := max((report["peak_host_bytes"] for report in reports), default=0):
        need = available + host_bytes
        notes.append(f"host RAM stood in for {format_size(host_bytes)}; without `elbowroom run` it needs a larger card")
    elif any(each["verdict"] and each["verdict"]["cause"] == "gpu-memory" for each in journal.all("exception")):
        need = available + 1
        notes.append("the run died of a full card, so it needs more; how much more was not seen")
    ends = [each for each in reports if each["is_between_steps"] and each["pid"] == reports[-1]["pid"]]
    levels = [(each["t"], each["allocated_bytes"]) for each in ends]
    if levels:
        notes += _note_on_rise(need + _rise_to_come(levels, levels[0][0], levels[-1][0], duration_s), need)
    fixes = [] if need <= available else [f"use smaller batches, or a card with more than {format_size(need)} free"]
    return ResourceNeed("gpu", None, node, need, available, need <= available, fixes, notes)
