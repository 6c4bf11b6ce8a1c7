"""Installs each hook when the job imports the module that it is for. Runs in every Python of the job: keep it light."""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The job's module, and the sibling whose `install(module)` is called once it has been imported.
HOOKS = {
    "zipfile": "zipguard",
    "distributed.worker_memory": "dask_worker",
    "torch.utils.data.dataloader": "loader",
    "torch.cuda": "gpu",
    "accelerate.utils.memory": "gpu",
    "lightning.pytorch.tuner.batch_size_scaling": "gpu",
    "pytorch_lightning.tuner.batch_size_scaling": "gpu",
    "ultralytics.utils.autobatch": "gpu",
    "torch.distributed.distributed_c10d": "collectives",
    "transformers.trainer_callback": "progress",
    "lightning.pytorch.trainer.trainer": "progress",
    "pytorch_lightning.trainer.trainer": "progress",
}


def _install(module: "ModuleType") -> None:
    try:  # noqa: SIM105 (contextlib would cost every Python of the job a millisecond)
        __import__(__package__ + "." + HOOKS[module.__name__], fromlist=["install"]).install(module)
    except Exception:  # a hook that does not fit this version must not break the import
        pass


class _AfterImport:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in HOOKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        loader = getattr(spec, "loader", None)  # type: Any
        if getattr(loader, "name", None) == name:  # only a loader made for this one module is ours to change
            execute = loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                del loader.exec_module
                execute(module)
                _install(module)

            loader.exec_module = exec_module
        return spec


def _report_crash() -> None:
    # Read at exit rather than through sys.excepthook, which jobs replace and inspect.
    error = getattr(sys, "last_value", None)
    if isinstance(error, Exception) and not hasattr(sys, "ps1"):
        try:
            from .crash import report

            report(error)
        except Exception:
            pass


def start() -> None:
    if not os.environ.get("ELBOWROOM_SOCKET") or any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _AfterImport())
    atexit.register(_report_crash)
    for name in HOOKS:
        if name in sys.modules:
            _install(sys.modules[name])
