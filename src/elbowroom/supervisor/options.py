"""What the user chose for a run, from arguments or from ELBOWROOM_* variables."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from elbowroom.errors import UsageError
from elbowroom.units import parse_duration, parse_size

UNATTENDED_WAIT_S = 3600.0  # under a scheduler or in CI, where waiting is paid for and blocks a queue
_OVERNIGHT_WAIT_S = 12 * 3600.0
_SCHEDULER_MARKS = (
    "SLURM_JOB_ID PBS_JOBID LSB_JOBID SGE_TASK_ID _CONDOR_JOB_AD FLUX_JOB_ID OAR_JOB_ID "
    "AWS_BATCH_JOB_ID TRAINING_JOB_ARN AZUREML_RUN_ID CLOUD_ML_JOB_ID"
)
_CI_MARKS = "CI GITHUB_ACTIONS JENKINS_URL TF_BUILD TEAMCITY_VERSION CODEBUILD_BUILD_ID"
OVERFLOW_OFF = "off"


class Options:
    """The values of `OPTIONS`. `elbowroom room` may change some while the job runs, so read each when it is needed."""

    def __init__(self, **values: Any) -> None:
        self.wait_s: float | None = None  # None: not chosen, so the default may be shortened to beat a known deadline
        self.spill: list[str] = []
        self.keep: int | None = None
        self.on_full: str | None = None
        self.notify: list[str] = []
        self.observe = False
        self.name: str | None = None
        self.thin: int | None = None
        self.checkpoints: list[str] = []  # absolute globs
        self.overflow: str | None = None  # a folder, or OVERFLOW_OFF; None: elbowroom chooses one
        self.gpu_overflow: int | None = None  # bytes, and 0 is off; None: what the memory limit leaves
        vars(self).update(values)

    @property
    def remedies(self) -> list["Option"]:
        """The options in force that allow moving or deleting files."""
        return [option for option in OPTIONS if option.is_remedy and getattr(self, option.field)]


class Option(NamedTuple):
    """One row of `OPTIONS`. Its name is the argument of `guard()`, and gives the flag and the variable."""

    name: str
    metavar: str | None  # None for a switch
    parse: Callable[[Any], Any]
    help: str
    split: Callable[[str], list[str]] | None = None  # of the variable, if the option may be repeated
    is_remedy: bool = False  # a run without any such option loads no remedy

    @property
    def field(self) -> str:
        return "wait_s" if self.name == "wait" else self.name

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"ELBOWROOM_{self.name.upper()}"


def resolve_options(given: Mapping[str, Any]) -> Options:
    """Checks the values, which are by option's name, and fills those that were left out from the environment."""
    values: dict[str, Any] = {}
    for option in OPTIONS:
        value, text = given.get(option.name), os.environ.get(option.variable, "")
        if option.split:
            values[option.field] = [option.parse(each) for each in value or option.split(text)]
        elif value is not None and (value or option.parse not in (str, _parse_switch)):
            values[option.field] = option.parse(value)
        elif text:
            values[option.field] = option.parse(text)
    return Options(**values)


def default_wait_s() -> float:
    is_scheduled = any(os.environ.get(name) for name in _SCHEDULER_MARKS.split())
    is_in_ci = any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in _CI_MARKS.split())
    return UNATTENDED_WAIT_S if is_scheduled or is_in_ci else _OVERNIGHT_WAIT_S


def parse_spill(folder: str | os.PathLike[str]) -> str:
    if not (text := os.fspath(folder)):
        raise UsageError("the spill folder is an empty string; is a variable unset?")
    _refuse_url(re.sub(r"^(\w{2,}):/+", r"\1://", text))  # pathlib drops one of the slashes
    return os.path.abspath(os.path.expanduser(text))


def _refuse_url(text: str) -> None:
    found = "://" in text and re.search(r"(?:^|:)([A-Za-z][\w+.-]*)://", text)
    if found:  # only the scheme is shown, since the rest may hold a password
        raise UsageError(f"--spill takes a folder, not a URL ({found[1]}://...); mount that storage and name the mount")


def parse_keep(value: str | int, flag: str = "--keep") -> int:
    digits = str(value).strip()
    if not digits.isdecimal() or len(digits) > 18 or int(digits) < 1:
        raise UsageError(f"{flag} takes how many checkpoints to keep, 1 or more, not {value!r:.40}")
    return int(digits)


def parse_glob(pattern: str) -> str:
    """The pattern as an absolute one, since the job may change its folder."""
    import glob

    if not pattern or "\0" in pattern:
        raise UsageError(f"--checkpoints takes a pattern such as 'out/checkpoint-*', not {pattern!r}")
    pattern = os.path.expanduser(pattern)
    return os.path.normpath(pattern if os.path.isabs(pattern) else os.path.join(glob.escape(os.getcwd()), pattern))


def _parse_wait(value: str | float) -> float:
    if isinstance(value, str):
        return parse_duration(value)
    if not value >= 0:
        raise UsageError(f"wait must be 0 or more seconds, not {value!r}")
    return value


def _parse_overflow(value: str) -> str:
    if value == OVERFLOW_OFF:
        return value
    if not value or "\0" in value:
        raise UsageError(f"--overflow takes a folder or 'off', not {value!r}")
    return os.path.abspath(os.path.expanduser(value))


def _parse_gpu_overflow(value: str | int) -> int:
    try:
        return 0 if value == OVERFLOW_OFF else parse_size(str(value))
    except UsageError:
        raise UsageError(f"--gpu-overflow takes a size such as 20G, or 'off', not {value!r:.40}") from None


def _parse_switch(value: str | bool) -> bool:
    word = value.strip().lower() if isinstance(value, str) else "1"
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UsageError(f"a variable that stands for a flag, such as ELBOWROOM_OBSERVE, must be 1 or 0, not {word!r}")
    return word in ("1", "true", "yes", "on")


def _split_paths(text: str) -> list[str]:
    return [entry for entry in text.split(os.pathsep) if entry]


def _split_folders(text: str) -> list[str]:
    _refuse_url(text)  # whole, since the list is split at colons
    return _split_paths(text)


OPTIONS = (
    Option(
        "wait",
        "TIME",
        _parse_wait,
        "how long every write waits for room: 90s, 2h, 0 or forever "
        "(default: 12h, but 1h under a scheduler or in CI, and only briefly for caches and logs)",
    ),
    Option(
        "spill", "DIR", parse_spill, "when a disk is full, move this run's files to DIR", _split_folders, is_remedy=True
    ),
    Option(
        "keep",
        "N",
        parse_keep,
        "when a disk is full, delete this run's checkpoints, except the newest N",
        is_remedy=True,
    ),
    Option(
        "thin",
        "N",
        partial(parse_keep, flag="--thin"),
        "when a disk is full, delete the optimizer state in this run's checkpoints, except in the newest N",
        is_remedy=True,
    ),
    Option(
        "checkpoints", "GLOB", parse_glob, "count these as this run's checkpoints, whoever wrote them", _split_paths
    ),
    Option("on_full", "CMD", str, "when a disk is full, run this shell command", is_remedy=True),
    Option("overflow", "DIR|off", _parse_overflow, "where memory goes when RAM is full (default: a local disk)"),
    Option(
        "gpu_overflow",
        "SIZE|off",
        _parse_gpu_overflow,
        "how much host RAM may stand in for a full GPU (default: what the job's memory limit leaves)",
    ),
    Option("notify", "URL", str, "also send warnings to this apprise URL, such as ntfys://TOPIC", str.split),
    Option("observe", None, _parse_switch, "only watch and record; rescue nothing"),
    Option("name", "NAME", str, "a name for the run, to use in place of its id"),
)
