"""Tells the supervisor this process's rank, and how long torch.distributed lets the other ranks wait for it."""

import functools
import inspect
import sys

from . import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_timeouts = {}  # type: dict[int, float]  # by id of the group; groups of one rank wait for nobody


def install(module: "ModuleType") -> None:
    """Hooks private functions where it can, since public ones are imported elsewhere, and traced, by name."""
    _after(module, "_new_process_group_helper", _on_group_made)
    # From torch 2.14 the private one only calls this. torch.distributed takes it by name once this module is loaded.
    _after(module, "set_timeout" if hasattr(module, "set_timeout") else "_set_pg_timeout", _on_timeout_set)
    _after(module, "_update_default_pg", _on_default_changed)
    package = sys.modules.get(module.__package__ or "")
    if hasattr(package, "set_timeout"):  # guard() was called after the import
        vars(package)["set_timeout"] = module.set_timeout
    if module.is_initialized():  # guard() was called after init_process_group
        world = module.group.WORLD
        for device in world._device_types:
            _note(world, world._get_backend(device).options._timeout, world.rank())


def _on_group_made(module: "ModuleType", arguments: "dict[str, Any]", result: "Any") -> None:
    group = result[0] if isinstance(result, tuple) else result
    if hasattr(group, "size"):  # a rank outside the group gets a number
        # The default group is made before the module knows its rank.
        is_world = not arguments["global_ranks_in_group"]
        _note(group, arguments["timeout"], group.rank() if is_world else module.get_rank())


def _on_timeout_set(module: "ModuleType", arguments: "dict[str, Any]", result: "Any") -> None:
    _note(arguments.get("group") or module.group.WORLD, arguments["timeout"], module.get_rank())


def _on_default_changed(module: "ModuleType", arguments: "dict[str, Any]", result: "Any") -> None:
    if arguments["pg"] is None and _timeouts:
        _timeouts.clear()
        channel.tell({"type": "collectives", "rank": None, "timeout_s": None})


def _note(group: "Any", timeout: "Any", rank: int) -> None:
    if group.size() > 1:
        _timeouts[id(group)] = timeout.total_seconds()
        channel.ask({"type": "collectives", "rank": rank, "timeout_s": min(_timeouts.values())})


def _after(module: "ModuleType", name: str, then: "Callable[[ModuleType, dict[str, Any], Any], None]") -> None:
    original = getattr(module, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: "Any", **kwargs: "Any") -> "Any":
        result = original(*args, **kwargs)
        try:
            bound = inspect.signature(original).bind(*args, **kwargs)
            bound.apply_defaults()
            then(module, bound.arguments, result)
        except Exception:  # another version of torch: the supervisor goes by the default timeout
            pass
        return result

    setattr(module, name, wrapper)
