"""Names a save for people, so that one of its shards is never passed off as the whole."""

import os
import re
from collections.abc import Sequence

from elbowroom.checkpoints import words
from elbowroom.checkpoints.names import read_name

# A number after such a word counts the parts of one model.
_NUMBERED_PIECE = re.compile(
    r"(?<![a-z])(?:rank|shard|of|[mtpe]p|part|chunk|layer|block|expert|stage|consolidated)[-_.=]?\d", re.IGNORECASE
)
_TRAINING_STATE = words.COMPANION - {"model"}


def name_as_a_whole(roots: Sequence[str]) -> str | None:
    """The path of a save, or a pattern for all its files. None where the only one that was seen is a piece."""
    if len(roots) > 1:
        head = _shared_start(roots).rstrip("0123456789")
        tail = _shared_start([root[len(head) :][::-1] for root in roots])[::-1]
        return f"{head}*{tail}"
    folder, name = os.path.split(roots[0])
    said = read_name(name).words
    is_one_ranks = re.fullmatch(r"(?:\w+_)?rank[-_]?\d+", os.path.basename(folder))
    is_without_model = said & _TRAINING_STATE and not said & (words.STATE - _TRAINING_STATE) and "opt" not in said
    return None if _NUMBERED_PIECE.search(name) or is_one_ranks or is_without_model else roots[0]


def _shared_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 (letters are meant, not folders)
