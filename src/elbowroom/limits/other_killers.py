"""Limits that another program enforces by looking from time to time, and of which the kernel knows nothing."""

import contextlib
import os
import re
from collections.abc import Mapping

from elbowroom.errors import UsageError
from elbowroom.units import MIB, parse_size

_SLURM_SETTINGS = "/etc/slurm/slurm.conf"
_RAY_SHARE = 0.95
_CGROUP_SLACK = 1.25  # Slurm may give the cgroup somewhat more than --mem (AllowedRAMSpace)


def polled_slurm_limit(kernel_limit_bytes: int, environ: Mapping[str, str] = os.environ) -> int | None:
    """Slurm's `--mem`, where no cgroup stands for it. Slurm then kills a job whose resident sizes add up to more."""
    per_node, per_cpu, cpus = (
        int(value) if (value := environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    limit_bytes = (per_node or per_cpu * max(cpus, 1)) * MIB
    if not limit_bytes or kernel_limit_bytes <= _CGROUP_SLACK * limit_bytes:
        return None
    return limit_bytes if _slurm_may_kill(environ.get("SLURM_CONF") or _SLURM_SETTINGS) else None


def _slurm_may_kill(settings_path: str) -> bool:
    """True unless the cluster's settings can be read whole, and leave that off."""
    try:
        with open(settings_path, errors="replace") as file:
            return bool(re.search(r"(?im)^[^#\n]*(OverMemoryKill|MemLimitEnforce=yes|^\s*include\s)", file.read()))
    except OSError:
        return True


def ray_share(environ: Mapping[str, str] = os.environ) -> float:
    """The share of the kernel's limit at which Ray kills a worker. It too leaves the page cache out."""
    if environ.get("RAY_memory_monitor_refresh_ms") == "0":
        return 1.0
    with contextlib.suppress(ValueError):
        share = float(environ.get("RAY_memory_usage_threshold", ""))
        return share if 0 < share <= 1 else 1.0
    return _RAY_SHARE


def ephemeral_storage_limit(environ: Mapping[str, str] = os.environ, pod_info: str = "/etc/podinfo") -> int | None:
    """A pod's limit, if the downward API gives it in a variable or a file with "ephemeral" and "limit" in its name."""
    import glob

    given = dict(environ)
    for path in glob.glob(f"{pod_info}/*"):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            given[os.path.basename(path)] = file.read(64)
    sizes = []
    for name, value in given.items():
        if "ephemeral" in name.lower() and "limit" in name.lower():
            with contextlib.suppress(UsageError):
                sizes.append(parse_size(value))
    # A small number was given with a divisor, which does not show. Mebibytes are the usual one.
    return min((size if size > MIB else size * MIB for size in sizes), default=None)
