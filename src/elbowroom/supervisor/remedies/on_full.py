"""`--on-full`: when to run the user's own clean-up, and how long a call waits for it."""

import errno
import math
import threading
import time

from elbowroom.fileops.command import run_command
from elbowroom.limits.mounts import usable_bytes, usable_inodes
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.holds.notice import bytes_to_finish
from elbowroom.supervisor.options import Options
from elbowroom.supervisor.remedies.remedy import Remedy, Round
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.supervisor.tracking.disks import Disks

_TIMEOUT_S = 20.0  # without freeing anything; after that it runs on, and the call is held as usual
_AGAIN_S = 60.0  # after a try that freed nothing


class OnFull(Remedy):
    """Runs the command, and keeps the call waiting for as long as that frees room."""

    def __init__(self, run: Run, disks: Disks, worker: Worker) -> None:
        self._run = run
        self._disks = disks
        self._worker = worker
        self._thread: threading.Thread | None = None
        self._due: dict[str, float] = {}  # by mount
        self._last: HeldCall | None = None

    def is_allowed(self, options: Options) -> bool:
        return bool(options.on_full)

    def make_room(self, round: Round) -> bool:
        hold, command = round.call, self._run.options.on_full
        is_running = self._thread is not None and self._thread.is_alive()
        was_useless = self._last is not None and self._last.active  # the call that it ran for is still waiting
        if is_running or (was_useless and time.monotonic() < self._due.get(hold.mount, -math.inf)):
            return False
        sample = self._disks.sample(hold.mount)
        variables = {
            "ELBOWROOM_FULL_RUN": self._run.id,
            "ELBOWROOM_FULL_MOUNT": hold.mount,
            "ELBOWROOM_FULL_PATH": hold.path,
            "ELBOWROOM_FULL_ERRNO": errno.errorcode[hold.errno],
            "ELBOWROOM_FULL_NEED_BYTES": str(bytes_to_finish(self._run, hold)),
            "ELBOWROOM_FULL_FREE_BYTES": str(usable_bytes(sample)),
            "ELBOWROOM_FULL_PID": str(hold.pid),
        }
        text = f"{hold.mount} is full; running the --on-full command"
        self._worker.act("on-full", hold.path, 0, text)
        self._run.say(text)
        self._last, self._due[hold.mount] = hold, time.monotonic() + _AGAIN_S
        self._thread = threading.Thread(target=self._execute, args=(command, variables), name="on-full", daemon=True)
        self._thread.start()
        best, gained_at, options = self._room(hold.mount), time.monotonic(), self._options()
        while self._thread.is_alive():
            if not hold.active or time.monotonic() - gained_at > _TIMEOUT_S or options != self._options():
                return False
            round.progress(0)
            self._thread.join(0.1)
            if (room := self._room(hold.mount)) > best:
                round.progress(room - best)
                best, gained_at = room, time.monotonic()
        return True  # whatever df says, since a quota may not show there

    def _options(self) -> object:
        return (self._run.options.spill, self._run.options.keep)

    def _room(self, mount: str) -> int:
        sample = self._disks.sample(mount)
        return usable_bytes(sample) + (usable_inodes(sample) or 0)

    def _execute(self, command: str, variables: dict[str, str]) -> None:
        try:
            status = run_command(command, variables, self._run.processes.strangers.add)
            problem = status and (f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")
        except OSError as error:
            problem = f"could not start: {error.strerror}"
        if problem:
            self._worker.failed("on-full", variables["ELBOWROOM_FULL_PATH"], problem)
            self._run.say(f"the --on-full command {problem}")
