"""Where a failure happened, as far as the log shows: file, mount, node and rank."""

import re
from itertools import islice

from elbowroom.diagnosis.folders import KnownFolder, folder_of
from elbowroom.diagnosis.logs.findings import Finding

_STORED = ("disk", "quota", "inodes", "file-size", "shm", "truncated-file")
_PATHS = [
    r"-> '([^'\r\n]{1,400})'",
    r"(?:\] [^'\r\n]{1,80}: b?|Path\(|(?:file ?)?name = |writing (?:to )?"
    r"|(?:directory|file|write|copy) )'([^']{1,400})'",
    r"(?:at path|path:|file) \"([^\"]{1,400})\"(?!, line)",
    r"(?:exhausted|ExhaustedError|EXHAUSTED): ([^;]{1,400}); ",
    r"Holding (.{1,400}?); the job",
    r"(?<!\S)(/\S{1,400}) is over \d",
    r"(/dev/shm/[\w.-]{1,200})",
    r"(?<!\S)(?:tee:|write|open|mkdir) ([^\s:]{0,400}[./][^\s:]{1,400}): [A-Za-z]",
    r"(?<!\S)(/[^\s:]{1,400})(?::| \() ?(?i:no space|disk quota|file too large)",
    r"(?:space|room) (?:in|on) (/[\w./-]{0,400}\w)",
]
_ANY_PATH = re.compile(r"(?:[A-Za-z]:\\|/)[^\s'\",:;()]{1,400}")
_BEING_READ = re.compile(
    r"(?:[Ll]oading|[Rr]eading)[^\r\n]{0,80}? ['\"]?(\S{0,400}\.(?:safetensors|ckpt|pth?|bin|gguf))\b"
)
_SEGMENT = re.compile(r"<(/torch_\w{1,60})>")
_FULL_MOUNT = re.compile(r"elbowroom: (?:your quota.{0,30} on )?(/\S{0,400}) is |verdict \([^)]{1,40}\): (/\S{0,400}) ")
_DF_ROW = re.compile(r"100% {1,40}(/\S{0,400})")
_RANK = re.compile(r"\[rank ?(\d{1,6})\]|\brank[ :=]{1,3}(\d{1,6})\b", re.I)
_TORCHRUN_FAILURE = re.compile(r"host {1,9}: (\S{1,100})\s.{0,80}?rank {1,9}: (\d{1,6})", re.S)
_NODES = [
    r"(?<![\w.:-])([A-Za-z][\w.-]{0,80}):\d{1,8}:\d{1,8} \[\d",  # NCCL
    r"^[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d (\S{1,80}) ",  # syslog
    r"srun: error: ([\w.-]{1,80}): task",
    r"slurmstepd-([\w.-]{1,80}):",
    r"\b(?:ip=|IP: )([\d.]{7,15})",  # Ray
    r"on node ([\w.-]{1,80}) exited",  # Open MPI
    r"^([\w.-]{0,60}(?:node|worker|gpu|host)[\w.-]{0,20}\d): ",  # pdsh, under DeepSpeed
]
_ANY_NODE = re.compile(r"\*\*\* (?:JOB|STEP) [\d.]{1,20} ON (\S{1,80}) |\nNode: {1,30}([\w.-]{1,100})")


def _first_group(match: re.Match[str] | None) -> str | None:
    return next(filter(None, match.groups()), None) if match else None


def _first_of(patterns: list[str], text: str) -> str | None:
    return next((match[1] for pattern in patterns if (match := re.search(pattern, text))), None)


def path_of(finding: Finding) -> str | None:
    if finding.cause not in _STORED or finding.tag == "image":  # a path inside an image is not on this machine
        return None
    if segment := _SEGMENT.search(finding.line.text):
        return "/dev/shm" + segment[1]
    path = _first_of(_PATHS, finding.line.text)
    if not path and finding.cause == "truncated-file":
        announced = (
            _BEING_READ.search(line.text) for line in islice(finding.log.above(finding.line), len(finding.frames) + 4)
        )
        path = next((match[1] for match in announced if match), None)
    return path and path.replace("\\\\", "\\")  # Python doubles the backslashes of a Windows path


def folder_named_by(finding: Finding, path: str | None) -> KnownFolder | None:
    """The cache or temporary folder that the error's own path lies in."""
    paths = [path] if path else _ANY_PATH.findall(finding.line.text.replace("\\\\", "\\"))
    return next(filter(None, (folder_of(each) for each in paths if "-packages" not in each)), None)


def mount_of(finding: Finding, path: str | None) -> str | None:
    """The full mount, if the log names it. The first folders of a path say nothing about where it is mounted."""
    if finding.cause == "shm":
        return "/dev/shm"
    if finding.cause not in ("disk", "quota", "inodes"):
        return None
    if named := _first_group(_FULL_MOUNT.search(finding.line.text)):
        return named
    full = {mount for mount in _DF_ROW.findall(finding.log.original) if not mount.startswith("/snap/")}
    if path and path.startswith("/"):
        return max((mount for mount in full if path.startswith(mount.rstrip("/") + "/")), key=len, default=None)
    return full.pop() if len(full) == 1 else None


def node_and_rank(finding: Finding) -> tuple[str | None, int | None]:
    line, log = finding.line, finding.log
    speaker = line.speaker
    # torchrun's [default0] and the GPU in NCCL's [0] count within one node, so neither is taken for the rank.
    rank = _first_group(_RANK.search(line.text) or (speaker if speaker and "default" not in speaker[0] else None))
    node = _first_of(_NODES, line.text)
    if node is None and finding.cause == "memory":  # launchers name the node just after the kill
        node = next(filter(None, (_first_of(_NODES[2:6], later.text) for later in islice(log.below(line), 3))), None)
    # torchrun lists each failed rank with its host, and the first to fail last.
    if failures := [each for each in _TORCHRUN_FAILURE.findall(log.original) if rank in (None, each[1])]:
        node, rank = node or failures[-1][0], failures[-1][1]
    if node is None and rank is None:
        node = _first_group(_ANY_NODE.search(log.original))
    return node, None if rank is None else int(rank)
