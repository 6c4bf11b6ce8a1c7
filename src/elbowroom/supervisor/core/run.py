"""What every part of a supervisor shares. It knows none of them."""

from __future__ import annotations

import os
import re
import threading
import time
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from elbowroom.journal.writer import JournalWriter
from elbowroom.protocol.shared_state import SharedState
from elbowroom.supervisor.core.files import FileTable
from elbowroom.supervisor.core.loop import Loop
from elbowroom.supervisor.core.mounts import Mounts
from elbowroom.supervisor.core.notices import Notices
from elbowroom.supervisor.core.processes import ProcessTree
from elbowroom.supervisor.identity.run_id import Identity, current_folder
from elbowroom.supervisor.options import Options
from elbowroom.text import short_path

if TYPE_CHECKING:
    from elbowroom.journal.records import Record

JOURNAL = "the journal's mount"  # for `Loop.on_mount`; which one it is can change


class Run:
    """A run's options, journal, files and loop. Its methods may be called from any thread."""

    def __init__(self, options: Options, identity: Identity, processes: ProcessTree, notices: Notices) -> None:
        self.options = options
        self.identity = identity
        self.id = identity.run
        self.processes = processes
        self.notices = notices
        self.job_pid = 0  # until it has started
        self.has_no_records = False  # no home took the first ones
        self.has_other_paths = False  # some process of the job may know a file by another path, or not see it
        self.has_unseen_programs = False  # the library is not in some program of the job
        self.cwd = current_folder()
        self.started = time.time()
        self.socket_name = f"elbowroom-{os.urandom(8).hex()}"
        self.shared = SharedState(self.socket_name)
        self.journal = JournalWriter(self.id, identity.journal_name)
        self.mounts = Mounts()
        self.files = FileTable(self.mounts, self.shared.watch_name, processes.pids)
        self.loop = Loop(self.shared, self.files, self.mounts, self.report_bug)
        self._said: set[str] = set()
        self._said_lock = threading.Lock()
        self._may_act = True

    @property
    def age_s(self) -> float:
        return time.time() - self.started

    @property
    def events_are_complete(self) -> bool:
        """False once a read, rename, link or deletion by the job has gone unseen."""
        return not self.shared.lost_events

    @property
    def unseen_writes(self) -> str | None:
        """Why the job may have written files that `files` lacks."""
        if self.has_unseen_programs:
            return "it ran a program whose writes cannot be seen"
        return None if self.events_are_complete else "some of its writes went unrecorded"

    @cached_property
    def platform(self) -> str:
        from elbowroom.limits.platform import detect_platform

        return detect_platform()

    def set_observing(self, is_observing: bool) -> None:
        self.options.observe = is_observing
        self.shared.observe = is_observing or not self._may_act

    def stand_down(self) -> None:
        """From now on the library only observes, whatever the options come to say."""
        self._may_act = False
        self.shared.observe = True

    def short(self, path: str) -> str:
        return short_path(path, self.cwd)

    def say(self, *lines: str) -> None:
        """Tells the user, on stderr. The lines stay together, and are made printable."""
        lines = tuple(kept for line in lines if (kept := self.without_vain_commands(line)) or not line)
        self.notices.say(lines)
        self.record({"k": "notice", "text": "\n".join(lines)})

    def without_vain_commands(self, line: str) -> str:
        """Cuts out each clause that suggests a command which would not find this run, or would do nothing for it."""
        if self.has_no_records and not self.journal.path:
            command = rf"elbowroom \w+ {re.escape(self.id)}\b"
        elif self.has_other_paths:
            command = rf"elbowroom room {re.escape(self.id)} (?!--give-up)"
        else:
            return line
        return re.sub(rf"(?:^|[;,] )[^;,]*{command}[^;]*", "", line).removeprefix("; ")

    def say_once(self, key: str, *lines: str) -> None:
        with self._said_lock:
            if key in self._said:
                return
            self._said.add(key)
        self.say(*lines)

    def record(self, record: Record, *, essential: bool = False, durable: bool = False) -> bool:
        """Appends to the journal and tells the parts; see `JournalWriter.write`."""
        fields: dict[str, Any] = dict(record)
        write = partial(self.journal.write, fields.pop("k"), fields, essential=essential, durable=durable)
        stamped = record.copy()
        stamped["t"] = time.time()
        try:
            is_written = self.mounts.call(JOURNAL, write, may_be_late=True)
        except TimeoutError:
            is_written = False
        self.loop.post(lambda: self.loop.tell(lambda part: part.on_record(stamped)))
        return is_written

    def report_bug(self, error: BaseException, consequence: str) -> None:
        import traceback

        self.say_once(consequence, f"internal error ({type(error).__name__}: {error}); {consequence}, the job goes on")
        self.record({"k": "bug", "traceback": "".join(traceback.format_exception(error))[-4000:]})
