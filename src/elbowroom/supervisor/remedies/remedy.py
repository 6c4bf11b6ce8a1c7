"""What a remedy is; docs/internals/adding-a-remedy.md says how to write one."""

from collections.abc import Callable
from dataclasses import dataclass, field

from elbowroom.fileops.copying import Progress
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.remedies.safety.objections import Objections

ObjectionsForRound = Callable[[Progress], Objections]  # the progress is kept up while peers are being asked


@dataclass(frozen=True)
class Round:
    """One try at making room for one held call."""

    call: HeldCall
    short_bytes: int  # the least that lets the call go on
    lacks_inodes: bool
    objections: Objections  # to be asked before any file is touched
    progress: Progress  # takes the bytes dealt with since its last call, and raises Cancelled once nobody waits
    others_bytes: int = 0  # what the calls that queue behind this one on its mount need
    is_backing_off: bool = False  # the last file that left the mount freed nothing, so only the held one may follow
    full_mounts: set[str] = field(default_factory=set)  # others on which room would help, as earlier remedies found


class Remedy(Part):
    """A part that can make room. Its own methods run on the worker's thread, and a `Part`'s on the service thread.

    Only `make_room` depends on `is_allowed`: `elbowroom room` may allow a remedy later, and an earlier attempt may
    have used it.
    """

    cures_file_cap = False  # whether it is tried for EFBIG, which no amount of room cures

    def is_allowed(self, options: Options) -> bool:
        """Whether the user has given its flag. Each round asks anew."""
        return False

    def make_room(self, round: Round) -> bool:
        """Does the least that may let the call go on. True ends the round, and the call tries again."""
        return False

    def take_up_options(self) -> None:
        """Acts on the options: before the job starts, and again after each `elbowroom room`."""

    def before_round(self) -> None:
        """Prepares for a round, when `run.files` is up to date and the mount is about to be measured."""

    def tidy_up(self, *, may_touch: bool) -> list[str]:
        """The job has ended. Returns its share of the run's last lines.

        Without `may_touch` the worker is stuck or a remedy has failed, and this must touch no disk.
        """
        return []
