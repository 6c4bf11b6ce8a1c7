"""The requests and replies that `mail.py` carries, as they are stored.

They decide what is moved or deleted, so nothing in them is mended: one with a damaged field counts as not sent.
"""

from typing import Literal, TypedDict

from elbowroom.journal.records import Positive
from elbowroom.journal.shapes import AnyInteger, Count, OsText

Step = list[AnyInteger]


class _Allowed(TypedDict, total=False):
    spill: list[OsText]
    keep: Positive | None
    thin: Positive | None
    checkpoints: list[OsText]


class RoomRequest(_Allowed):
    type: Literal["room"]


class _Reason(TypedDict, total=False):
    reason: str


class GiveUpRequest(_Reason):
    type: Literal["give_up"]


class PeerQueryRequest(TypedDict):
    type: Literal["census"]


class LargestRequest(TypedDict):
    type: Literal["largest"]


Request = RoomRequest | GiveUpRequest | PeerQueryRequest | LargestRequest


class Refusal(TypedDict, total=False):
    refused: str


class HoldsAnswer(Refusal, total=False):
    held: Count
    working: bool
    problems: list[str]


class Offer(TypedDict):
    step: Step
    spared: str | None
    paths: list[OsText]


class SeriesAnswer(TypedDict):
    pattern: OsText
    whole: list[Step]
    unfinished: list[Step]
    offers: list[Offer]


class PeerAnswer(TypedDict):
    devices: list[int]
    open: list[OsText]
    shared: list[OsText]
    series: list[SeriesAnswer]


class LinesAnswer(TypedDict, total=False):
    lines: list[OsText]


class Reply(TypedDict, total=False):
    answered: dict[str, str | None]
    room: HoldsAnswer
    give_up: HoldsAnswer
    largest: LinesAnswer
    census: PeerAnswer | Refusal | None  # a damaged census reads as an empty refusal, so the asker touches nothing
