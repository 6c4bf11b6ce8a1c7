"""The JSON messages that a supervisor takes, on its socket or by mail, and its replies. Each message has a "type".

Making these classes takes milliseconds, so they are imported only under TYPE_CHECKING, or when mail comes. injob/ runs
in the job's own Python, which may be older, and sends plain dicts of these shapes.
"""

from typing import Any, Literal, TypedDict

from elbowroom.protocol.shapes import AnyInteger, Count, OsText, Positive

# From the hooks in the job


class SayMessage(TypedDict):
    type: Literal["say"]
    text: str
    once: str | None  # only the first line with this key is printed


class ExceptionMessage(TypedDict):
    type: Literal["exception"]
    name: str
    text: str
    rank: int | None


class LoaderSettings(TypedDict):
    id: int
    rank: int | None
    workers: int
    prefetch_factor: int | None
    batch_size: int | None


class LoaderMessage(TypedDict):
    type: Literal["loader"]
    loader: LoaderSettings


class ResidentLimitMessage(TypedDict):
    """The sender is killed, or given no more work, once its resident size is past these."""

    type: Literal["resident_limit"]
    kill_bytes: int
    pause_bytes: int


class _Revealed(TypedDict, total=False):
    source: str
    folder: str | None
    staging: str
    at: float
    step: float
    total_steps: float | None
    saves_left: float | None
    save_limit: float | None
    inherited: float
    ends_at: float | None


class ProgressMessage(_Revealed):
    type: Literal["progress"]


class BestMessage(TypedDict):
    type: Literal["best"]
    trainer: str  # a later message from the same one takes this one's place
    folder: str  # in which it is saving
    paths: list[str]


class CollectivesMessage(TypedDict):
    type: Literal["collectives"]
    rank: int | None  # None in both once the process has left its groups
    timeout_s: float | None


class GpuJoinMessage(TypedDict):
    type: Literal["gpu_join"]


class GpuJoinReply(TypedDict):
    board: str  # on which the processes count the host RAM that stands in for GPUs
    slot: int
    wait_s: float | None


class GpuReportMessage(TypedDict):
    """With the other fields of the record of that kind."""

    type: Literal["gpu_job", "gpu_error"]
    uuid: str | None


# From `guard()`, notebooks, and a `run` inside the job


class JoinMessage(TypedDict):
    type: Literal["join"]
    wait_s: float | None


class JoinReply(TypedDict):
    run: str
    observe: bool
    chosen: list[str]


class LeaveMessage(TypedDict):
    type: Literal["leave"]
    failed: bool


class ListenMessage(TypedDict):
    type: Literal["listen"]


class Envelope(TypedDict, total=False):
    """What it takes to sign a Jupyter message for a cell: all of it, or none."""

    header: dict[str, Any]
    parent: str
    key: str
    scheme: str


class CellMessage(Envelope):
    type: Literal["cell"]


class CellFailedMessage(TypedDict):
    type: Literal["cell_failed"]


class LinesReply(TypedDict, total=False):
    """To `leave`, `cell_failed` and `largest`."""

    lines: list[OsText]
    lingers: bool


class OptionsMessage(TypedDict):
    type: Literal["options"]


class OptionsReply(TypedDict):
    options: dict[str, Any]  # the fields of `Options`
    variables: dict[str, str | None]


# From `elbowroom room` and the run's other supervisors. Those that come by mail are checked against these
# declarations. They decide what is moved or deleted, so none is mended: one with a damaged field counts as not sent.


class _Copied(TypedDict, total=False):
    posted: list[str]  # the names under which it is in the mail as well


class _Allowed(_Copied, total=False):
    spill: list[OsText]
    keep: Positive | None
    thin: Positive | None
    checkpoints: list[OsText]


class RoomMessage(_Allowed):
    type: Literal["room"]


class _Reason(_Copied, total=False):
    reason: str


class GiveUpMessage(_Reason):
    type: Literal["give_up"]


class HoldsReply(TypedDict, total=False):
    """To `room` and `give_up`. Empty where no answer came."""

    refused: str
    held: Count
    working: bool
    problems: list[str]


class LargestMessage(_Copied):
    type: Literal["largest"]


class PeerQueryMessage(_Copied):
    type: Literal["census"]


class Offer(TypedDict):
    step: list[AnyInteger]
    spared: str | None
    paths: list[OsText]


class PeerSeries(TypedDict):
    pattern: OsText
    whole: list[list[AnyInteger]]
    unfinished: list[list[AnyInteger]]
    offers: list[Offer]


class PeerReply(TypedDict):
    devices: list[int]
    open: list[OsText]
    shared: list[OsText]
    series: list[PeerSeries]


class Refusal(TypedDict, total=False):
    """Empty where no answer came."""

    refused: str


class MailReply(TypedDict, total=False):
    """What a supervisor keeps in its reply file."""

    answered: dict[str, str | None]  # by the id of each request: why it was refused
    room: HoldsReply
    give_up: HoldsReply
    largest: LinesReply
    census: PeerReply | Refusal | None  # a damaged one reads as an empty refusal, so the asker touches nothing


RunMessage = RoomMessage | GiveUpMessage | PeerQueryMessage | LargestMessage  # those for all the supervisors of a run
Message = (
    SayMessage
    | ExceptionMessage
    | LoaderMessage
    | ResidentLimitMessage
    | ProgressMessage
    | BestMessage
    | CollectivesMessage
    | GpuJoinMessage
    | GpuReportMessage
    | JoinMessage
    | LeaveMessage
    | ListenMessage
    | CellMessage
    | CellFailedMessage
    | OptionsMessage
    | RunMessage
)
Reply = GpuJoinReply | JoinReply | LinesReply | OptionsReply | HoldsReply | PeerReply | Refusal
