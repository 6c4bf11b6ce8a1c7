"""Tells the supervisor the resident size at which Dask would kill or pause this worker."""

import functools

from . import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


def install(module: "ModuleType") -> None:
    manager = module.WorkerMemoryManager
    original = manager.__init__

    @functools.wraps(original)
    def __init__(self: "Any", *args: "Any", **kwargs: "Any") -> None:
        original(self, *args, **kwargs)
        try:  # noqa: SIM105
            _report(module, self, args[0] if args else kwargs["worker"])
        except Exception:  # another version of Dask must not fail for it
            pass

    manager.__init__ = __init__


def _report(module: "ModuleType", manager: "Any", worker: "Any") -> None:
    kill_share = module.dask.config.get("distributed.worker.memory.terminate")
    if manager.memory_limit and kill_share and worker.nanny:  # it is the nanny that kills
        kill_bytes = int(manager.memory_limit * kill_share)
        pause_bytes = int(manager.memory_limit * (manager.memory_pause_fraction or kill_share))
        channel.ask({"type": "resident_limit", "kill_bytes": kill_bytes, "pause_bytes": pause_bytes})
