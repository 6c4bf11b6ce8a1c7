"""Starts the GPU's guard once the job starts CUDA, and marks the code that runs out of GPU memory on purpose."""

import functools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Batch-size finders, by module. A name is looked up when it is called, or imported elsewhere after this hook has run.
_FINDERS = {
    "lightning.pytorch.tuner.batch_size_scaling": "_scale_batch_size",
    "pytorch_lightning.tuner.batch_size_scaling": "_scale_batch_size",
    "ultralytics.utils.autobatch": "autobatch",
}

guard = None  # type: Any
probes = []  # type: list[object]  # one for each finder or graph capture that is at work


def install(module: "Any") -> None:
    if module.__name__ == "torch.cuda":
        module._lazy_call(_start)
    elif module.__name__ == "accelerate.utils.memory":
        module.find_executable_batch_size = _making_probes(module.find_executable_batch_size)
    else:
        name = _FINDERS[module.__name__]
        setattr(module, name, _as_probe(getattr(module, name)))


def _start() -> None:
    global guard
    try:
        from .gpu_guard import GpuGuard

        guard = GpuGuard(probes)
    except Exception:  # torch would raise it in the job
        pass


def _as_probe(function: "Callable[..., Any]") -> "Callable[..., Any]":
    @functools.wraps(function)
    def probe(*args: "Any", **kwargs: "Any") -> "Any":
        probes.append(probe)
        try:
            if guard:
                guard.update_permission()
            return function(*args, **kwargs)
        finally:
            probes.remove(probe)
            if guard:
                guard.update_permission()

    return probe


def _making_probes(decorator: "Callable[..., Any]") -> "Callable[..., Any]":
    """Wraps a batch-size finder, so that it gets its errors.

    accelerate's finder, which the Trainer uses too, answers an error at any step with a smaller batch.
    """

    @functools.wraps(decorator)
    def decorate(function: "Any" = None, *args: "Any", **kwargs: "Any") -> "Any":
        decorated = decorator(function, *args, **kwargs)
        return decorated if function is None else _as_probe(decorated)

    return decorate
