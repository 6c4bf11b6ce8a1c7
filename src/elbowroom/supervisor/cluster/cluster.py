"""Which rank did what, what the other ranks wait for, and the mail from other nodes."""

from __future__ import annotations

import contextlib
import re
import time
from functools import partial
from typing import TYPE_CHECKING

from elbowroom.journal.runs import TROUBLE
from elbowroom.supervisor.cluster.deadlines import Deadlines
from elbowroom.supervisor.cluster.mailbox import Mailbox
from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.core.processes import parent_of
from elbowroom.supervisor.core.run import JOURNAL, Run

if TYPE_CHECKING:
    from pathlib import Path

    from elbowroom.journal.records import Record
    from elbowroom.protocol.messages import ExceptionMessage, Message, Reply
    from elbowroom.supervisor.core.held_call import HeldCall
    from elbowroom.supervisor.core.part import JobEnd
    from elbowroom.supervisor.holds.holds import Holds

_TIMED_OUT = r"Timed out waiting \d+ ?ms|collective operation timeout|monitoredBarrier|timeout caused pair closure"
_LOST = (
    r"(?i:gloo)[^\n]*(?:Connection (?:closed|reset|refused)|(?:Read|Write) error|Broken pipe|[Ss]ocket closed)"
    r"|remote process exited|ncclRemoteError|NCCL communicator was aborted"
    r"|Dist(?:Network|Store)Error: (?!The server socket has failed)|Rendezvous(?:Connection|Closed|Timeout)Error"
)
_RANK_EXIT = r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+)"  # in torchrun's summary
_MOST_RANK_EXITS = 16


class Cluster(Part):
    """Records which rank met trouble, and runs the deadlines and the mailbox."""

    def __init__(self, run: Run, holds: Holds) -> None:
        self.run = run
        self._deadlines = Deadlines(run, holds)
        self._mailbox = Mailbox(run, holds)
        self._ranks: dict[int, int] = {}  # by process
        self._marker: Path | None = None
        self._has_begun = False

    def tick(self, now: float) -> float:
        if not self._has_begun:
            self._has_begun = True
            self._deadlines.begin()
            if self.run.identity.is_on_cluster:
                self._mailbox.prepare()
        self._deadlines.check_end()
        return self._mailbox.check()

    def advice(self, hold: HeldCall) -> list[str]:
        return self._deadlines.advice()

    def on_message(self, message: Message, pid: int) -> Reply | None:
        if message["type"] == "room" or message["type"] == "give_up" or message["type"] == "census":
            self._mailbox.pass_over(message.get("posted", []))
        elif message["type"] == "collectives":
            self._deadlines.set_timeout(pid, message["timeout_s"])
            if message["rank"] is not None:
                self._ranks[pid] = message["rank"]
                self.run.record(
                    {"k": "collectives", "pid": pid, "rank": message["rank"], "timeout_s": message["timeout_s"]}
                )
        elif message["type"] == "exception":
            self._on_exception(message, pid)
        return None

    def _on_exception(self, message: ExceptionMessage, pid: int) -> None:
        first = message["text"].partition("\nDuring handling of the above exception")[0]
        if message["name"] == "ChildFailedError":
            exits = [(int(rank), int(code)) for rank, code in re.findall(_RANK_EXIT, first)]
            self.run.record({"k": "rank_exits", "exits": exits[::-1][:_MOST_RANK_EXITS]})  # its root cause comes last
        elif (timed_out := bool(re.search(_TIMED_OUT, first))) or re.search(_LOST, first):
            rank = self._ranks.get(pid, message.get("rank"))
            self.run.record({"k": "peer_lost", "pid": pid, "rank": rank, "timed_out": timed_out})
        elif message["name"] != "SignalException":
            self._note_trouble(pid)

    def on_record(self, record: Record) -> None:
        if record["k"] == "hold" or record["k"] == "failure" or record["k"] == "oom_kill":
            self._note_trouble(record["pid"])
        if record["k"] == "hold":
            self._deadlines.ask_slurm()
            self.run.loop.tick_soon(self)

    def _note_trouble(self, pid: int | None) -> None:
        if pid and (rank := self._rank_of(pid)) is not None:
            self.run.record({"k": "rank", "pid": pid, "rank": rank})
        if not (self.run.identity.may_have_peers and (journal := self.run.journal.path)):
            return
        # An empty file, so that a node which lost its peer knows whose journal to read.
        marker = journal.with_name(f"{time.time():.3f}-{journal.stem}{TROUBLE}")
        with contextlib.suppress(OSError):
            # The heartbeat also sends an NFS client's cached writes to the server.
            self.run.loop.on_mount(JOURNAL, self.run.journal.heartbeat)
            self.run.loop.on_mount(JOURNAL, partial(_move_marker, self._marker, marker))
            self._marker = marker

    def _rank_of(self, pid: int) -> int | None:
        """The rank of a process. A loader's worker or a helper counts as the rank that started it."""
        if not (self._ranks or self.run.identity.member.has_ranks):
            return None
        ancestor = pid
        while ancestor > 1 and ancestor not in self._ranks:
            ancestor = parent_of(ancestor)
        if ancestor in self._ranks:
            return self._ranks[ancestor]
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            variables = b"\0" + file.read()
            if b"\0LOCAL_RANK=" in variables and (found := re.search(rb"\0RANK=(\d+)\0", variables)):
                return int(found[1])
        return None

    def finish(self, end: JobEnd) -> None:
        if end.failed:
            self._deadlines.ask_why_stopped()

    def close(self) -> None:
        self._mailbox.close()


def _move_marker(old: Path | None, new: Path) -> None:
    if old and old.exists():  # a move that was given up on may have happened after all
        old.rename(new)
    else:
        new.touch(0o600)
