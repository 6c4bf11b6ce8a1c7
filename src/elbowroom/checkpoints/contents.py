"""What the keys in a saved file say of it. It never unpickles."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from elbowroom.checkpoints.model import Contents
from elbowroom.checkpoints.streams import pickled_values

# torch adds `_metadata` to every module's state_dict, and `param_groups` to every optimizer's.
_KEYS = (b"\0_metadata", b"\0param_groups", b"\t_metadata", b"\fparam_groups", b"state_dict")
_HINTS = (b"weight", b"model", b"param", b"optim")  # too weak to allow anything: gradients have such names too
_COUNTER = re.compile(r"(?:global_|current_|cur_|last_)?(?:epoch|step|iter|iteration|iter_num)s?")
_REBUILD = re.compile(r"(?:torch\._utils )?_rebuild_\w+")  # the function that makes a tensor
_SEARCHED_VALUES = 50_000
_MEMO = rb"(?:q.|r....)"


class Storage(NamedTuple):
    """The data of one tensor, as a pickle refers to it."""

    kind: str  # `FloatStorage`
    key: str
    length: int  # in elements


def contents_of(pickled: bytes) -> Contents:
    values = islice(pickled_values(pickled), _SEARCHED_VALUES)
    counters = (value for key, value in pairwise(values) if isinstance(value, int) and _COUNTER.fullmatch(str(key)))
    return Contents(
        holds_state=any(key in pickled for key in _KEYS),
        holds_data=bool(pickled) and not any(key in pickled for key in _KEYS + _HINTS),
        counters=frozenset(counters),
    )


def storages_in(pickled: bytes) -> Iterator[Storage]:
    """The tensors' data that torch.save has put outside the pickle."""
    recent: deque[str | int] = deque(maxlen=4)
    for value in pickled_values(pickled):
        if value is not None:
            recent.append(value)
        elif [type(each) for each in recent] == [str, str, str, int]:
            kind, key, _device, count = recent
            yield Storage(str(kind).rpartition(" ")[2], str(key), int(count))


def tensor_names(pickled: bytes) -> set[str]:
    values = (value for value in islice(pickled_values(pickled), _SEARCHED_VALUES) if value != "torch._utils")
    names = (key for key, value in pairwise(values) if isinstance(value, str) and _REBUILD.fullmatch(value))
    return {name for name in names if isinstance(name, str) and not _REBUILD.fullmatch(name)}


def best_path(pickled: bytes) -> bytes | None:
    """The save that Lightning's first callback holds best, if it ranks them by a score."""
    found = re.search(rb"best_model_path" + _MEMO + rb"X(....)", pickled, re.DOTALL)
    if not found or re.search(rb"best_model_score" + _MEMO + b"N", pickled, re.DOTALL):
        return None
    return pickled[found.end() : found.end() + int.from_bytes(found[1], "little")]


def hides_the_best(pickled: bytes) -> bool:
    """Whether Lightning's `save_weights_only` has left out the callbacks, and with them which save is the best."""
    return b"pytorch-lightning_version" in pickled and b"lr_schedulers" not in pickled
