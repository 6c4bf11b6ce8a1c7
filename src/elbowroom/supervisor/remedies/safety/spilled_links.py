"""Follows the links to spilled files as the job renames, hard-links and deletes them."""

import contextlib
import errno
import os
import threading
import time
from collections import deque
from functools import cache, partial
from typing import NamedTuple

from elbowroom.fileops.companions import JOURNAL_SUFFIXES, database_of
from elbowroom.fileops.spill_store import Spilled
from elbowroom.fileops.swap import SPARE_PREFIX
from elbowroom.limits.procfs import mapped_files
from elbowroom.protocol.events import NEW_NAME, NO_LINK, OVER_NO_LINK, TWIN, Event, EventKind
from elbowroom.supervisor.core.files import StandIn, WrittenFile
from elbowroom.supervisor.core.renames import PathMap, renamed_paths
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.core.unseen_programs import UnseenPrograms
from elbowroom.supervisor.remedies.worker import Worker
from elbowroom.text import counted
from elbowroom.units import format_size

_WATCHED = 16
_CHECKED_AT_ONCE = 100
_REPORT_S = 0.05  # a call is reported just after it returns
_FREE_ENTRIES = 1000  # of the folders that are listed before a deletion
_ENTRY_S = 0.0001  # each further entry puts the next deletions off, so that they gather and share a listing
_NAMED_AT_MOST = 5  # more deletions at once get one line and one record
# A link that was read can be made again anywhere, and one whose name could be taken had left it unseen.
_SHOWS_LINK_ELSEWHERE = (EventKind.READLINK, EventKind.MKDIR, EventKind.SYMLINK)


class _Missing(NamedTuple):
    """A file with links that are not where the table has them."""

    file: Spilled
    links: list[str]  # the file's own list at that moment
    gone: list[str]


class SpilledLinks:
    """The table of spilled files. Events change it on the service thread, and `reconcile` the disk on the worker's.

    The job sees files and not links (native/hooks/disguise.c), so it cannot copy one. `link_may_be_copied` is set, and
    the target never deleted, only where something that the library does not see may have been at the link.

    The lock covers the tables, each file's `links` and `link_may_be_copied`, and `WrittenFile.stand_in`. The service
    thread takes it, so no disk may be touched while it is held.
    """

    def __init__(self, run: Run, worker: Worker, *, is_in_shm: bool = False) -> None:
        """With `is_in_shm` it begins in mid-run and with no flag, so it says little and leaves little behind."""
        self.is_in_shm = is_in_shm
        self._lost_before = run.shared.lost_events if is_in_shm else 0
        self._run = run
        self._worker = worker
        self._lock = threading.RLock()
        self._by_link: PathMap[Spilled] = PathMap()
        self._by_target: dict[str, Spilled] = {}
        self._written: dict[Spilled, WrittenFile] = {}
        self._changed: set[Spilled] = set()
        self._unexposed: set[Spilled] = set()  # spilled since the job last started a program that is not seen
        self._unseen = UnseenPrograms()
        for pid in run.processes.pids() if is_in_shm else ():  # the library has not told of those so far
            self._note_if_unseen(pid)
        self.shown_to: dict[Spilled, str] = {}  # the first such program that ran while it was a link
        self._nameless: set[Spilled] = set()  # whose targets wait to be deleted
        self._arriving: set[Spilled] = set()  # whose links the job has yet to make
        self._next_deletion = 0.0
        self._round: deque[Spilled] = deque()  # whose links are looked at next
        # Moved in mid-write. safetensors then renames the link by a call that no event reports.
        self._watched: deque[Spilled] = deque(maxlen=_WATCHED)

    def _note_if_unseen(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            if not any(mapped_files(pid, "libelbowroom")):
                self._unseen.start(Event(EventKind.UNSEEN, 0, pid, 0, 0, 0, os.readlink(f"/proc/{pid}/exe"), str(pid)))

    @property
    def _saw_everything(self) -> bool:
        return self._run.shared.lost_events == self._lost_before

    def all(self) -> list[Spilled]:
        with self._lock:
            return list(self._by_target.values())

    def at_link(self, path: str) -> Spilled | None:
        return self._by_link.get(path)

    def at_target(self, path: str) -> Spilled | None:
        return self._by_target.get(path)

    @property
    def has_any_link(self) -> bool:
        return bool(self._by_link or self._nameless)

    @property
    def needs_watching(self) -> bool:
        return bool(self._watched or self._nameless)

    def add(self, file: Spilled, written: WrittenFile | None, *, watch: bool = False) -> None:
        """Follows a file from before its link is made, so that no event about it can be missed."""
        self._worker.assert_here()
        with self._lock:
            self._by_target[file.target] = file
            self._unexposed.add(file)
            for link in file.links:
                self._by_link[link] = file
            if written:
                self._written[file], written.stand_in = written, StandIn("link", file.target)
            if watch:
                self._watched.append(file)
                self._arriving.add(file)
        if program := self._unseen.running_beside(written.pid if written else 0):
            self._expose(program)
        for path in (file.target, *file.links):
            self._run.shared.watch_name(path)

    def remove(self, file: Spilled) -> None:
        self._worker.assert_here()
        with self._lock:
            self._by_target.pop(file.target, None)
            for link in file.links:
                if self._by_link.get(link) is file:
                    del self._by_link[link]
            if (written := self._written.pop(file, None)) and written.stand_in == StandIn("link", file.target):
                written.stand_in = None
            for files in (self._changed, self._unexposed, self._nameless, self._arriving):
                files.discard(file)
            self.shown_to.pop(file, None)
            if file in self._watched:
                self._watched.remove(file)

    def hand_over(self, link: str, old: Spilled, new: Spilled) -> None:
        """Notes that a link now leads straight to `new`."""
        with self._lock:
            self.unlinked(link)
            self._linked(link, new)
            new.link_may_be_copied |= old.link_may_be_copied
            if written := self._written.pop(old, None):
                self._written[new], written.stand_in = written, StandIn("link", new.target)
        self.arrived(new)

    def on_event(self, event: Event) -> bool:
        """Follows one of the job's calls. Returns whether there is something to reconcile."""
        self._run.loop.assert_here()
        if event.kind == EventKind.UNSEEN and (program := self._unseen.start(event)):
            self._expose(program)
        if not self._by_target:
            return False
        if event.kind == EventKind.WRITE and event.path.endswith(JOURNAL_SUFFIXES):
            self._journal_opened(event.path)
        with self._lock:
            self._follow(event)
            return bool(self._changed)

    def _follow(self, event: Event) -> None:
        file = self._by_link.get(event.path)
        if file and (event.flags & NO_LINK or event.kind in _SHOWS_LINK_ELSEWHERE):
            self._may_be_elsewhere(file)
        if event.kind == EventKind.RENAME:
            self._renamed(event)
        elif event.kind == EventKind.UNLINK:
            self._lost_name(event.path, event)
        elif event.kind == EventKind.LINK and file:
            self._linked(event.other, file)
        elif event.kind == EventKind.WRITE and event.path in self._by_target:
            self._written_through_link(self._by_target[event.path], event.pid)
        elif event.kind == EventKind.WRITE and file:  # the name was free, so the link left it unseen
            self._may_be_elsewhere(file)
        elif event.kind == EventKind.SYMLINK and event.other in self._by_target:
            self._may_be_elsewhere(self._by_target[event.other])
            self._linked(event.path, self._by_target[event.other])

    def _journal_opened(self, journal: str) -> None:
        if database := self._by_link.get(database_of(journal)):
            self._worker.submit(partial(database.block_journal, journal))

    def _written_through_link(self, file: Spilled, pid: int) -> None:
        """Credits a write to the link, by which the run knows the file. The event names the target."""
        self._run.files.forget(file.target)
        if written := self._written.get(file):
            written.pid, written.cut_short = pid, False
            written.opened_at = written.changed_at = time.time()
            if self._run.files.get(written.path) is written:
                self._run.files.add(written)

    def was_read(self, path: str) -> None:
        """Credits a read to the link. Through a symlink of the job's own, the event names only the target."""
        if written := self._written_at(path):
            self._run.files.mark_read(written)

    def write_failed(self, path: str) -> None:
        if written := self._written_at(path):
            self._run.files.mark_cut_short(written)

    def _written_at(self, target: str) -> WrittenFile | None:
        self._run.loop.assert_here()
        with self._lock:
            file = self._by_target.get(target)
            return self._written.get(file) if file else None

    def arrived(self, file: Spilled) -> None:
        """Notes that the link is made. From now on the target tells whether the job has the file open."""
        self._arriving.discard(file)
        with contextlib.suppress(OSError):
            if written := self._written.get(file):
                status = os.stat(file.target)
                written.device, written.inode, written.born_ns = status.st_dev, status.st_ino, 0
                self._run.files.look_again(written)

    def _renamed(self, event: Event) -> None:
        moves = renamed_paths(event, self._by_link)
        moved = [(path, self._by_link[link]) for link, path in moves.items()]
        for link in moves:
            self.unlinked(link)
        overwritten = self._by_link.get(event.other)
        if overwritten and event.flags & (NEW_NAME | OVER_NO_LINK):
            self._may_be_elsewhere(overwritten)
        self._lost_name(event.other, event)
        for path, file in moved:
            self._linked(path, file)

    def _lost_name(self, link: str, event: Event) -> None:
        file = self._by_link.get(link)
        self.unlinked(link)
        if file and event.flags & TWIN and not file.links:  # it has a hard link that nobody told of
            self._may_be_elsewhere(file)

    def unlinked(self, link: str) -> None:
        with self._lock:
            if file := self._by_link.pop(link, None):
                file.links = [other for other in file.links if other != link]
                self._changed.add(file)

    def has_links(self, file: Spilled) -> bool:
        with self._lock:  # a rename takes the old names away before it gives the new ones
            return bool(file.links)

    def _linked(self, link: str, file: Spilled) -> None:
        self.unlinked(link)
        self._by_link[link] = file
        file.links = [*file.links, link]
        file.origin = file.links[0]
        self._changed.add(file)
        self._run.shared.watch_name(link)

    def _expose(self, program: str) -> None:
        with self._lock:
            while self._unexposed:
                self._may_be_elsewhere(file := self._unexposed.pop())
                self.shown_to[file] = program

    def _may_be_elsewhere(self, file: Spilled) -> None:
        if not file.link_may_be_copied:
            file.link_may_be_copied = True
            self._changed.add(file)

    def reconcile(self, *, check_all: bool = False) -> bool:
        """Updates the manifests, and deletes the targets of deleted files. Whether any was deleted."""
        self._worker.assert_here()
        self._find_strays(self.all() if check_all else self._next_to_check())
        with self._lock:
            if check_all and not self._saw_everything:  # `restore` and later attempts have to know
                for file in self.all():
                    self._may_be_elsewhere(file)
            changed, self._changed = self._changed, set()
        self._note(changed)
        is_due = check_all or time.monotonic() >= self._next_deletion
        stores = {file.store for file in changed | self._nameless}
        has_deleted = is_due and self._delete_nameless()
        for store in stores:
            with contextlib.suppress(OSError):  # the next flush has these lines too
                store.manifest.flush()
        return has_deleted

    def _note(self, changed: set[Spilled]) -> None:
        """Updates the manifests. That a link may be copied has to last, which takes one sync for each store."""
        last_copied = {file.store: file for file in changed if file.link_may_be_copied}
        for file in sorted(changed, key=lambda file: last_copied.get(file.store) is file):
            try:
                if self.has_links(file) or file.link_may_be_copied:
                    file.store.note(file, durable=last_copied.get(file.store) is file)
                else:
                    self._nameless.add(file)
            except OSError:
                with self._lock:
                    self._changed.add(file)  # the manifest must not stay behind

    def _delete_nameless(self) -> bool:
        """Deletes targets without links, once their folders show no copy of a link that was made outside the job."""
        files, self._nameless = self._nameless, set()
        listings = {folder: _Listing(folder) for folder in {os.path.dirname(file.origin) for file in files}}
        entries = sum(listing.entries for listing in listings.values())
        self._next_deletion = time.monotonic() + max(0, entries - _FREE_ENTRIES) * _ENTRY_S
        unneeded = []
        for file in files:
            if self._is_unneeded(file, listings.get(os.path.dirname(file.origin))):
                unneeded.append(file)
        self._note(files.difference(unneeded))
        for batch in [unneeded] if len(unneeded) > _NAMED_AT_MOST else [[file] for file in unneeded]:
            self._discard(batch)
        return bool(unneeded)

    def _is_unneeded(self, file: Spilled, beside: "_Listing | None") -> bool:
        """Whether nothing leads to a file that has lost its last known link. It takes up the links that it finds."""
        unseen = list(filter(file.is_linked_from, {file.origin, *(beside.links_to(file) if beside else ())}))
        with self._lock:
            if not file.links and (unseen or not self._saw_everything):
                self._may_be_elsewhere(file)
                for link in unseen:
                    self._linked(link, file)
            return not (file.links or file.link_may_be_copied)

    def _discard(self, files: list[Spilled]) -> None:
        first, size_bytes = files[0], sum(file.size_bytes for file in files)
        path, size = self._run.short(first.origin), format_size(size_bytes)
        text = f"deleted the spilled copy of {path} ({size}), since the file was deleted"
        if len(files) > 1:
            text = f"deleted the spilled copies of {counted(len(files), 'deleted file')} ({size}), such as {path}"
        if not self.is_in_shm:
            self._worker.act("discard", first.origin, size_bytes, text, {"target": first.target})
        for file in files:
            self._worker.made_progress()
            with contextlib.suppress(OSError):  # the last lines then list it
                file.store.discard(file)
                self.remove(file)
        if not self.is_in_shm and any(file.target not in self._by_target for file in files):
            self._run.say(text)

    def _next_to_check(self) -> list[Spilled]:
        if not self._round:
            self._round.extend(self.all())
        turn = [self._round.popleft() for _ in range(min(_CHECKED_AT_ONCE, len(self._round)))]
        return [file for file in dict.fromkeys([*self._watched, *turn]) if file.target in self._by_target]

    def check_newest(self) -> None:
        """Checks the last link that was made in mid-write, since the next one may be renamed over it unseen."""
        self._find_strays(list(self._watched)[-1:])

    def _find_strays(self, files: list[Spilled]) -> None:
        """Finds links that left their names with no event: by a raw system call, or from outside the job.

        They have to be noticed before the job deletes whatever has that name next.
        """
        missing = []
        for file in files:
            links = file.links
            gone = [] if file in self._arriving else list(filter(file.has_left, links))
            if gone:
                missing.append(_Missing(file, links, gone))
        if missing:
            time.sleep(_REPORT_S)
            if not self._run.loop.catch_up(everything=False):
                raise TimeoutError(errno.ETIMEDOUT, "the job's latest changes are not known yet")
        listing_of = cache(_Listing)
        # Those that have been renamed come first, since they explain where the others went.
        missing.sort(key=lambda each: not listing_of(os.path.dirname(each.gone[0])).links_to(each.file))
        for file, links, gone in missing:
            if file.links is not links:  # an event has explained it, since each makes a new list
                continue
            found = {link: listing_of(os.path.dirname(link)).links_to(file) for link in gone}
            with self._lock:
                if file.links is links:
                    for link, paths in found.items():
                        self._strayed(file, link, paths)

    def _strayed(self, file: Spilled, link: str, found: list[str]) -> None:
        if link in found or self._by_link.get(link) is not file:
            return
        self.unlinked(link)
        for path in found:
            displaced = self._by_link.get(path)
            if displaced and displaced is not file and not self.is_in_shm:
                self._may_be_elsewhere(displaced)
            self._linked(path, file)
        file.link_may_be_copied |= len(found) != 1
        if len(found) == 1 and (written := self._written.get(file)):
            self._run.loop.post(partial(self._rename_in_table, written, found[0]))

    def _rename_in_table(self, written: WrittenFile, path: str) -> None:
        if self._run.files.get(written.path) is written:
            self._run.files.forget(written.path)
        written.path, written.missing_since = path, 0.0
        self._run.files.adopt(written)


class _Listing:
    """The symlinks in a folder."""

    def __init__(self, folder: str) -> None:
        self.entries = 0
        self._by_text: dict[str, list[str]] = {}
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                self.entries += 1
                with contextlib.suppress(OSError):
                    if entry.is_symlink() and not entry.name.startswith(SPARE_PREFIX):
                        self._by_text.setdefault(os.readlink(entry.path), []).append(entry.path)

    def links_to(self, file: Spilled) -> list[str]:
        return self._by_text.get(file.target, [])
