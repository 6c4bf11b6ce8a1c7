"""A verdict's summary and fixes, fitted to what the log shows of the place, the platform and the device."""

import re
import shlex
from collections.abc import Sequence

from elbowroom.diagnosis.logs.advice import ADVICE
from elbowroom.diagnosis.logs.findings import Finding
from elbowroom.diagnosis.logs.log import Log
from elbowroom.diagnosis.logs.platforms import Accelerator, accelerator_of, platforms_of
from elbowroom.diagnosis.verdict import Confidence
from elbowroom.text import printable

_MOST_FIXES = 3
_HEDGES = {"certain": "", "likely": "Probably ", "unknown": "Possibly "}
_STORAGE = ("disk", "quota", "inodes", "file-size")
# elbowroom holds a call that fails. It can do nothing about a program's own check for room, or a scheduler's.
_FAILED_CALLS = ("enospc", "edquot", "hidden-errno")
_FOLLOWERS = {
    "ChildFailedError": "ChildFailedError",
    "ZIP64": "ZIP64 error",
    "unexpected pos": '"unexpected pos"',
    "collective operation timeout": "timeout",
    "Connection closed by peer": "lost connection",
    "Connection reset by peer": "lost connection",
    "BrokenPipeError": "broken pipe",
    "exited unexpectedly": "worker's exit",
    "failed finding central directory": "unreadable checkpoint",
}


class Wording:
    """The sentences of a verdict on one finding."""

    def __init__(self, root: Finding, logs: Sequence[Log], path: str | None) -> None:
        self._root, self._path = root, path
        self._platforms = platforms_of(logs)
        self._device = accelerator_of(logs) if root.cause == "gpu-memory" else None
        self.is_linux = all(platform.is_linux for platform in self._platforms)

    def summary(self, confidence: Confidence, *, is_settled: bool) -> str:
        """One sentence on what happened, and one on whatever is most useful next."""
        root = self._root
        if root.tag == "own-verdict":
            return printable(root.says)
        tell = "" if is_settled else self._tell()
        next_step = f"To be sure, run this on that machine: {tell}" if tell else self._consequence() or self._contrast()
        return printable(f"{self._what(confidence)} {next_step}")

    def _what(self, confidence: Confidence) -> str:
        root = self._root
        if root.says:
            return root.says
        what = f"the {self._device.name}'s memory ran out" if self._device else ADVICE[root.cause].what
        where = f"in {root.folder.name}" if root.folder else root.during
        sentence = f"{_HEDGES[confidence]}{what} {where}".rstrip()
        return f"{sentence[0].upper()}{sentence[1:]}."

    def _consequence(self) -> str:
        root = self._root
        later, said = root.log.original[root.line.end :], root.says + root.line.text
        named = (name for mark, name in _FOLLOWERS.items() if mark in later and mark not in said)
        return next((f"The {name} later in the log follows from that." for name in named), "")

    def _contrast(self) -> str:
        root = self._root
        if root.folder and root.cause == "disk":
            return "That folder may be on a different disk from the job's output."
        if self._device and self._device.name == "Apple GPU":
            return "It shares RAM with everything else on the machine."
        if root.cure and root.has_figures:
            return "The request would otherwise have fitted."
        return ADVICE[root.cause].contrast

    def _tell(self) -> str:
        root, path = self._root, self._path
        if self._device:
            return self._device.tell
        if root.tell.startswith("dmesg"):
            return next((each.tell_kill for each in self._platforms if each.tell_kill), root.tell)
        command = root.tell or ADVICE[root.cause].tell
        if command != "elbowroom check" or root.cause not in _STORAGE:
            return command
        if root.out_of_reach:
            return ""
        if path and re.search(r".[/\\]", path):
            folder = re.sub(r"[/\\][^/\\]*$", "", path)
            return f"{command} {shlex.quote(re.sub('^-', './-', folder))}"
        return "" if root.folder else f"{command} DIR"

    def fixes(self, *, guarded: bool) -> list[str]:
        guard = "" if guarded else self._guard()
        lasting = list(filter(None, self._device_fixes(self._device) if self._device else self._host_fixes()))
        return [*lasting[: _MOST_FIXES - 1], guard] if guard else lasting[:_MOST_FIXES]

    def _own_fixes(self) -> list[str]:
        """The ways to need less that the log itself shows. They take the place of the usual ones."""
        root = self._root
        return [root.folder.fix, *root.fixes] if root.folder else list(root.fixes)

    def _device_fixes(self, device: Accelerator) -> list[str]:
        root = self._root
        fixes = [root.cure, *(self._own_fixes() or device.fixes or ADVICE[root.cause].less)]
        if device.name == "Apple GPU":
            return fixes
        more = f"Use a {device.name} with more memory"
        if device.tell and not root.has_figures and not root.cure:
            more += f", unless `{device.tell}` shows that another process is holding this one"
        return [*fixes, f"{more}."]

    def _host_fixes(self) -> list[str]:
        """The ways to need less and the way to get more, the easier first."""
        root, advice, own = self._root, ADVICE[self._root.cause], self._own_fixes()
        is_own_limit = root.out_of_reach or root.pattern == "runaway" or root.cause in ("file-size", "inodes")
        if own and is_own_limit and root.cause != "shm":
            return own  # the machine's settings do not touch a program's own limit or fault
        platform = next((each for each in self._platforms if root.cause in each.fixes), None)
        less, more = own or advice.less, platform.fixes[root.cause] if platform else advice.more
        is_rationed = platform is not None and platform.rations_memory and root.is_kill
        is_more_easier = not own and (platform is not None or advice.more_first)
        return [more, *less] if root.cause == "shm" or is_rationed or is_more_easier else [*less, more]

    def _guard(self) -> str:
        """What elbowroom would have done, where it could have done anything."""
        root = self._root
        if root.out_of_reach or root.strength == "guess" or not ADVICE[root.cause].guard:
            return ""
        if root.cause in _STORAGE and root.tag not in _FAILED_CALLS:
            return ""
        if not self.is_linux:
            return "`elbowroom check` shows before a run how much room there is. Rescuing a job works only on Linux."
        if root.pattern == "runaway":
            return "`elbowroom run -- COMMAND` would have kept the archive from reading itself."
        return ADVICE[root.cause].guard
