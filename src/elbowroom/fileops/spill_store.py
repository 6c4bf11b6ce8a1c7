"""Where spilled files live: one store for each supervisor in each spill folder; see docs/internals/formats.md."""

import contextlib
import errno
import json
import os
import re
import stat
import time
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeGuard

from elbowroom.errors import ElbowroomError, UsageError
from elbowroom.fileops.bucket import UploadCache, is_bucket
from elbowroom.fileops.companions import JOURNAL_SUFFIXES, database_of
from elbowroom.fileops.copying import sync_path
from elbowroom.fileops.manifest import MANIFEST, BucketManifest, Manifest
from elbowroom.fileops.swap import NO_ROOM, SPARE_PREFIX, spare_name
from elbowroom.libc import born_ns
from elbowroom.limits.mounts import bare_mount_point, mount_of, read_mounts
from elbowroom.limits.platform import detect_platform, short_lived

FORMAT = 1
PREFIX = "elbowroom-"
INTERMEDIATE_SUFFIX = ".via"

_SHORT_NAMES_BYTES = 21
_FIELD_TYPES = {"origin": str, "links": list, "whole": bool, "carried": bool, "folder_inode": int, "born_ns": int}
_ATTRIBUTES = {name: name for name in _FIELD_TYPES} | {"carried": "link_may_be_copied"}  # of `Spilled`, by stored name
_TEMPORARY_MARK = re.compile(
    r"\.(incomplete|partial|part|te?mp|(cr)?download)(?=$|[._-])|[_-](incomplete|te?mp)(?=$|\.)|^\.?tmp[._-]?|~$", re.I
)
_STORE_NAME = re.compile(PREFIX + r"[0-9a-f]{6,8}(-\d+)?-[0-9a-f]{4}")


@dataclass(eq=False)
class Spilled:
    """One file in a store."""

    store: "Store"
    target: str
    origin: str  # the name that it had last
    links: list[str] = field(default_factory=list)  # the symlinks that are known to lead to it
    whole: bool = False  # recorded before any link is made, so a target without it is an unfinished copy
    link_may_be_copied: bool = False  # to a place that nobody knows of, so the target is never deleted
    folder_inode: int = 0  # of the folder that it left, by which a renamed folder is told from a copy of it
    born_ns: int = 0  # of the original, by which it is known if it turns out never to have left
    mode: int | None = None  # the original's, in a bucket, which keeps none
    copied_mtime_ns: int | None = None  # the target's, when this process copied it home

    @cached_property
    def spare(self) -> str:
        """Its temporary name beside a link. Always the same, so that what a kill left behind can be found."""
        return f"{SPARE_PREFIX}{zlib.crc32(os.fsencode(self.target)):08x}"

    @property
    def intermediate_name(self) -> str:
        """The name of its intermediate link, if it needs one. It identifies a link to that, even once that is gone."""
        return self.spare + INTERMEDIATE_SUFFIX

    @property
    def size_bytes(self) -> int:
        try:
            return os.stat(self.target).st_size
        except OSError:
            return 0

    def journal(self) -> str | None:
        """What a database that was opened through its link, outside elbowroom, has left beside the target."""
        for path in (self.target + suffix for suffix in JOURNAL_SUFFIXES):
            if os.path.isfile(path) and not os.path.islink(path) and os.path.getsize(path):
                return None if path in self.store.files else path
        return None

    def block_journal(self, journal: str) -> None:
        """Puts a symlink where SQLite outside elbowroom would look for `journal`, which the job has made at home.

        A database can be moved unawares while it is still empty. SQLite refuses a journal that is a symlink, whereas
        it would take a missing one to mean that a transaction which a kill cut short was complete.
        """
        with contextlib.suppress(OSError):
            os.symlink(journal, self.target + journal.removeprefix(database_of(journal)))

    def _is_meant_by(self, link_text: str) -> bool:
        return link_text == self.target or os.path.basename(link_text) == self.intermediate_name

    def is_linked_from(self, path: str) -> bool:
        try:
            return self._is_meant_by(os.readlink(path))
        except OSError:
            return False

    def live_links(self) -> list[str]:
        return [link for link in dict.fromkeys([*self.links, self.origin]) if self.is_linked_from(link)]

    def has_left(self, path: str) -> bool:
        """Whether the link is certainly not at `path`, as opposed to out of reach for the moment."""
        try:
            return not self._is_meant_by(os.readlink(path))
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL)


class Store:
    """A folder of targets with their manifest. It is locked while open, which keeps `restore` from a live run's."""

    def __init__(self, path: str, *, may_create: bool) -> None:
        self.path = path
        self.folder = os.path.dirname(path)  # the spill folder
        self.is_bucket = is_bucket(path)
        self.upload_cache: UploadCache | None = None  # where a bucket's files wait before it has them
        self.files: dict[str, Spilled] = {}  # by target
        self.is_damaged = False  # its manifest is, so nothing in it is deleted
        self.manifest = (BucketManifest if self.is_bucket else Manifest)(path, may_create=may_create)
        self._subfolders: dict[str, tuple[str, set[str]]] = {}  # by home folder: its subfolder here, and the names used
        self._subfolder_count = 0

    @classmethod
    def create(cls, spill_folder: str, run_id: str, *, sync: bool = True) -> "Store":
        path = os.path.join(os.path.realpath(spill_folder), f"{PREFIX}{run_id}-{os.urandom(2).hex()}")
        os.mkdir(path, 0o711)
        try:
            store = cls(path, may_create=True)
        except OSError:
            os.rmdir(path)
            raise
        try:
            store._append({"format": FORMAT, "run": run_id, "path": path, "t": round(time.time())})
            store.manifest.flush()
            if sync:
                sync_path(os.path.dirname(path))
        except OSError:
            store.close()
            raise
        return store

    @classmethod
    def open(cls, path: str) -> "Store":
        """Reads a store. Raises ElbowroomError while it is in use, and OSError when it is not there.

        A lost manifest is begun anew.
        """
        store = cls(path, may_create=is_store(path))
        try:
            store._load()
        except BaseException:
            store.manifest.close()
            raise
        return store

    def _load(self) -> None:
        header, *entries = [_parse(line) for line in self.manifest.read().split(b"\n") if line.strip()] or [{}]
        version = header.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise ElbowroomError(f"{self.path} was written by a newer elbowroom; upgrade to restore it")
        self.is_damaged = version != FORMAT
        begun = set()
        for entry in entries if version else [header, *entries]:
            if not _is_sound(entry):
                self.is_damaged = True
                continue
            target = os.path.join(self.path, entry["target"])
            if entry.get("whole") is False:
                begun.add(target)
            if entry.get("gone"):
                self.files.pop(target, None)
            else:
                fields = {attribute: entry[name] for name, attribute in _ATTRIBUTES.items()}
                self.files[target] = Spilled(self, target, mode=entry.get("mode"), **fields)
        self.is_damaged |= any(not os.path.lexists(target) for target in self.files.keys() - begun)  # a garbled name
        if self.is_damaged:  # the lost line may have said that a copy was finished, or that its link was copied
            for file in self.files.values():
                file.whole = file.link_may_be_copied = True

    def is_intact(self) -> bool:
        """False once someone has deleted it, as a purge of scratch space does."""
        try:
            return self.manifest.is_there()
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def _append(self, *records: dict[str, Any], durable: bool = False) -> None:
        self.manifest.append(b"".join(json.dumps(record).encode() + b"\n" for record in records), durable=durable)

    def admits_link_of(self, most_bytes: int) -> bool:
        """Whether its path leaves room for a subfolder and a name, in a link of that length."""
        return len(os.fsencode(self.path)) + _SHORT_NAMES_BYTES <= most_bytes

    def begin(self, path: str, most_bytes: int | None = None) -> Spilled:
        return self.begin_all([path], most_bytes)[0]

    def begin_all(self, paths: list[str], most_bytes: int | None = None) -> list[Spilled]:
        """Chooses a target for each path, with much the same base name. No target is ever used twice.

        For targets of at most `most_bytes`, the subfolder has a short name, and a long base name loses its beginning.
        """
        files = []
        inodes: dict[str, int] = {}
        for path in paths:
            folder, name = os.path.dirname(path), _lasting_name(path)
            label = _lasting_name(folder)[:40]
            if most_bytes:
                room_bytes = most_bytes - len(os.fsencode(self.path)) - len("/1000000-shm/")
                label, name = "shm", _lasting_name(os.fsdecode(os.fsencode(name)[-room_bytes:]))
            subfolder, names = self._subfolders.get(folder, ("", {name}))
            # A job that resolves links can change the subfolder, and a filesystem may take `A.pt` for `a.pt`.
            is_there = folder in inodes or os.path.isdir(subfolder)
            if name in names or not is_there or os.path.lexists(os.path.join(subfolder, name)):
                subfolder, names = self._subfolders[folder] = (self._new_subfolder(folder, label), set())
            names.add(name)
            inodes[folder] = inodes.get(folder) or os.stat(folder).st_ino
            target = os.path.join(subfolder, name)
            files.append(Spilled(self, target, path, [path], folder_inode=inodes[folder], born_ns=born_ns(path)))
        self._append(*map(self._entry, files))
        self.files.update((file.target, file) for file in files)
        return files

    def _new_subfolder(self, folder: str, label: str) -> str:
        self._subfolder_count += 1
        subfolder = os.path.join(self.path, f"{self._subfolder_count}-{label}")
        os.mkdir(subfolder, 0o700)
        with contextlib.suppress(OSError):
            _admit_as(folder, subfolder)
        return subfolder

    def sync_names(self, files: list[Spilled]) -> None:
        for folder in {self.path, *(os.path.dirname(file.target) for file in files)}:
            sync_path(folder)

    def note(self, file: Spilled, *, durable: bool = False) -> None:
        self._append(self._entry(file), durable=durable)

    def note_whole(self, files: list[Spilled]) -> None:
        """Records durably that the copies are whole, once they and their names are synced."""
        for file in files:
            file.whole = True
        self._append(*map(self._entry, files), durable=True)

    def _entry(self, file: Spilled) -> dict[str, Any]:
        mode = {} if file.mode is None else {"mode": file.mode}
        fields = {name: getattr(file, attribute) for name, attribute in _ATTRIBUTES.items()}
        return {"target": _within_store(file), **fields, **mode}

    def discard(self, file: Spilled) -> None:
        """Deletes the target."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file.target)
        for blocker in filter(os.path.islink, (file.target + suffix for suffix in JOURNAL_SUFFIXES)):
            if blocker not in self.files:
                os.unlink(blocker)
        self.forget(file)

    def forget(self, file: Spilled) -> None:
        """Strikes a file from the manifest. Whatever has the target's name is no longer ours."""
        self.files.pop(file.target, None)
        with contextlib.suppress(OSError):
            self._append({"target": _within_store(file), "gone": True})

    def unlisted(self) -> list[str]:
        """What lies beside the targets: a job that resolves a link may write there."""
        paths = [os.path.join(top, name) for top, _, names in os.walk(self.path) for name in names]
        paths = [path for path in paths if not (path.endswith(JOURNAL_SUFFIXES) and os.path.islink(path))]
        ours = {os.path.join(self.path, MANIFEST), *self.files}
        passing = (SPARE_PREFIX, ".nfs", ".fuse_hidden")
        return sorted(path for path in paths if path not in ours and not os.path.basename(path).startswith(passing))

    def close(self) -> None:
        """Removes the store if nothing is left in it."""
        self.manifest.close()
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self.path)) - {MANIFEST}:
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.join(self.path, name))
            if os.listdir(self.path) == [MANIFEST]:
                os.unlink(os.path.join(self.path, MANIFEST))
                os.rmdir(self.path)


def _within_store(file: Spilled) -> str:
    return os.sep.join(file.target.split(os.sep)[-2:])


def _lasting_name(path: str) -> str:
    """The base name without the marks of a temporary file.

    A target keeps its name when the job finishes the file and renames it, and people clear away `*.incomplete`.
    """
    name = _TEMPORARY_MARK.sub("", os.path.basename(path))
    return name if name.strip(".") else "file"


def check_spill_folder(folder: str) -> None:
    """Makes it if need be, and tries it. Raises UsageError; one that is merely full may have room later."""
    probe = os.path.join(folder, spare_name(".probe"))
    if "\0" in folder:
        raise UsageError(f"the spill folder {folder!r} has a null character in its name")
    if point := bare_mount_point(folder):
        raise UsageError(f"the spill folder {folder} belongs on {point}, which is not mounted; mount it first")
    try:
        os.makedirs(folder, exist_ok=True)
        os.mkdir(probe, 0o700)
        os.rmdir(probe)
    except OSError as error:
        if error.errno not in NO_ROOM or not os.path.isdir(folder):
            reason = "it is not a folder" if error.errno == errno.EEXIST else error.strerror
            raise UsageError(f"cannot write to the spill folder {folder}: {reason}") from None


def why_short_lived(folder: str, platform: str | None = None) -> str | None:
    """Why what is spilled to a folder may not outlast the job, the session or the machine."""
    real_path = os.path.realpath(folder)
    return short_lived(real_path, mount_of(real_path, read_mounts()), platform or detect_platform())


def store_of(target: str) -> str | None:
    """The store that a symlink's text leads into, going by the names alone."""
    path = os.path.dirname(os.path.dirname(target))
    return path if os.path.isabs(target) and _STORE_NAME.fullmatch(os.path.basename(path)) else None


def is_store(path: str) -> bool:
    """Whether a folder is a store. One that has lost its manifest is known by the exact form of its name."""
    name = os.path.basename(path)
    if _STORE_NAME.fullmatch(name):
        return os.path.isdir(path)
    return name.startswith(PREFIX) and os.path.isfile(os.path.join(path, MANIFEST))


def _parse(line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return {}


def _is_sound(entry: dict[str, Any]) -> bool:
    """Whether a manifest line can be trusted. A damaged one must never lead to a file outside the store."""
    target = entry.get("target")
    if not _is_path(target) or len(parts := target.split("/")) != 2 or {"", ".", ".."} & set(parts):
        return False
    if entry.get("gone") is True:
        return True
    mode = entry.get("mode", 0)
    if not isinstance(mode, int) or not 0 <= mode <= 0o7777:
        return False
    if not all(isinstance(entry.get(name), kind) for name, kind in _FIELD_TYPES.items()):
        return False
    return all(_is_path(path) and os.path.isabs(path) for path in (entry["origin"], *entry["links"]))


def _is_path(value: object) -> TypeGuard[str]:
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeError:
        return False


def _admit_as(folder: str, subfolder: str) -> None:
    """Lets in those who could reach the file at home, and nobody else."""
    group = os.stat(folder).st_gid
    others = members = True
    while True:
        status = os.stat(folder)
        others &= bool(status.st_mode & stat.S_IXOTH)
        members &= bool(status.st_mode & (stat.S_IXGRP if status.st_gid == group else stat.S_IXOTH))
        if folder == (folder := os.path.dirname(folder)):
            break
    try:
        os.chown(subfolder, -1, group)
    except PermissionError:  # it keeps a group of ours, whose members are like anyone else at home
        members = others
    os.chmod(subfolder, 0o700 | (stat.S_IXGRP if members else 0) | (stat.S_IXOTH if others else 0))
