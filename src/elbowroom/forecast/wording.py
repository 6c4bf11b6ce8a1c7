"""Puts a projection into words."""

from collections.abc import Callable

from elbowroom.forecast.projection import Projection
from elbowroom.text import counted
from elbowroom.units import format_duration, format_size


def headline(found: Projection, *, has_quota: bool) -> str:
    place = f"your quota on {found.mount}" if has_quota and found.resource == "disk" else found.mount
    fills = "fills" if found.resource == "disk" else "runs out of inodes"
    when = f" in about {_roughly(found.seconds_left)}" if found.seconds_left else ""
    if found.saves_left == 0:
        text = f"the next checkpoint will not fit: {place} {fills}{when}"
    elif found.saves_left is not None:
        text = f"room for {counted(found.saves_left, 'more checkpoint')}: {place} {fills}{when}"
    else:
        text = f"at this rate {place} {fills}{when}"
    if found.short:
        text += f"; the run needs {_amount(found, found.short)} more"
        text += " to reach its time limit" if found.length == "time limit" else ""
    return text


def causes(found: Projection, short_path: Callable[[str], str]) -> str:
    """What is eating the room."""
    trend, main = found.trend, found.trend.main
    parts = [f"{_amount(found, max(0.0, trend.free))} free"]
    if main:
        pace = f" every {_roughly(main.interval_s)}" if main.interval_s else " a save"
        parts.append(f"{short_path(main.pattern)} takes {_amount(found, main.size)}{pace}")
        if main.is_numbered and main.limit and not main.retention:
            parts[-1] += f", with {main.limit} kept and room needed for one more"
    save_rate = main.size / main.interval_s if main and main.interval_s and main.limit is None else 0.0
    own = "the run's other files grow" if main else "the run's files grow"
    for subject, rate in ((own, trend.own_rate), ("something else there takes", trend.neighbour_rate)):
        if rate * 10 > save_rate + trend.own_rate + trend.neighbour_rate:
            parts.append(f"{subject} {_amount(found, rate * 3600)} an hour")
    return "; ".join(parts)


def _amount(found: Projection, amount: float) -> str:
    return format_size(amount) if found.resource == "disk" else counted(round(amount), "inode")


def _roughly(seconds: float) -> str:
    unit = 600 if seconds > 7200 else 60 if seconds > 600 else 0
    return format_duration(round(seconds / unit) * unit if unit else seconds)
