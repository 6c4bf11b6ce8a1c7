"""What a hold has to beat: the timeout of the other ranks' collectives, and the end of the Slurm job."""

import contextlib
import math
import os
import threading
import time
from functools import partial

from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.holds.holds import Holds
from elbowroom.supervisor.options import UNATTENDED_WAIT_S, default_wait_s
from elbowroom.units import format_duration

_SHORTEST_DEFAULT_S = 600.0  # NCCL's; gloo's is 30 minutes
_WAIT_SHARE = 0.8  # the other ranks may have been waiting since the save began
_LAST_MOMENTS_S, _LAST_SHARE = 60.0, 0.1  # of a Slurm job, in which it gets its errors and can report them
_OUTLIVED_S = 180.0
_SQUEUE_S = 5.0
_ASK_AGAIN_S = 60.0
_ASK_SPACING_S = 0.02  # between nodes, to spare the controller


class Deadlines:
    """Shortens the wait to fit the deadlines. Service thread only, except that squeue is asked from a timer."""

    def __init__(self, run: Run, holds: Holds) -> None:
        self._run, self._holds = run, holds
        self._timeouts: dict[int, float | None] = {}  # by process; None once it has left its groups
        self._ends_at: float | None = None
        self._asked_at = -math.inf
        # Without a configuration, squeue would look for a controller in the DNS.
        self._slurm_job = os.environ.get("SLURM_JOB_ID") if os.environ.get("SLURM_CONF") else None
        task = os.environ.get("SLURM_PROCID", "")
        self._task = int(task) if task.isdecimal() else 0
        told = os.environ.get("SLURM_JOB_END_TIME", "")  # since Slurm 23.02
        self._told_end = float(told) if told.isdecimal() and float(told) > time.time() else None
        self._shorten_wait()
        if self._told_end:
            self._set_end(self._told_end)

    def begin(self) -> None:
        self._run.loop.assert_here()
        if self._told_end:
            self._run.record({"k": "slurm", "ends_at": self._told_end}, essential=True)
        else:
            self.ask_slurm(after_s=self._task * _ASK_SPACING_S)

    def check_end(self) -> None:
        """Asks Slurm again near the job's end: if its time limit was extended, it must not go without holds."""
        self._run.loop.assert_here()
        if self._ends_at and time.time() > self._ends_at - 2 * _ASK_AGAIN_S:
            self.ask_slurm(after_s=self._task * _ASK_SPACING_S)
            if time.time() > self._ends_at + _OUTLIVED_S:
                self._learn_end(None)

    def set_timeout(self, pid: int, timeout_s: float | None) -> None:
        self._run.loop.assert_here()
        self._timeouts[pid] = timeout_s
        self._shorten_wait()

    @property
    def _timeout_s(self) -> float | None:
        if not self._timeouts:
            return _SHORTEST_DEFAULT_S if self._run.identity.member.has_ranks else None
        return min((seconds for seconds in self._timeouts.values() if seconds is not None), default=None)

    def _shorten_wait(self) -> None:
        if self._run.options.wait_s is None:
            self._holds.set_wait(min(default_wait_s(), (self._timeout_s or math.inf) * _WAIT_SHARE))

    def ask_slurm(self, after_s: float = 0.0) -> None:
        """Asks squeue for the job's end, since a time limit can change while SLURM_JOB_END_TIME does not."""
        self._run.loop.assert_here()
        if self._slurm_job and time.monotonic() - self._asked_at > _ASK_AGAIN_S:
            self._asked_at = time.monotonic()
            timer = threading.Timer(after_s, self._ask_for_end)
            timer.daemon = True
            timer.start()

    def _ask_for_end(self) -> None:
        state, _, end = self._squeue()
        if state == "RUNNING":  # the end of a job that is being cancelled is the present
            self._run.loop.post(partial(self._learn_end, float(end) if end.isdecimal() else None))

    def _learn_end(self, ends_at: float | None) -> None:
        self._run.loop.assert_here()
        if ends_at != self._ends_at:
            self._run.record({"k": "slurm", "ends_at": ends_at}, essential=True)
            self._set_end(ends_at)

    def _set_end(self, ends_at: float | None) -> None:
        self._ends_at = ends_at
        if self._run.options.wait_s is not None:
            return
        if ends_at is None:
            self._run.shared.latest_end_ms = 0
            return
        margin_s = min(_LAST_MOMENTS_S, max(0.0, ends_at - self._run.started) * _LAST_SHARE)
        self._run.shared.latest_end_ms = max(1, round((time.monotonic() + ends_at - time.time() - margin_s) * 1000))

    def ask_why_stopped(self) -> None:
        """Records whether Slurm's time limit ended the job. One task asks for all, as any node's answer will do."""
        self._run.loop.assert_here()
        if self._slurm_job and not self._task:
            state, reason, _ = self._squeue()
            if state == "TIMEOUT" or reason == "TimeLimit":
                self._run.record({"k": "slurm", "ends_at": self._ends_at, "timed_out": True}, essential=True)

    def _squeue(self) -> list[str]:
        import subprocess

        command = ["squeue", "--noheader", "--states=all", f"--jobs={self._slurm_job}", "--format=%A|%T|%r|%e"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        environment["SLURM_TIME_FORMAT"] = "%s"
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            printed = subprocess.run(
                command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SQUEUE_S
            )
            for job, *facts in (line.split("|") for line in printed.stdout.splitlines()):
                if job == self._slurm_job and len(facts) == 3:  # an array's first id lists all its jobs
                    return facts
        return ["", "", ""]

    def advice(self) -> list[str]:
        self._run.loop.assert_here()
        lines, wait_s = [], self._holds.time_left_s()
        if timeout_s := self._timeout_s:
            known = f"their collective timeout is {format_duration(timeout_s)}"
            guessed = "their collective timeout is by default 10m on NCCL and 30m on gloo"
            late = "; they will fail before this wait ends" if self._timeouts and wait_s > timeout_s else ""
            lines.append(f"the other ranks wait too: {known if self._timeouts else guessed}{late}")
        if self._ends_at and (left_s := self._ends_at - time.time()) < max(wait_s, UNATTENDED_WAIT_S):
            late = ", before this wait ends" if wait_s > left_s else ""
            lines.append(f"Slurm ends this job in {format_duration(max(0, round(left_s)))}{late}")
        return lines
