"""Quotas on Lustre and GPFS, which only their own commands can read."""

import contextlib
import os
import re
import shutil
import subprocess
import time
from urllib.parse import unquote

from elbowroom.limits.mounts import Mount
from elbowroom.limits.quota_usage import Allowance, QuotaUnanswered, QuotaUnknown, Usage, group_of_new_files, project_of

_GPFS_FOLDER = "/usr/lpp/mmfs/bin"  # seldom on users' PATH

# Used, soft, hard and grace, for kilobytes and then for files. A star marks usage over a limit, and brackets a
# figure that some server did not contribute to. A long mount point pushes the figures onto a line of their own.
_LFS_HALF = r"\s+\[?(\d+)\]?\*?\]?\s+\[?(\d+)\]?\s+\[?(\d+)\]?\s+(\S+)"
_LFS_ROW = re.compile(_LFS_HALF * 2 + r"[ \t]*$", re.MULTILINE)


def lustre_usage(folder: str, mount: Mount, deadline: float) -> list[Usage]:
    owners = {"-u": os.geteuid(), "-g": group_of_new_files(folder)}
    if project := project_of(folder):
        owners["-p"] = project
    commands = [["lfs", "quota", "-q", flag, str(owner), mount.point] for flag, owner in owners.items()]
    return [usage for output in _ask(commands, deadline) for usage in parse_lfs_quota(output)]


def parse_lfs_quota(output: str) -> list[Usage]:
    if not (row := _LFS_ROW.search(output)):
        if "not enabled" in output:
            return []
        raise QuotaUnknown(f"lfs quota: {_first_line(output)}")

    def allowance(used: str, soft: str, hard: str, grace: str, unit: int) -> Allowance:
        return Allowance(int(used) * unit, int(soft) * unit, int(hard) * unit, grace in ("none", "expired"))

    return [(allowance(row[1], row[2], row[3], row[4], 1024), allowance(row[5], row[6], row[7], row[8], 1))]


def gpfs_usage(folder: str, mount: Mount, deadline: float) -> list[Usage]:
    (attributes,) = _ask([["mmlsattr", "-L", folder]], deadline)
    if not (named := re.search(r"^fileset name:\s*(\S+)", attributes, re.MULTILINE)):
        raise QuotaUnknown(f"mmlsattr: {_first_line(attributes)}")
    fileset = named[1]
    owners = {"-u": str(os.geteuid()), "-g": str(group_of_new_files(folder)), "-j": fileset}
    device = mount.source.removeprefix("/dev/")
    commands = [["mmlsquota", "-Y", flag, owner, device] for flag, owner in owners.items()]
    return [usage for output in _ask(commands, deadline) for usage in parse_mmlsquota(output, fileset)]


def parse_mmlsquota(output: str, fileset: str) -> list[Usage]:
    """The rows that bind in `fileset`. Releases differ in their columns, so each is found by its name in the header."""
    table = [line.split(":") for line in output.splitlines() if line.startswith("mmlsquota:") and line.count(":") > 9]
    if not table or table[0][2] != "HEADER":
        if re.search(r"no quota (enabled|management)", output, re.IGNORECASE):
            return []
        raise QuotaUnknown(f"mmlsquota: {_first_line(output)}")

    def allowance(row: dict[str, str], name: str, unit: int) -> Allowance:
        used = int(row[f"{name}usage"]) + int(row[f"{name}indoubt"])  # what is in doubt counts against the limit
        soft, hard = int(row[f"{name}quota"]), int(row[f"{name}limit"])
        return Allowance(used * unit, soft * unit, hard * unit, row[f"{name}grace"] == "expired")

    header = [name.lower() for name in table[0]]
    rows = [dict(zip(header, map(unquote, values), strict=False)) for values in table if values[2] != "HEADER"]
    try:
        return [
            (allowance(row, "block", 1024), allowance(row, "files", 1))
            for row in rows
            if row.get("quotatype") == "FILESET" or row.get("filesetname", "") in ("", fileset)
        ]
    except (KeyError, ValueError) as error:
        raise QuotaUnknown("mmlsquota printed a table in an unfamiliar form") from error


def _first_line(output: str) -> str:
    return output.strip().partition("\n")[0][:200] or "no output"


def _ask(commands: list[list[str]], deadline: float) -> list[str]:
    """What each command printed, on either stream. They run side by side, since each waits for a server."""
    name = commands[0][0]
    program = shutil.which(name) or shutil.which(name, path=_GPFS_FOLDER)
    if not program:
        raise QuotaUnknown(f"{name} is not installed here")
    started: list[subprocess.Popen[str]] = []
    try:
        for command in commands:
            started.append(
                subprocess.Popen(
                    [program, *command[1:]],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=os.environ | {"LC_ALL": "C"},
                    errors="replace",
                )
            )
        return [process.communicate(timeout=max(0.01, deadline - time.monotonic()))[0] for process in started]
    except subprocess.TimeoutExpired:
        raise QuotaUnanswered(f"{name} did not answer in time") from None
    finally:
        for process in started:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)  # one that is stuck on a dead server cannot be killed
            if process.stdout:
                process.stdout.close()
