"""Every kind of record, as it is stored. docs/internals/formats.md says what the fields mean.

protocol/shapes.py checks what is read against these declarations, so they are the only source. When a field is missing
or damaged, one that may be None becomes None, one in a `total=False` class is left out, and any other costs its record.
A field that is added after a release has to be one of the first two, or that release's journals would stop reading.

Making these classes takes milliseconds, so the start of a run imports them only under TYPE_CHECKING.
"""

from typing import Annotated, Literal, TypedDict

from elbowroom.protocol.shapes import AnyInteger, Count, OsText, Positive, Range, Vital

Time = Annotated[float, Range(-1e10, 1e11)]  # Unix time; a file's may be before 1970
Seconds = Annotated[float, Range(0, 1e18)]
Pid = Annotated[int, Range(0, (1 << 31) - 1)]

ErrnoName = Literal["ENOSPC", "EDQUOT", "EFBIG"]
Cause = Literal[
    "disk",
    "quota",
    "inodes",
    "file-size",
    "shm",
    "memory",
    "gpu-memory",
    "open-files",
    "processes",
    "memory-maps",
    "inotify",
    "locked-memory",
    "truncated-file",
    "none",
]
Pattern = Literal[
    "checkpoints",
    "runaway",
    "neighbour",
    "cache",
    "temporary",
    "prefetch",
    "copy-on-write",
    "growth",
    "peak",
    "fan-out",
    "fragmentation",
]
Confidence = Literal["certain", "likely", "unknown"]
MemoryPart = Literal["main_bytes", "workers_bytes", "queued_bytes", "shared_bytes", "other_bytes"]


class Stamped(TypedDict, total=False):
    """The journal adds the time, so a writer leaves it out. Every record that is read has it."""

    t: Time


# The run


class StartOptions(TypedDict, total=False):
    wait_s: Seconds | None
    spill: list[OsText]
    keep: Positive | None
    observe: bool


class Guest(TypedDict):
    pid: Pid
    identity: str | None


class Start(Stamped, total=False):
    """Any of it may be missing: a run must not vanish for one field, and a journal may have no start at all."""

    format: Positive
    version: str
    run: str
    name: str | None
    node: str
    rank: int | None
    seat: str | None
    pooled: bool
    pid: Pid
    identity: str | None
    command: list[str]
    cwd: OsText | None
    options: StartOptions
    slurm_job: str | None
    socket: OsText
    guest: Guest


class StartRecord(Start):
    k: Literal["start"]


class _FolderVariables(Stamped, total=False):
    folders: dict[str, OsText]


class LimitsRecord(_FolderVariables):
    k: Literal["limits"]
    rlimits: dict[str, int | None]
    platform: str


class NoticeRecord(Stamped):
    k: Literal["notice"]
    text: str


class BugRecord(Stamped):
    k: Literal["bug"]
    traceback: str


class StoredVerdict(TypedDict):
    cause: Cause
    pattern: Pattern | None
    confidence: Confidence
    mount: OsText | None
    path: OsText | None
    node: str | None
    rank: int | None
    summary: str
    evidence: list[str]
    fixes: list[str]
    also_possible: list[Cause]


class VerdictRecord(Stamped, StoredVerdict):
    k: Literal["verdict"]


class ExceptionRecord(Stamped):
    k: Literal["exception"]
    pid: Pid
    rank: int | None
    name: str
    verdict: StoredVerdict | None


class _ExitDetails(Stamped, total=False):
    duration_s: float
    signals: list[str]


class ExitRecord(_ExitDetails):
    k: Literal["exit"]
    # None in both would say that all went well.
    code: Annotated[int | None, Vital]
    signal: Annotated[str | None, Vital]


# Disks and holds


class _DiskDetails(TypedDict, total=False):
    is_partial: bool  # a sandbox of the job writes under other paths, so `run_bytes` may be far too low


class DiskSample(_DiskDetails):
    mount: OsText
    fstype: str
    total_bytes: Count
    free_bytes: Count
    total_inodes: Count | None
    free_inodes: Count | None
    quota_bytes: Count | None
    quota_free_bytes: int | None
    quota_inodes: Count | None
    quota_free_inodes: int | None
    run_bytes: int
    run_files: int


class DiskRecord(Stamped, DiskSample):
    k: Literal["disk"]


class FileGroup(TypedDict):
    mount: OsText
    pattern: OsText
    count: Count
    bytes: Count


class SizedFile(TypedDict):
    path: OsText
    bytes: Count


class FilesRecord(Stamped):
    k: Literal["files"]
    groups: list[FileGroup]
    largest: list[SizedFile]


class _CallDetails(Stamped, total=False):
    size_bytes: int
    can_spill: bool
    unseen: str | None


class _ShortCall(_CallDetails):
    mount: OsText
    path: OsText
    call: str
    errno: ErrnoName
    pid: Pid
    need_bytes: int
    room: DiskSample | None


class HoldRecord(_ShortCall):
    k: Literal["hold"]
    wait_s: Seconds | None


class FailureRecord(_ShortCall):
    k: Literal["failure"]
    held_s: Seconds
    late: bool
    file_size_limit: Count | None


class ResumeRecord(Stamped):
    k: Literal["resume"]
    mount: OsText
    held_s: Seconds


class HoldEndRecord(Stamped):
    k: Literal["hold_end"]
    mount: OsText
    held_s: Seconds


class GiveUpRecord(Stamped):
    k: Literal["give_up"]
    reason: str


class RearmRecord(Stamped):
    k: Literal["rearm"]


class RecoveredRecord(Stamped):
    k: Literal["recovered"]


class CutShortRecord(Stamped):
    k: Literal["cut_short"]
    paths: list[OsText]


class DamagedFile(TypedDict):
    path: OsText
    mount: OsText
    errno: ErrnoName
    certain: bool
    inode: Count
    mtime_ns: int


class DamagedRecord(Stamped):
    k: Literal["damaged"]
    files: list[DamagedFile]


class PreviousRecord(Stamped):
    k: Literal["previous"]
    path: OsText
    kept_as: OsText


class LiftRecord(Stamped):
    k: Literal["lift"]
    path: OsText
    size_bytes: int


class ShmRecord(Stamped):
    k: Literal["shm"]
    total_bytes: Count
    free_bytes: Count
    run_bytes: Count
    lifted_bytes: Count
    lifts: Count


# Checkpoints and forecasts


class RoomAtChange(TypedDict, total=False):
    """Missing when the mount did not answer."""

    free_bytes: int
    run_bytes: int
    saved_bytes: Count
    free_inodes: int | None
    run_files: int
    saved_files: Count


class SaveRecord(Stamped, RoomAtChange):
    k: Literal["save"]
    mount: OsText
    series: OsText
    path: OsText
    roots: list[OsText] | None
    step: list[AnyInteger]
    number: Positive
    saved_at: Time
    bytes: Count
    files: Count
    kept: Count
    staged: bool
    certain: bool


class DropRecord(Stamped, RoomAtChange):
    k: Literal["drop"]
    mount: OsText
    series: OsText
    count: Count
    bytes: Count
    by: Literal["job", "keep", "other"]


class CheckpointRecord(Stamped):
    k: Literal["checkpoint"]
    path: OsText | None


class Progress(Stamped, total=False):
    """What a trainer revealed. Its counts are as it keeps them, which may be as floats."""

    source: str | None
    folder: OsText | None
    at: Time
    step: float | None
    total_steps: float | None
    saves_left: float | None
    save_limit: float | None
    inherited: float | None
    ends_at: Time | None
    staging_mount: OsText | None


class ProgressRecord(Progress):
    k: Literal["progress"]


class ForecastRecord(Stamped):
    k: Literal["forecast"]
    mount: OsText
    text: str
    resource: Literal["disk", "inodes"]
    saves_left: Count | None
    seconds_left: float | None
    short_bytes: Count | None


# Remedies


class RemedyDetails(Stamped, total=False):
    count: Count
    target: OsText
    series: OsText
    roots: list[OsText]


class RemedyRecord(RemedyDetails):
    k: Literal["remedy"]
    action: str
    path: OsText
    bytes: Count
    text: str


class _Counted(Stamped, total=False):
    count: Count


class RemedyFailedRecord(_Counted):
    k: Literal["remedy_failed"]
    action: str
    path: OsText
    reason: str


class ShmStoreRecord(Stamped):
    k: Literal["shm_store"]
    path: OsText


class SpillStoreRecord(Stamped):
    k: Literal["spill_store"]
    path: OsText


class SpilledRecord(Stamped):
    k: Literal["spilled"]
    count: Count
    bytes: Count
    stores: list[OsText]
    at_risk: list[OsText]
    kept: list[OsText]


class _LaterAllowed(Stamped, total=False):
    thin: Positive | None
    checkpoints: list[OsText]


class RoomRecord(_LaterAllowed):
    k: Literal["room"]
    spill: list[OsText]
    keep: Positive | None


class MissedRecord(Stamped):
    k: Literal["missed"]
    path: OsText
    pid: Pid


class RunawayRecord(Stamped):
    k: Literal["runaway"]
    path: OsText
    mount: OsText
    pid: Pid
    size_bytes: Count


class CreatedRecord(Stamped):
    k: Literal["created"]
    attempt: Count
    folder: OsText
    made: Annotated[int, Range(0, 2048)]  # no path has more parts
    files: dict[OsText, tuple[Count, Count, int, bool, bool]]  # inode, size, mtime_ns, replaced, read back


class LinkedRecord(Stamped):
    k: Literal["linked"]
    links: dict[OsText, OsText] | None


# Memory


class MemoryRecord(Stamped):
    k: Literal["memory"]
    kind: str
    limit_bytes: Positive
    used_bytes: int
    anon_bytes: int
    shmem_bytes: int
    headroom_bytes: int
    peak_bytes: int
    oom_kills: Count | None


class _LaterMeasured(Stamped, total=False):
    read_bytes: Count
    allocated_bytes: Count
    siblings: Count
    siblings_bytes: Count
    largest_sibling_bytes: Count


class ProcessesRecord(_LaterMeasured):
    k: Literal["processes"]
    used_bytes: int
    main_bytes: int
    workers_bytes: int
    queued_bytes: int
    shared_bytes: int
    other_bytes: int
    workers: Count
    each_worker_bytes: list[int]
    copied_bytes: int
    lifted_bytes: int
    backlog_bytes: int


class LoaderRecord(Stamped):
    k: Literal["loader"]
    id: int
    rank: int | None
    workers: Annotated[int, Range(0, 1 << 16)]
    prefetch_factor: Annotated[int, Range(0, 1 << 62)] | None
    batch_size: Count | None
    batch_bytes: Count | None
    making_bytes: Count | None
    held_s: Seconds
    gated: bool
    active: bool


class MemoryWarningRecord(Stamped):
    k: Literal["memory_warning"]
    text: str
    level: str
    eta_s: float | None
    checkpoint: OsText | None


class _OverflowExtras(Stamped, total=False):
    mount: OsText | None
    cost_s: float
    stops: Count
    longest_stop_s: float
    obstacle: str | None
    other_allocator: bool


class OverflowRecord(_OverflowExtras):
    k: Literal["overflow"]
    folder: OsText | None
    why_not: str | None
    bytes: Count
    peak_bytes: Count
    enough_bytes: Count
    ran_out: bool


class OomKillRecord(Stamped):
    k: Literal["oom_kill"]
    count: Positive
    victim: Literal["job", "worker", "process"] | None
    pid: Pid | None
    counter: Literal["cgroup", "host"]


class AddressSpaceRecord(Stamped):
    k: Literal["address_space"]
    pid: Pid
    rlimit: Literal["as", "data"]
    limit_bytes: Positive
    size_bytes: Count
    resident_bytes: Count


# GPUs

GpuLevel = Literal["growth", "rescued", "lasting", "share", "gave-up"]


class GpuRecord(Stamped):
    k: Literal["gpu"]
    gpu: Count
    name: str
    total_bytes: Positive
    used_bytes: Count
    run_bytes: Count | None
    others: dict[str, Count]  # bytes by process id


class GpuProcess(Stamped):
    pid: Pid
    rank: int | None
    gpu: Count
    step: Count | None
    total_bytes: Positive
    allocated_bytes: Count
    reserved_bytes: Count
    share_bytes: Count | None


class GpuJobRecord(GpuProcess):
    k: Literal["gpu_job"]
    is_between_steps: bool
    peak_bytes: Count
    phase: Literal["roomy", "rescued", "lasting", "gave-up"]
    host_bytes: Count
    peak_host_bytes: Count
    lost_s: Seconds
    slowdown: float | None
    has_other_plans: bool


class GpuErrorRecord(GpuProcess):
    k: Literal["gpu_error"]
    request_bytes: Count
    free_bytes: Count
    refusal: Literal["off", "never-fitted", "probing", "workspace", "too-slow", "over-share", "driver"] | None


class GpuWarningRecord(Stamped):
    k: Literal["gpu_warning"]
    gpu: Count
    level: GpuLevel
    text: str
    eta_s: float | None


# Clusters


class CollectivesRecord(Stamped):
    k: Literal["collectives"]
    pid: Pid
    rank: int
    timeout_s: Seconds | None


class RankRecord(Stamped):
    k: Literal["rank"]
    pid: Pid
    rank: int


class PeerLostRecord(Stamped):
    k: Literal["peer_lost"]
    pid: Pid
    rank: int | None
    timed_out: bool


class RankExitsRecord(Stamped):
    k: Literal["rank_exits"]
    exits: list[tuple[int, int]]  # a rank and its status


class _SlurmOutcome(Stamped, total=False):
    timed_out: bool


class SlurmRecord(_SlurmOutcome):
    k: Literal["slurm"]
    ends_at: Time | None


Record = (
    StartRecord
    | LimitsRecord
    | NoticeRecord
    | BugRecord
    | VerdictRecord
    | ExceptionRecord
    | ExitRecord
    | DiskRecord
    | FilesRecord
    | HoldRecord
    | FailureRecord
    | ResumeRecord
    | HoldEndRecord
    | GiveUpRecord
    | RearmRecord
    | RecoveredRecord
    | CutShortRecord
    | DamagedRecord
    | PreviousRecord
    | LiftRecord
    | ShmRecord
    | SaveRecord
    | DropRecord
    | CheckpointRecord
    | ProgressRecord
    | ForecastRecord
    | RemedyRecord
    | RemedyFailedRecord
    | ShmStoreRecord
    | SpillStoreRecord
    | SpilledRecord
    | RoomRecord
    | MissedRecord
    | RunawayRecord
    | CreatedRecord
    | LinkedRecord
    | MemoryRecord
    | ProcessesRecord
    | LoaderRecord
    | MemoryWarningRecord
    | OverflowRecord
    | OomKillRecord
    | AddressSpaceRecord
    | GpuRecord
    | GpuJobRecord
    | GpuErrorRecord
    | GpuWarningRecord
    | CollectivesRecord
    | RankRecord
    | PeerLostRecord
    | RankExitsRecord
    | SlurmRecord
)
