"""Under Slurm, records which files this run created, and takes over those of the job's earlier attempts."""

from __future__ import annotations

import contextlib
import math
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from elbowroom.errors import ElbowroomError
from elbowroom.journal.liveness import is_live
from elbowroom.journal.reader import Journal, read_journal, read_start
from elbowroom.journal.runs import list_runs
from elbowroom.libc import born_ns
from elbowroom.supervisor.core.files import WrittenFile
from elbowroom.supervisor.tracking.read_backs import files_of, gone_back_to
from elbowroom.units import MIB

if TYPE_CHECKING:
    from elbowroom.checkpoints import Series
    from elbowroom.journal.records import CreatedRecord, Start
    from elbowroom.supervisor.core.run import Run
    from elbowroom.supervisor.remedies.safety.job_links import JobLinks
    from elbowroom.supervisor.remedies.toolkit import Toolkit
    from elbowroom.supervisor.tracking.disks import Disks

_BUDGET_BYTES = 700_000  # of the journal; files past it count as strangers in the next attempt
_ENTRY_BYTES = 60
_QUIET_S = 1.0
_MOST_REWRITES = 3  # of a small file: a log never stops changing

_Entry = tuple[int, int, int, bool, bool]  # inode, size, mtime_ns, replaced, whether the job went back to it


def _is_sound(file: WrittenFile) -> bool:
    """Whether a file may be recorded. The next attempt could not tell one that lost data from a whole one."""
    return not (file.lost_data or file.is_unconfirmed)


class EarlierAttempts:
    """Both ends of the `created` and `linked` records: it writes this attempt's, and reads the others'."""

    def __init__(self, run: Run, disks: Disks, job: str, links: JobLinks, series: Callable[[], list[Series]]) -> None:
        self._series = series
        self._revisited: set[WrittenFile] = set()
        self._read_at = 0.0
        self._run = run
        self._disks = disks
        self._links = links
        self._recorded_links: set[str] = set()
        self._links_version = 0  # -1 once the journal says that some links are missing from it
        self._job = job
        restarts = os.environ.get("SLURM_RESTART_COUNT", "")
        self._attempt = int(restarts) if restarts.isdecimal() else 0
        self._recorded: dict[str, tuple[_Entry, int]] = {}
        self._spent_bytes = 0
        self._version = 0

    def record_files(self, *, last: bool = False) -> None:
        self._run.loop.assert_here()
        self._record_links()
        if self._version == self._run.files.version or self._spent_bytes > _BUDGET_BYTES:
            return
        self._version = self._run.files.version
        files = [file for file in self._run.files.all() if file.created and file.mtime_ns and not file.is_foreign]
        self._note_revisits(files)
        for folder, entries in self._new_entries(list(filter(_is_sound, files)), is_last=last).items():
            self._record_folder(folder, entries)

    def _new_entries(self, files: list[WrittenFile], *, is_last: bool) -> dict[str, dict[str, _Entry]]:
        """What has changed since it was recorded, by folder and name, as far as the budget goes."""
        with_large_files = {os.path.dirname(file.path) for file in files if file.size >= MIB}
        by_folder: dict[str, dict[str, _Entry]] = {}
        for file in files:
            folder, name = os.path.split(file.path)
            entry = (file.inode, file.size, file.mtime_ns, file.replaced, file in self._revisited)
            before, times = self._recorded.get(file.path, (None, 0))
            is_minor = folder not in with_large_files and self._spent_bytes > _BUDGET_BYTES / 4
            is_log = times >= _MOST_REWRITES and file.size < MIB and not is_last
            if entry == before or is_minor or is_log:
                continue
            if not is_last and time.time() - file.changed_at < _QUIET_S:
                self._version = 0  # the next call comes back to it
            elif self._spent_bytes <= _BUDGET_BYTES:
                by_folder.setdefault(folder, {})[name] = entry
                self._recorded[file.path] = (entry, times + 1)
                self._spent_bytes += len(name) + _ENTRY_BYTES
        return by_folder

    def _record_folder(self, folder: str, entries: dict[str, _Entry]) -> None:
        made, above = 0, folder  # how many levels of it the job has made
        while self._run.files.made_folder(above):
            made, above = made + 1, os.path.dirname(above)
        self._spent_bytes += len(folder) + 2 * _ENTRY_BYTES
        record: CreatedRecord = {
            "k": "created",
            "attempt": self._attempt,
            "folder": folder,
            "made": made,
            "files": entries,
        }
        self._run.record(record, essential=True)

    def _note_revisits(self, files: list[WrittenFile]) -> None:
        """Notes the saves that the job has gone back to. A resume is no sign that it needs old saves."""
        from elbowroom.checkpoints import may_be_checkpoint

        read = [file for file in files if self._read_at <= file.read_at < math.inf and file.read_back]
        self._read_at = time.time()
        if any(self._run.options.checkpoints or may_be_checkpoint(file.path) for file in read):
            members = (member for series in self._series() for member in gone_back_to(series, self._run.files))
            self._revisited.update(file for member in members for file in files_of(member, self._run.files))

    def _record_links(self) -> None:
        """Records the job's links, so that the next attempt deletes nothing that they point to."""
        if self._links_version == self._links.version or self._links_version < 0:
            return
        self._links_version = self._links.version
        links = {path: text for path, text in self._links.to_checkpoints().items() if path not in self._recorded_links}
        self._spent_bytes += sum(len(path) + len(text) + _ENTRY_BYTES for path, text in links.items())
        if (links and self._spent_bytes > _BUDGET_BYTES) or not self._links.are_complete:
            self._links_version = -1
            self._run.record({"k": "linked", "links": None}, essential=True)
        elif links:
            self._recorded_links.update(links)
            self._run.record({"k": "linked", "links": links}, essential=True)

    def adopt_earlier(self, start: Start, toolkit: Callable[[], Toolkit]) -> None:
        """Takes over their stores and files, before there is a service thread to keep waiting."""
        journals = list(self._earlier(start))
        stores = {record["path"]: journal for journal in journals for record in journal.all("spill_store")}
        for path, journal in stores.items():
            with contextlib.suppress(OSError, ElbowroomError):
                self._adopt_store(path, toolkit(), ended_well=journal.exit is not None)
        entries = {}
        for journal in journals:
            for record in journal.all("created"):
                for name, entry in record["files"].items():
                    entries[os.path.join(record["folder"], name)] = (entry, record["made"])
            self._adopt_links(journal)
            for remedy in journal.all("remedy", action="delete"):
                gone = [root for root in remedy.get("roots", ()) if not os.path.lexists(root)]
                toolkit().keep.note_deleted(gone, folders={root for root in gone if root not in entries})
        for path, (entry, made) in entries.items():
            with contextlib.suppress(OSError):
                self._adopt_file(path, entry, made, toolkit())

    def _adopt_links(self, journal: Journal) -> None:
        self._links.are_complete &= not journal.has_gaps  # a lost line may have told of a link, or of a read
        for linked in journal.all("linked"):
            self._links.are_complete &= linked["links"] is not None
            for path, text in (linked["links"] or {}).items():
                self._links.add(path, text)
                self._recorded_links.add(path)

    def _earlier(self, own: Start) -> Iterator[Journal]:
        """The journals of earlier attempts. An allocation may also run unrelated commands, which are none."""
        runs = [stored for stored in list_runs() if stored.start.get("slurm_job") == self._job]
        for path in (path for stored in runs for path in stored.paths):
            start = read_start(path)
            if path == self._run.journal.path or start.get("seat") != own.get("seat"):
                continue
            with contextlib.suppress(OSError, ElbowroomError):
                journal = read_journal(path)
                was_requeued = any(record["attempt"] < self._attempt for record in journal.all("created"))
                is_repeat = (start.get("command"), start.get("cwd")) == (own.get("command"), own.get("cwd"))
                # After a requeue to another node, a killed supervisor's heartbeat can still look fresh.
                if was_requeued or (is_repeat and not is_live(path)):
                    yield journal

    def _adopt_store(self, path: str, toolkit: Toolkit, *, ended_well: bool) -> None:
        from elbowroom.fileops.restore import retire, sweep
        from elbowroom.fileops.spill_store import Store

        store = Store.open(path)
        toolkit.destinations.adopt(store)
        unlinked = []
        for file in store.files.values():
            sweep(file)
            if file.whole and (links := file.live_links()):
                file.links = links
                file.link_may_be_copied |= not ended_well  # nobody saw what the job did after its supervisor was killed
                toolkit.spilled_links.add(file, None)
            else:
                unlinked.append(file)
        retire(unlinked)

    def _adopt_file(self, path: str, entry: _Entry, made: int, toolkit: Toolkit) -> None:
        inode, size, mtime_ns, replaced, read_back = entry
        own, data, spilled = os.lstat(path), os.stat(path), toolkit.spilled_links.at_link(path)
        is_ours = spilled is not None or (stat.S_ISREG(own.st_mode) and own.st_ino == inode)
        if not is_ours or (data.st_size, data.st_mtime_ns) != (size, mtime_ns):
            return
        mount = self._disks.watch(path, own.st_dev)
        file = WrittenFile(path, mount, own.st_dev, own.st_ino, born_ns(path), 0, True, data.st_mtime, data.st_mtime)
        file.replaced, file.read_back, file.size, file.mtime_ns = replaced, read_back, size, mtime_ns
        if read_back:
            file.read_at = math.inf
            self._revisited.add(file)
        file.disk_bytes = 0 if spilled else own.st_blocks * 512
        self._run.files.adopt(file)
        if spilled:
            toolkit.spilled_links.add(spilled, file)
            toolkit.spilled_links.arrived(spilled)
        self._recorded[path] = ((file.inode, size, mtime_ns, replaced, read_back), 1)
        for _ in range(made):
            self._run.files.adopt_folder(path := os.path.dirname(path))
