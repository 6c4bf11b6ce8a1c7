"""`--spill` for a held temporary file that has no name. It needs no link, no store and no restoring."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial

from elbowroom.fileops.bucket import is_bucket
from elbowroom.fileops.copying import data_bytes
from elbowroom.fileops.lease import InUse
from elbowroom.fileops.nameless import move_nameless
from elbowroom.limits.procfs import DELETED
from elbowroom.limits.suggest import writable_bytes
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.remedies.remedy import Remedy, Round
from elbowroom.supervisor.remedies.spill.destinations import Destinations
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.text import short_file
from elbowroom.units import format_size


def is_nameless(hold: HeldCall) -> bool:
    return hold.fd >= 0 and hold.path.endswith(DELETED)


@contextlib.contextmanager
def frozen(hold: HeldCall) -> Iterator[None]:
    """Keeps the held process from using its file while that is copied. Raises InUse."""
    if not hold.freeze():
        raise InUse("the job has it mapped or locked")
    try:
        yield
    finally:
        hold.thaw()


class SpillNameless(Remedy):
    """Has the job go on in a copy that has no name either."""

    cures_file_cap = True

    def __init__(self, run: Run, worker: Worker, destinations: Destinations) -> None:
        self._destinations = destinations
        self._run = run
        self._worker = worker

    def is_allowed(self, options: Options) -> bool:
        return bool(options.spill)

    def make_room(self, round: Round) -> bool:
        hold = round.call
        if not is_nameless(hold):
            return False
        what = short_file(hold.path, self._run.cwd)
        try:
            status = os.stat(f"/proc/{hold.pid}/fd/{hold.fd}")
            if reason := round.objections.against_moving_nameless(hold, status):
                raise InUse(reason)
            return any(self._move(round, status, what, folder) for folder in self._run.options.spill)
        except (InUse, OSError) as error:
            if hold.active:
                self._worker.complain(f"cannot move {what}: {error}")
            return False

    def _move(self, round: Round, status: os.stat_result, what: str, folder: str) -> bool:
        """Moves the file to a folder. False if this folder will not do. Raises InUse."""
        hold = round.call
        text = f"moved {what} ({format_size(status.st_size)} so far) to {folder}; it is gone when the job closes it"
        try:
            if not self._takes(folder, status, hold.need_bytes, what):
                return False
            with frozen(hold):
                self._worker.act("spill-nameless", hold.path, status.st_size, text)
                try:
                    move_nameless(hold.pid, hold.fd, status, folder, partial(hold.switch, link=""), round.progress)
                except Exception as error:
                    self._worker.failed("spill-nameless", hold.path, error)
                    raise
        except OSError as error:
            self._worker.complain(f"cannot spill to {folder}: {error.strerror}")
            return False
        self._run.say_once(f"nameless {what} {folder}", text)
        return True

    def _takes(self, folder: str, status: os.stat_result, more_bytes: int, what: str) -> bool:
        """Whether a spill folder takes the file. Says why not."""
        need_bytes = data_bytes(status) + more_bytes
        self._destinations.prepare(folder)
        if is_bucket(folder):
            self._worker.complain(f"cannot move {what} to {folder}: a bucket takes only closed files")
        elif os.stat(folder).st_dev == status.st_dev:
            self._worker.complain(f"cannot move {what} to {folder}: it is on the same filesystem")
        elif writable_bytes(folder) < need_bytes:
            self._destinations.say_full(folder, need_bytes)
        else:
            return True
        return False
