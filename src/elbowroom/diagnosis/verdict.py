"""The verdict: what ran out, how we know, and what to do."""

from dataclasses import asdict, dataclass, field
from typing import Any, cast

from elbowroom.journal.records import Cause, Confidence, Pattern, VerdictRecord
from elbowroom.text import folded

__all__ = ["Cause", "Confidence", "Pattern", "Verdict"]

_MOST_FIXES = 3


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Why a job failed. `cause` is "none" when no shortage was found; `str()` gives the text that users see."""

    cause: Cause
    pattern: Pattern | None = None
    confidence: Confidence
    mount: str | None = None
    path: str | None = None
    node: str | None = None
    rank: int | None = None
    summary: str
    evidence: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    also_possible: list[Cause] = field(default_factory=list)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fixes", list(dict.fromkeys(self.fixes))[:_MOST_FIXES])

    def to_dict(self) -> dict[str, Any]:
        """The shape that `elbowroom explain --json` prints."""
        return asdict(self)

    def to_record(self) -> VerdictRecord:
        return cast(VerdictRecord, {"k": "verdict", **asdict(self)})

    def lines(self) -> list[str]:
        """The verdict as lines that are safe to print."""
        certainty = "" if self.cause == "none" else f" ({self.cause}, {self.confidence})"
        lines = [f"verdict{certainty}: {self.summary}"]
        lines += [f"  {item}" for item in self.evidence]
        if self.also_possible:
            lines.append(f"  also possible: {', '.join(self.also_possible)}")
        lines += [f"  fix {number}: {fix}" for number, fix in enumerate(self.fixes, 1)]
        return [piece for line in lines for piece in folded(line)]

    def __str__(self) -> str:
        return "\n".join(self.lines())
