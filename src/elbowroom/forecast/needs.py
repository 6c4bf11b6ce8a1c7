"""A plan: what a whole run needs, against what there is."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class ResourceNeed:
    """What the whole run needs of one disk or kind of memory."""

    resource: Literal["disk", "shm", "memory", "gpu"]
    mount: str | None
    node: str | None  # only in a run of several nodes, and not for a shared mount
    need_bytes: int  # the whole run's peak
    available_bytes: int  # with what the measured run itself still has there
    fits: bool
    fixes: list[str] = field(default_factory=list)  # each is enough by itself
    notes: list[str] = field(default_factory=list)
    range_bytes: tuple[int, int] | None = None  # where the saves so far leave the need open; a note tells it


@dataclass(frozen=True)
class RunPlan:
    """All that a run of this length needs."""

    saves: int | None
    duration_s: float | None
    needs: list[ResourceNeed]
    notes: list[str]

    @property
    def fits(self) -> bool:
        return all(need.fits for need in self.needs)

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        for need in fields["needs"]:
            del need["range_bytes"]
        return {"fits": self.fits} | fields
