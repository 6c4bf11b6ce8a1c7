"""The caches that machine-learning tools fill without asking, and the variable that moves each."""

import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Cache(NamedTuple):
    """One tool's cache folder."""

    name: str
    path: str  # absolute; it need not exist
    variable: str  # set this to move the cache
    is_moved: bool  # the variable is set, so the folder is the user's choice and may hold other things too


def known_caches(environ: Mapping[str, str] = os.environ) -> list[Cache]:
    """Where each tool would put its cache under `environ`. Touches no filesystem."""
    home = environ.get("HOME") or os.path.expanduser("~")
    xdg = environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    native = os.path.join(home, "Library", "Caches") if sys.platform == "darwin" else xdg
    data = environ.get("XDG_DATA_HOME") or os.path.join(home, ".local", "share")
    temporary = environ.get("TMPDIR") or "/tmp"
    user = environ.get("LOGNAME") or environ.get("USER") or os.path.basename(home)
    conda = environ.get("CONDA_EXE")

    def cache(name: str, variable: str, default: tuple[str, ...]) -> Cache:
        path = environ.get(variable) or os.path.join(*default)
        if variable == "CONDA_PKGS_DIRS":
            path = path.split(",")[0]
        if path == "~" or path.startswith("~/"):
            path = home + path[1:]
        return Cache(name, os.path.abspath(path), variable, bool(environ.get(variable)))

    hugging_face = cache("Hugging Face", "HF_HOME", (xdg, "huggingface"))
    parts = [
        cache("Hugging Face hub", "HF_HUB_CACHE", (hugging_face.path, "hub")),
        cache("Hugging Face datasets", "HF_DATASETS_CACHE", (hugging_face.path, "datasets")),
    ]
    # A part that lies anywhere but in its usual place has to be looked for by itself.
    usual = [os.path.join(hugging_face.path, name) for name in ("hub", "datasets")]
    conda_root = os.path.dirname(os.path.dirname(conda)) if conda else os.path.join(home, ".conda")
    return [
        hugging_face,
        *(part for part in parts if part.path not in usual),
        cache("torch", "TORCH_HOME", (xdg, "torch")),
        cache("wandb", "WANDB_CACHE_DIR", (native, "wandb")),
        cache("wandb staging", "WANDB_DATA_DIR", (data, "wandb")),
        cache("pip", "PIP_CACHE_DIR", (native, "pip")),
        cache("uv", "UV_CACHE_DIR", (xdg, "uv")),
        cache("conda", "CONDA_PKGS_DIRS", (conda_root, "pkgs")),
        cache("triton", "TRITON_CACHE_DIR", (environ.get("TRITON_HOME") or home, ".triton", "cache")),
        cache("torch extensions", "TORCH_EXTENSIONS_DIR", (native, "torch_extensions")),
        cache("torch inductor", "TORCHINDUCTOR_CACHE_DIR", (temporary, f"torchinductor_{user}")),
        cache("CUDA", "CUDA_CACHE_PATH", (home, ".nv", "ComputeCache")),
        cache("vLLM", "VLLM_CACHE_ROOT", (xdg, "vllm")),
        cache("Keras", "KERAS_HOME", (home, ".keras")),
        cache("Apptainer", "APPTAINER_CACHEDIR", (home, ".apptainer", "cache")),
    ]


def folder_bytes(path: str, time_limit_s: float) -> tuple[int, bool]:
    """The disk space used under `path`, as `du -x` counts it, and whether all of it was counted."""
    deadline = time.monotonic() + time_limit_s
    try:
        device = os.stat(path).st_dev
    except OSError as error:
        return 0, isinstance(error, FileNotFoundError)
    total, is_complete = 0, True
    linked: set[int] = set()
    for status in statuses_under(path, device):
        if time.monotonic() > deadline:
            return total, False
        if status is None:
            is_complete = False
        elif status.st_ino not in linked:
            total += status.st_blocks * 512 if hasattr(status, "st_blocks") else status.st_size
            if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
                linked.add(status.st_ino)
    return total, is_complete


def statuses_under(path: str, device: int | None = None) -> Iterator[os.stat_result | None]:
    """The status of all that is below a folder, and None for what cannot be read. With `device`, on that one only."""
    pending = [path]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    yield from _visit(entry, device, pending)
        except FileNotFoundError:
            continue
        except OSError:
            yield None


def _visit(entry: os.DirEntry[str], device: int | None, pending: list[str]) -> Iterator[os.stat_result]:
    try:
        status = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return
    if stat.S_ISDIR(status.st_mode):
        if device is not None and status.st_dev not in (device, 0):
            return
        pending.append(entry.path)
    yield status
