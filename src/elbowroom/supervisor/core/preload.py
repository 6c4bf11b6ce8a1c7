"""Finds the native files, and makes the environment that loads them into the job."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import elbowroom

if TYPE_CHECKING:
    from elbowroom.supervisor.core.run import Run

_PACKAGE = os.path.dirname(os.path.abspath(elbowroom.__file__))
LIBRARY = os.path.join(_PACKAGE, "_native", "libelbowroom.so")
FULL_DISK_LIBRARY = os.path.join(_PACKAGE, "_native", "libfulldisk.so")
BRAKE_LIBRARY = os.path.join(_PACKAGE, "_native", "libbrake.so")
WITNESS = os.path.join(_PACKAGE, "_native", "signal-witness")
BOOT_FOLDER = os.path.join(_PACKAGE, "injob", "boot")


def why_no_library() -> str | None:
    """Why the preload library cannot be used here; None when it can."""
    try:
        os.confstr("CS_GNU_LIBC_VERSION")
    except (AttributeError, ValueError, OSError):
        return "the guard needs Linux with glibc"
    if not os.access(LIBRARY, os.R_OK):
        return "this copy of elbowroom was built without its preload library"
    if os.statvfs(LIBRARY).f_flag & os.ST_NOEXEC:
        return "elbowroom is installed on a noexec mount"
    return None


def job_variables(run: "Run", environment: Mapping[str, str]) -> dict[str, str]:
    variables = {
        "ELBOWROOM_SOCKET": run.socket_name,
        "ELBOWROOM_PAGE": run.shared.path,
        "ELBOWROOM_RUN": run.id,
    }
    boot_folder = _nameable(BOOT_FOLDER, ":")
    if run.options.observe:
        variables["ELBOWROOM_ONLY_OBSERVING"] = "1"
    if reason := why_no_library():
        run.say(f"{reason}, so this run is only watched: if a disk fills, the job fails instead of waiting")
        variables["PYTHONPATH"] = _first_in(environment.get("PYTHONPATH"), boot_folder)
    else:
        variables["ELBOWROOM_BOOT"] = boot_folder  # see native/core/python.c
        variables["LD_PRELOAD"] = _last_in(environment.get("LD_PRELOAD"), _nameable(LIBRARY, ": "))
    return variables


def _first_in(entries: str | None, entry: str) -> str:
    return ":".join([entry, *(other for other in (entries.split(":") if entries else []) if other != entry)])


def _last_in(entries: str | None, entry: str) -> str:
    """LD_PRELOAD with `entry` last: a sanitizer insists on being first, and a tracer should see the job's own calls."""
    others = [other for other in (entries or "").replace(" ", ":").split(":") if other]
    return ":".join([*(other for other in others if os.path.basename(other) != os.path.basename(entry)), entry])


def _nameable(path: str, separators: str) -> str:
    """The path, or a symlink to it if it has one of the separators, which a list of paths has no way to quote."""
    if not any(separator in path for separator in separators):
        return path
    import hashlib

    from elbowroom.journal.runs import is_private, temporary_folders

    for home in temporary_folders():
        link = home / "links" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16] / os.path.basename(path)
        try:
            home.mkdir(0o700, exist_ok=True)
            if is_private(home) and not any(separator in str(link) for separator in separators):
                link.parent.mkdir(parents=True, exist_ok=True)
                if not link.is_symlink():
                    link.symlink_to(path)
                return str(link)
        except OSError:
            continue
    return f"/proc/{os.getpid()}/fd/{os.open(path, os.O_RDONLY)}"
