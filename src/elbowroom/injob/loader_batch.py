"""Estimates the size of a batch, quickly, and without calling methods that the user's containers override."""

import itertools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SAMPLED_ITEMS, _SAMPLED_FIELDS, _MOST_OBJECTS, _DEEPEST = 16, 64, 2000, 8


class BatchSize:
    """A batch's size. `unshared_bytes` of it are in tensors that torch has yet to copy to shared memory."""

    def __init__(self, batch: object) -> None:
        self.unshared_bytes = 0.0
        self._seen = set()  # type: set[int]
        self._tensor = sys.modules["torch"].Tensor
        self._array = getattr(sys.modules.get("numpy"), "ndarray", ())  # type: Any
        self.total_bytes = int(self._weigh(batch, 1.0, 0))

    def _weigh(self, item: "Any", stands_for: float, depth: int) -> float:
        kind = type(item)
        if kind in (int, float, bool, str, bytes, bytearray):
            return sys.getsizeof(item) * stands_for
        if id(item) in self._seen or depth > _DEEPEST or len(self._seen) > _MOST_OBJECTS:
            return 0
        self._seen.add(id(item))
        if issubclass(kind, self._tensor):
            return self._weigh_tensor(item, stands_for)
        if issubclass(kind, self._array):
            return int(item.nbytes) * stands_for
        count, picked = _sample_parts(item)
        return sum(self._weigh(part, stands_for * count / len(picked), depth + 1) for part in picked)

    def _weigh_tensor(self, tensor: "Any", stands_for: float) -> float:
        try:
            if tensor.device.type != "cpu":
                return 0
            size_bytes = int(tensor.element_size() * tensor.numel()) * stands_for
            is_shared = tensor.is_shared()
        except Exception:  # sparse and nested tensors have no plain storage
            return 0
        if not is_shared:
            self.unshared_bytes += size_bytes
        return size_bytes


def _sample_parts(item: "Any") -> "tuple[int, list[Any]]":
    """How many parts the item has, and some of them."""
    for container in (list, tuple):
        if issubclass(type(item), container):
            count = container.__len__(item)
            return count, [container.__getitem__(item, i) for i in range(0, count, count // _SAMPLED_ITEMS + 1)]
    fields = item if issubclass(type(item), dict) else _attributes(item)
    return dict.__len__(fields), list(itertools.islice(dict.values(fields), _SAMPLED_FIELDS))


def _attributes(item: object) -> "Any":
    """The fields of a dataclass, a tokenizer's output or a graph."""
    try:
        fields = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}
    return fields if type(fields) is dict and not callable(item) else {}
