"""A folder on disk that could hold segments."""

import os
from typing import NamedTuple

from elbowroom.limits.mounts import Capacity, room_at


class Folder(NamedTuple):
    real_path: str
    device: int
    room: Capacity
    is_writable: bool


def look_at(folder: str) -> Folder:
    """Blocks if its mount does. Raises OSError."""
    return Folder(os.path.realpath(folder), os.stat(folder).st_dev, room_at(folder), os.access(folder, os.W_OK))
