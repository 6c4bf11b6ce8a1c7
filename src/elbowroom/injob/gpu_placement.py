"""After each step of a job that has been rescued: gives the host's memory back, or puts what is cold there instead."""

import contextlib
import sys

from .gpu_rules import Outlived, Shortages, first_bytes, whole_grains

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .gpu_library import Library

torch = sys.modules["torch"]  # type: Any

_WORTH_MOVING_BYTES = 48 << 20
_MARGIN_BYTES = 288 << 20  # a little more than what the library leaves free on the card
_RETURN_CHECK_STEPS = 16
_WARMING_STEPS = 4  # after which the cache holds what a step needs, and the rest of the card is really spare
_FIRST_PROBE_STEPS = 256


class Placement:
    """Chooses what stays on the host between steps, and brings the rest back to the card."""

    def __init__(self, library: "Library") -> None:
        self._library = library
        self._state = library.state
        self._shortages = Shortages()
        self._streams = {}  # type: dict[int, Any]  # by device; torch keeps each stream's segments apart
        self._aside = []  # type: list[tuple[int, int]]  # the segments of those streams, which hold optimizer state
        self._lent_bytes = 0  # of those, how much belongs on the host
        self._outlived = None  # type: Outlived | None  # while a shortage lasts
        self._leaked = []  # type: list[tuple[int, int]]
        self._cold_bytes = 0  # on the host, of what is lent or leaked
        self._settled_bytes = 0  # allocated at the last scan for a leak
        self._growth_bytes = self._scans_due = 0
        self._quiet_steps = self._steps_since_growth = 0
        self._rest_steps, self._rest_until = 1, 0
        self.has_graphs = False

    @property
    def is_lasting(self) -> bool:
        return self._outlived is not None

    def after_step(self, step: int, optimizer: "Any") -> None:
        """Places memory at a safe point. Without an optimizer, it is called at any moment of an inference loop."""
        state = self._state
        short_bytes = state.peak_host_bytes - self._cold_bytes
        self._quiet_steps = 0 if short_bytes > 0 else self._quiet_steps + 1
        if self.is_lasting:
            self._follow_leak(optimizer)
        if short_bytes > 0 and step >= self._rest_until:
            self._after_short_step(step, short_bytes, optimizer)
        elif self.is_lasting and self._quiet_steps:
            self._return_what_fits()
        self._cold_bytes = min(self._cold_bytes, state.host_bytes)
        state.peak_host_bytes = state.host_bytes
        if not (state.host_bytes or self.is_lasting):
            state.is_short = False

    def _after_short_step(self, step: int, short_bytes: int, optimizer: "Any") -> None:
        lasting_bytes = self._shortages.lasting_bytes(step, short_bytes, self.is_lasting)
        if lasting_bytes and self._lent_bytes < _total(self._aside) and self.is_lasting:
            # torch's cache is left alone, since a new layout of the next steps could be short again.
            self._lend(max(0, self._lacking_bytes()))
            return
        torch.cuda.empty_cache()  # torch would go on using a cached block of host RAM like any other
        if lasting_bytes:
            self._set_state_aside(optimizer)
            self._scan(optimizer)
            # With nothing left to move, emptying the cache at every step would only add to the cost.
            self._rest_steps = 1 if self._lent_bytes < _total(self._aside) else 2 * self._rest_steps
            self._rest_until = step + self._rest_steps
        self._lend(lasting_bytes)

    def _lacking_bytes(self) -> int:
        """What the card lacks to hold all that is not cold; negative if there is room to spare."""
        hot_bytes = int(self._state.host_bytes) - self._cold_bytes
        ahead_bytes = 3 * self._growth_bytes if self._is_leaking() else 0  # what it adds until that is found
        return hot_bytes + ahead_bytes + _MARGIN_BYTES - self._library.free_bytes(self._state.device)

    def _is_leaking(self) -> bool:
        return bool(self._leaked) and self._steps_since_growth < _RETURN_CHECK_STEPS

    def _lend(self, more_bytes: int) -> None:
        """Changes how much optimizer state is on the host, and brings all else back that is not leaked."""
        self._lent_bytes = max(0, min(_total(self._aside), self._lent_bytes + more_bytes))
        self._cold_bytes = self._library.arrange(
            whole_grains(first_bytes(self._aside, self._lent_bytes) + self._leaked)
        )

    def _follow_leak(self, optimizer: "Any") -> None:
        """Moves what the job adds before the card lacks it. A block has to be seen more than once."""
        self._steps_since_growth += 1
        if abs(torch.cuda.memory_allocated(self._state.device) - self._settled_bytes) >= _WORTH_MOVING_BYTES:
            self._scans_due = _least_age(optimizer) + 1
        if self._scans_due:
            self._scans_due -= 1
            before_bytes = _total(self._leaked)
            self._scan(optimizer)
            if _total(self._leaked) > before_bytes:
                self._growth_bytes, self._steps_since_growth = _total(self._leaked) - before_bytes, 0
            self._lend(0)

    def _scan(self, optimizer: "Any") -> None:
        own_streams = {stream.cuda_stream for stream in self._streams.values()}
        parameters = [each for group in optimizer.param_groups for each in group["params"]] if optimizer else []
        hot = {_address(tensor) for each in parameters for tensor in (each, each.grad)}
        self._aside, blocks = [], []
        for segment in torch.cuda.memory_snapshot():
            address = segment["address"]
            if segment["stream"] in own_streams:
                self._aside.append((address, segment["total_size"]))
                continue
            for block in segment["blocks"]:
                if block["state"] == "active_allocated" and address not in hot:
                    blocks.append((address, block["size"]))
                address += block["size"]
        self._outlived = self._outlived or Outlived(blocks)
        self._leaked = self._outlived.scan(blocks, _least_age(optimizer))
        self._settled_bytes = torch.cuda.memory_allocated(self._state.device)

    def _set_state_aside(self, optimizer: "Any") -> None:
        """Copies the optimizer's state, which a step reads once, into segments of its own that can be moved."""
        if not self._may_change_addresses(optimizer):
            return
        device = self._state.device
        if device not in self._streams:
            self._streams[device] = torch.cuda.ExternalStream(self._library.new_stream(device), device)
        tensors = [value for state in optimizer.state.values() for value in state.values() if _address(value)]
        torch.cuda.synchronize(device)
        with contextlib.suppress(RuntimeError):  # no room, or a storage that torch did not allocate
            for tensor in sorted(tensors, key=_address):  # neighbours, so that whole segments come free
                is_aside = any(0 <= tensor.data_ptr() - start < size for start, size in self._aside)
                if tensor.device.index == device and _is_plain(tensor) and not is_aside:
                    _copy_to_stream(tensor, self._streams[device])
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()

    def _may_change_addresses(self, optimizer: "Any") -> bool:
        """Whether the optimizer's state may be copied.

        A graph keeps the addresses that it captured, and another library's optimizer may keep them too.
        """
        if self.has_graphs or self._state.cannot_move or not type(optimizer).__module__.startswith("torch.optim."):
            return False
        return not any(group.get("capturable") for group in optimizer.param_groups)

    def _return_what_fits(self) -> None:
        steps = self._quiet_steps
        if steps >= _FIRST_PROBE_STEPS and steps & (steps - 1) == 0:
            torch.cuda.empty_cache()  # it may be holding on to what spikes needed that have ceased
        if steps % _RETURN_CHECK_STEPS != _WARMING_STEPS or self._is_leaking():
            return
        spare_bytes = -self._lacking_bytes()
        if spare_bytes >= self._cold_bytes:
            self._leaked, self._outlived, self._rest_steps = [], None, 1
            self._lend(-self._lent_bytes)
        elif spare_bytes >= _WORTH_MOVING_BYTES:
            self._lend(-spare_bytes)


def _total(blocks: "list[tuple[int, int]]") -> int:
    return sum(size for _, size in blocks)


def _least_age(optimizer: "Any") -> int:
    """How many scans a block must outlive to count as leaked.

    In the middle of a step, more of the passing tensors are found twice by chance.
    """
    return 1 if optimizer else 3


def _address(value: "Any") -> int:
    """A tensor's address; 0 for anything but an ordinary tensor on a card."""
    is_ordinary = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.data_ptr() if is_ordinary and value.is_cuda else 0


def _is_plain(tensor: "Any") -> bool:
    """Whether it has a storage of some size to itself."""
    return bool(tensor.untyped_storage().nbytes() == tensor.nbytes >= 1 << 20)


def _copy_to_stream(tensor: "Any", stream: "Any") -> None:
    """Moves a storage into a stream's segments.

    Resizing allocates anew and copies, even to the same size, and every view of the storage follows it.
    """
    user = torch.cuda.current_stream(tensor.device)
    tensor.record_stream(stream)
    with torch.cuda.stream(stream):
        tensor.untyped_storage().resize_(tensor.nbytes)
    tensor.record_stream(user)
