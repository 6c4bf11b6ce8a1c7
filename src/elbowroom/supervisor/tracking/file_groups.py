"""Sums up written files the way people think of them: `models/model.*.pth`, 16 files."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from elbowroom.supervisor.core.files import WrittenFile

if TYPE_CHECKING:
    from elbowroom.journal.records import FileGroup

_NUMBER = re.compile(r"\d+")


def shape_of(path: str) -> str:
    """What files that differ only in their numbers have in common."""
    return _NUMBER.sub("0", path)


def group_files(files: Iterable[WrittenFile], limit: int) -> list[FileGroup]:
    """The groups that take the most room, largest first."""
    by_shape: dict[str, list[WrittenFile]] = {}
    for file in files:
        if file.disk_bytes:
            by_shape.setdefault(shape_of(file.path), []).append(file)
    sized = sorted(((sum(file.disk_bytes for file in alike), shape) for shape, alike in by_shape.items()), reverse=True)
    largest = [(size, by_shape[shape]) for size, shape in sized[:limit]]
    return [
        {"mount": alike[0].mount, "pattern": pattern_of(alike), "count": len(alike), "bytes": size}
        for size, alike in largest
    ]


def pattern_of(alike: list[WrittenFile]) -> str:
    """The paths' common form, with a star for each number that differs among them."""
    pieces, numbers = _NUMBER.split(alike[0].path), _NUMBER.findall(alike[0].path)
    all_numbers = _NUMBER.findall("/".join(file.path for file in alike))
    for place in range(len(numbers)):
        if len(set(all_numbers[place :: len(numbers)])) > 1:
            numbers[place] = "*"
    return "".join(piece + number for piece, number in zip(pieces, [*numbers, ""], strict=True))
