"""Hooks PyTorch's loader: the main process posts where the trainer is, and each worker gets a gate (loader_gate.py)."""

import contextlib
import functools
import inspect
import os
import sys
import time
import zlib

from . import channel, loader_gate
from . import loader_board as at
from .loader_board import DRAINING, POSITION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# The iterator's private methods: their parameters, and the attributes that they have to use.
_METHODS = {
    "_reset": (["self", "loader", "first_iter"], ["_rcvd_idx", "_send_idx", "_try_put_index"]),
    "_next_data": (["self"], ["_rcvd_idx", "_get_data"]),
    "_get_data": (["self"], ["_timeout"]),
    "_try_put_index": (["self"], ["_send_idx", "_index_queues"]),
    "_shutdown_workers": (["self"], ["_workers_done_event", "_workers"]),
}
_HOOKED = ("_reset", "_next_data", "_get_data")
_WORKER_PARAMETERS = ("index_queue", "data_queue", "done_event", "worker_id")
_REMEMBERED = (at.BATCH_BYTES, at.COST_BYTES, at.COST_SAMPLES, at.SLOWEST_US)

_last_epoch = {}  # type: dict[int, list[int]]


def install(module: "ModuleType") -> None:
    if hasattr(module.DataLoader, "_elbowroom_hooked"):
        return
    module.DataLoader._elbowroom_hooked = True
    unknown = unknown_part(module)
    if unknown:
        _only_watch(module.DataLoader, unknown)
    else:
        _hook_workers(module._utils.worker)
        _hook_iterator(module._MultiProcessingDataLoaderIter)


def unknown_part(module: "Any") -> "str | None":
    """The first private name of torch's that is not as the gate needs it."""
    for name in _METHODS:
        if not _is_as_expected(module, name):
            return name
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        if set(_WORKER_PARAMETERS) <= set(inspect.signature(module._utils.worker._worker_loop).parameters):
            return None
    return "_worker_loop"


def _is_as_expected(module: "Any", name: str) -> bool:
    parameters, attributes = _METHODS[name]
    try:
        method = inspect.unwrap(getattr(module._MultiProcessingDataLoaderIter, name))
        has_parameters = list(inspect.signature(method).parameters) == parameters
        return has_parameters and set(attributes) <= set(method.__code__.co_names)
    except (AttributeError, TypeError, ValueError):
        return False


def _describe(loader: "Any") -> "dict[str, Any]":
    settings = {"workers": loader.num_workers, "prefetch_factor": loader.prefetch_factor, "rank": channel.rank()}
    settings["batch_size"] = loader.batch_size and int(loader.batch_size)
    # The id comes from the settings, not the object, since many jobs make a new loader for each epoch.
    return dict(settings, id=zlib.crc32(repr((type(loader.dataset).__name__, sorted(settings.items()))).encode()))


def _only_watch(loader_class: "Any", unknown: str) -> None:
    iterate = loader_class.__iter__

    @functools.wraps(iterate)
    def __iter__(self: "Any") -> "Any":
        with contextlib.suppress(Exception):
            if self.num_workers:
                version = getattr(sys.modules.get("torch"), "__version__", "")
                text = "torch {} has a loader that elbowroom does not know ({} differs), so memory is only watched"
                channel.say(text.format(version, unknown), once="unknown loader")
                channel.tell({"type": "loader", "loader": _describe(self)})
        return iterate(self)

    loader_class.__iter__ = __iter__


def _hook_workers(worker_module: "Any") -> None:
    worker_loop = worker_module._worker_loop
    signature = inspect.signature(worker_loop)

    # It keeps torch's name, so a spawned worker that has no hooks unpickles the plain loop.
    @functools.wraps(worker_loop)
    def _worker_loop(*arguments: "Any", **keywords: "Any") -> "Any":
        with contextlib.suppress(Exception):
            given = signature.bind(*arguments, **keywords).arguments
            loader_gate.attach(*(given[name] for name in _WORKER_PARAMETERS))
        return worker_loop(*arguments, **keywords)

    worker_module._worker_loop = _worker_loop


def _hook_iterator(iterator_class: "Any") -> None:
    iterator_class._elbowroom = None  # an iterator's _Posted, once it has one
    wrappers = {
        "_reset": functools.partial(_wrap_reset, iterator_class),
        "_get_data": _wrap_get_data,
        "_next_data": _wrap_next_data,
        "_shutdown_workers": _wrap_shutdown,
    }  # type: dict[str, Any]
    for name, wrap in wrappers.items():
        method = getattr(iterator_class, name)
        setattr(iterator_class, name, functools.wraps(method)(wrap(method)))


def _wrap_reset(iterator_class: "Any", reset: "Any") -> "Any":
    def _reset(self: "Any", loader: "Any", first_iter: bool = False) -> None:
        if first_iter:  # the workers have started, and have no task yet
            with contextlib.suppress(Exception):
                # A subclass that takes its batches in a way of its own would not say which one it waits for.
                is_known = all(getattr(type(self), name) is vars(iterator_class)[name] for name in _HOOKED)
                self._elbowroom = _post(loader, [worker.pid for worker in self._workers], is_known)
        posted = self._elbowroom
        if posted and not first_iter:
            posted.words[POSITION] = DRAINING
        try:
            reset(self, loader, first_iter)
        finally:
            if posted:
                posted.words[POSITION] = 0

    return _reset


def _wrap_get_data(get_data: "Any") -> "Any":
    def _get_data(self: "Any") -> "Any":
        posted = self._elbowroom
        if posted is None:
            return get_data(self)
        if posted.words[POSITION] != DRAINING:
            posted.words[POSITION] = 2 * self._rcvd_idx + 1
        return _get_in_time(self, get_data) if self._timeout else get_data(self)

    return _get_data


def _wrap_next_data(next_data: "Any") -> "Any":
    def _next_data(self: "Any") -> "Any":
        try:
            return next_data(self)
        finally:
            posted = self._elbowroom
            if posted is not None:
                posted.words[POSITION] = 2 * self._rcvd_idx

    return _next_data


def _wrap_shutdown(shut_down: "Any") -> "Any":
    def _shutdown_workers(self: "Any") -> "Any":
        posted = self._elbowroom
        if posted is None or not posted.begin_closing():
            return shut_down(self)
        try:
            return shut_down(self)
        finally:
            self._elbowroom = None
            posted.close()

    return _shutdown_workers


def _get_in_time(iterator: "Any", get_data: "Any") -> "Any":
    """Gets a batch. Time that a worker spent at the gate does not count towards the loader's `timeout`."""
    began = time.monotonic()
    while True:
        try:
            return get_data(iterator)
        except RuntimeError as error:
            late_s = max(iterator._elbowroom.slot.column(at.LATE_US)) / 1e6 if iterator._elbowroom else 0
            is_overdue = time.monotonic() - began > iterator._timeout + late_s
            if is_overdue or not str(error).startswith("DataLoader timed out"):
                raise


class _Posted:
    """A loader's place on the board."""

    def __init__(self, board: at.LoaderBoard, slot: at.Slot) -> None:
        self._board, self.slot, self.words = board, slot, slot.words

    def begin_closing(self) -> bool:
        """False in a forked child, which may collect an iterator that it inherited, and as Python shuts down."""
        try:
            if self.words[at.OWNER] != os.getpid():
                return False
            self.words[at.STATE] = at.CLOSING
        except Exception:
            return False
        return True

    def close(self) -> None:
        with contextlib.suppress(Exception):
            _last_epoch[self.words[at.LOADER_ID]] = [self.words[field] for field in _REMEMBERED]
            self._board.give_back(self.slot)


def _post(loader: "Any", pids: "list[int]", is_known: bool) -> "_Posted | None":
    board, settings = at.job_board(), _describe(loader)
    slot = board.take_slot() if board and len(pids) <= at.MOST_WORKERS else None
    if board is None or slot is None:
        channel.tell({"type": "loader", "loader": settings})
        return None
    words = slot.words
    words[at.OWNER], words[at.LOADER_ID], words[at.OPENED_US] = os.getpid(), settings["id"], int(time.time() * 1e6)
    words[at.RANK] = -1 if settings["rank"] is None else settings["rank"]
    words[at.WORKERS], words[at.PREFETCH] = len(pids), settings["prefetch_factor"]
    words[at.BATCH_SIZE], words[at.GATED] = settings["batch_size"] or 0, is_known and channel.may_act()
    for field, value in zip(_REMEMBERED, _last_epoch.get(settings["id"], ())):  # noqa: B905
        words[field] = value
    for worker_id, pid in enumerate(pids):
        slot.worker(worker_id)[at.PID] = pid
    words[at.STATE] = at.OPEN
    return _Posted(board, slot)
