"""Turns what a journal's line holds into a record that is as `records.py` declares it."""

from typing import Any, get_args

from elbowroom.journal.records import Record
from elbowroom.protocol.shapes import DamageError, checker

DECLARED: dict[str, Any] = {get_args(each.__annotations__["k"])[0]: each for each in get_args(Record)}


def checked_record(parsed: Any) -> Record | None:
    """None for one that is damaged beyond use, and for a kind from a later release."""
    try:
        declared = DECLARED[parsed["k"]]
    except (KeyError, TypeError):
        return None
    try:
        record: Record = checker(declared, mends=True)(parsed)
    except DamageError:
        return None
    return record if "t" in record else None
