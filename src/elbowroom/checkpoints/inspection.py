"""Says whether one save is whole, broken or unknown, from what is on the disk. It never unpickles."""

import contextlib
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from elbowroom.checkpoints import formats, layouts, words
from elbowroom.checkpoints.formats import Progress, Reading
from elbowroom.checkpoints.layouts import Layout, matches, matches_any
from elbowroom.checkpoints.names import may_hold_state, read_name
from elbowroom.checkpoints.peeking import PeekedFile, start_of
from elbowroom.checkpoints.streams import pickled_values
from elbowroom.text import counted

State = Literal["whole", "thinned", "broken", "unknown"]

_TOLD_FAULTS = 3
_INDEX_BYTES = 64 << 20
_NEVER_EMPTY = (*(words.TENSOR_SUFFIXES - {".distcp"}), ".bin", ".pkl", ".npz", ".h5", ".json", "metadata")
_ONE_OF_MANY = re.compile(r"\d+-of-(\d+)|world_size_(\d+)_rank_\d+")
_ANY_INDEX = "|".join(pattern for pattern, _ in layouts.INDEXES)
_MAY_HAVE_GAPS = ("hdf5",)
_NOTE_BYTES = 4096
_ZEROS_BECOME_HOLES = ("zfs",)
_MOST_OPTIMIZER_PER_MODEL = 64  # in bytes; Adam with master weights has 6 for each of a bfloat16 model


@dataclass(frozen=True)
class Inspection:
    """The state of one save, and what could be thinned from it."""

    state: State  # each but "unknown" is proved
    reason: str = ""  # why it is not whole
    layout: Layout | None = None
    optimizer_files: tuple[str, ...] = ()  # what may be deleted with the model proved to stay
    is_suspect: bool = False  # unknown, and something points to damage
    is_self_contained: bool = False  # whole by its own contents, whatever the other saves of its series hold

    @property
    def is_sound(self) -> bool:
        return self.state in ("whole", "thinned")

    @property
    def seems_broken(self) -> bool:
        return self.state == "broken" or self.is_suspect

    @property
    def may_resume(self) -> bool:
        return self.state != "thinned" and not self.seems_broken


class _File(NamedTuple):
    """One file of a save, as it was read."""

    name: str  # within the save
    path: str
    size: int
    reading: Reading


class _Fault(NamedTuple):
    """One thing that is wrong with a save."""

    text: str
    is_proven: bool = True
    absent: str | None = None  # a missing file, or one of the shards that it belongs with


def inspect_save(
    roots: Sequence[str], *, verify: Progress | None = None, watched_since: float = math.inf, was_watched: bool = False
) -> Inspection:
    """`roots` are the files or folders of one save. With `verify`, every CRC is read too. Raises no OSError.

    Zeros in a file from after `watched_since` are what the job wrote: no power cut came between, and a loss was seen.
    `was_watched` says that a run saw it written to its end, which is the only proof for a format that has none.
    """
    root, is_folder = roots[0], os.path.isdir(roots[0])
    paths, faults = _list_save(roots)
    files = [_File(name, path, *_examine(name, path, verify, watched_since)) for name, path in paths]
    names = {file.name for file in files}
    pickled = files[0].reading.pickled if files else b""
    layout = layouts.layout_of(os.path.basename(root), names if is_folder else None, pickled)

    faults += _damaged_files(files, layout, is_folder=is_folder)
    if matches(layouts.UNFINISHED_NAMES, os.path.basename(root)):
        faults.append(_Fault("it still has its temporary name"))
    elif is_folder and not faults:
        faults += _nothing_saved(names)
    if is_folder or len(roots) > 1:  # one shard that is asked about alone says nothing of the others
        faults += _missing_from_indexes(files, names) or _missing_shards(names)
        faults += _short_shards(files)
    if layout:
        faults += _missing_marks(layout, names)
        faults += _ahead_of_tracker(layout, root, files)

    found = _conclude(root, files, layout, faults, is_proven=was_watched or _is_checked(files, layout))
    is_one_piece = not is_folder and len(files) == 1 and files[0].reading.format in formats.SELF_CONTAINED
    return replace(found, is_self_contained=True) if is_one_piece and found.state == "whole" else found


def _conclude(
    root: str, files: list[_File], layout: Layout | None, faults: list[_Fault], *, is_proven: bool
) -> Inspection:
    """The state that the faults add up to. `is_proven` says that a cut would have been among them."""
    optimizer = layout.optimizer if layout and _has_model_apart(layout, files) else ""
    grave = [fault for fault in faults if not _is_from_thinning(fault, optimizer)]
    if any(fault.is_proven for fault in grave):
        return Inspection("broken", _told(grave), layout)
    if grave:
        return Inspection("unknown", _told(grave), layout, is_suspect=True)

    optimizer_files = tuple(file.path for file in files if matches(optimizer, file.name))
    has_lost_all = layout and optimizer and not optimizer_files and _had_optimizer(layout, root, files)
    if faults or has_lost_all:
        reason = "some of its optimizer state is gone" if optimizer_files else "its optimizer state is gone"
        if is_proven:
            return Inspection("thinned", reason, layout, optimizer_files)
        return Inspection("unknown", reason, layout, is_suspect=True)
    if is_proven:
        return Inspection("whole", "", layout, optimizer_files)
    return Inspection("unknown", "its format has no end that could be checked", layout)


def _is_from_thinning(fault: _Fault, optimizer: str) -> bool:
    return fault.absent is not None and matches_any(optimizer, (fault.absent, fault.absent + "/"))


def is_ours(name: str) -> bool:
    """Whether a name is temporary, or that of an earlier release's copy of a file. Neither is part of a save."""
    return name.startswith(".") and ".elbowroom-" in name


def _is_needed(name: str, layout: Layout | None) -> bool:
    """Whether a loader reads this file of a folder. Damage to a log or to results beside the model proves nothing."""
    if layout and (matches(layout.optimizer, name) or any(matches(pattern, name) for _, pattern in layout.needs)):
        return True
    base = posixpath.basename(name)
    return matches(layouts.ORBAX_STORE, name) or (may_hold_state(base) and read_name(base).says_state)


def _is_checked(files: list[_File], layout: Layout | None) -> bool:
    """Whether the files that may hold its state are of formats that would have shown a cut."""
    unchecked = [file for file in files if not file.reading.format]
    unchecked = [file for file in unchecked if file.size > _NOTE_BYTES or _is_needed(file.name, layout)]
    if layout and layout.name != "orbax":  # the rest is a tokenizer or the like
        unchecked = [file for file in unchecked if may_hold_state(posixpath.basename(file.name))]
    is_little = sum(file.size for file in unchecked) * 10 < sum(file.size for file in files)
    has_state = any(file.size > 1 << 16 and _is_needed(file.name, layout) for file in unchecked)
    return is_little and not has_state and any(file.reading.format not in (None, "json") for file in files)


def _has_model_apart(layout: Layout, files: list[_File]) -> bool:
    """Whether it has its weights outside of the files that are named for the optimizer."""
    optimizer_bytes = model_bytes = 0
    for file in files:
        if matches(layouts.WEIGHTS_ARE_IN_OPTIMIZER, file.name):
            return False
        if matches(layout.optimizer, file.name):
            if file.name.endswith("/_METADATA") and layouts.TREE_WITH_WEIGHTS.search(start_of(file.path, _INDEX_BYTES)):
                return False
            optimizer_bytes += file.size
        elif matches(layout.model, file.name):
            model_bytes += file.size
    return model_bytes * _MOST_OPTIMIZER_PER_MODEL > optimizer_bytes


def _list_save(roots: Sequence[str]) -> tuple[list[tuple[str, str]], list[_Fault]]:
    """The name within the save and the path of each file, and the folders that cannot be read."""
    paths: list[tuple[str, str]] = []
    faults: list[_Fault] = []
    for root in roots:
        if os.path.isdir(root):
            _list_folder(root, "", paths, faults)
        else:
            paths.append((os.path.basename(root), root))
    return paths, faults


def _list_folder(folder: str, prefix: str, paths: list[tuple[str, str]], faults: list[_Fault]) -> None:
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if is_ours(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                _list_folder(entry.path, f"{prefix}{entry.name}/", paths, faults)
            elif entry.is_file(follow_symlinks=False) or (entry.is_symlink() and not os.path.isdir(entry.path)):
                paths.append((prefix + entry.name, entry.path))
    except OSError as error:
        faults.append(_Fault(f"{prefix or 'it'} cannot be read ({error.strerror})", is_proven=False))


def _examine(name: str, path: str, verify: Progress | None, watched_since: float) -> tuple[int, Reading]:
    """The size of a file, and what its structure, its holes and its CRCs show."""
    try:
        with PeekedFile(path) as file:
            reading = formats.read_structure(file, name)
            if reading.damage == formats.ZEROS and file.written_at >= watched_since:
                reading = Reading(None)
            if not file.size and name.lower().endswith(_NEVER_EMPTY):
                reading = Reading(None, "is empty")
            if not reading.damage and reading.format not in _MAY_HAVE_GAPS:
                reading = _with_data_checked(file, path, reading, verify)
            return file.size, reading
    except OSError as error:
        return 0, Reading(None, _why_unreadable(path, error), is_proven=False)


def _with_data_checked(file: PeekedFile, path: str, reading: Reading, verify: Progress | None) -> Reading:
    has_holes = file.has_holes()
    if reading.format in ("zip", "torch") and (verify or has_holes):
        return reading._replace(damage=formats.crc_damage(file, verify))
    if has_holes and not _makes_holes(path):
        # With no CRC to ask, the holes could also be zeros that a sparse copy left out.
        return reading._replace(damage="has unwritten holes", is_proven=False)
    return reading


def _why_unreadable(path: str, error: OSError) -> str:
    if not isinstance(error, FileNotFoundError):
        return f"cannot be read ({error.strerror})"
    with contextlib.suppress(OSError):
        return f"links to {os.readlink(path)}, which is missing"
    return "is missing"


def _makes_holes(path: str) -> bool:
    from elbowroom.limits.mounts import mount_of, read_mounts

    return mount_of(os.path.realpath(path), read_mounts()).fstype in _ZEROS_BECOME_HOLES


def _damaged_files(files: list[_File], layout: Layout | None, *, is_folder: bool) -> Iterator[_Fault]:
    for file in files:
        if file.reading.damage:
            is_needed = not is_folder or _is_needed(file.name, layout)
            yield _Fault(f"{file.name} {file.reading.damage}", file.reading.is_proven and is_needed)


def _nothing_saved(names: set[str]) -> Iterator[_Fault]:
    if not names:
        yield _Fault("it is empty")
    elif all(posixpath.basename(name).startswith(".tmp") for name in names):
        yield _Fault("it holds only temporary files")


def _missing_from_indexes(files: list[_File], names: set[str]) -> list[_Fault]:
    """The files that an index lists and the save lacks."""
    listed = {piece for file in files if matches(_ANY_INDEX, file.name) for piece in _listed_in(file)}
    missing = sorted(listed - names - {name.partition("/")[0] for name in names})
    # transformers leaves the index of an earlier, sharded save beside a model that it saves as one file.
    is_proven = names.isdisjoint(("model.safetensors", "pytorch_model.bin"))
    return [_Fault(f"{name} is missing", is_proven, absent=name) for name in missing]


def _listed_in(index: _File) -> Iterator[str]:
    for pattern, entry in layouts.INDEXES:
        if matches(pattern, index.name):
            for piece in set(entry.findall(start_of(index.path, _INDEX_BYTES))):
                yield posixpath.join(posixpath.dirname(index.name), os.fsdecode(piece))


def _missing_shards(names: set[str]) -> Iterator[_Fault]:
    """The sets of shards that have fewer files than their names count."""
    shards: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name in sorted(name for name in names if "-of-" in name or "world_size" in name):
        if match := _ONE_OF_MANY.search(name):
            shards[f"{name[: match.start()]}*{name[match.end() :]}", int(match[1] or match[2])].append(name)
    for (pattern, total), present in shards.items():
        if len(present) < total:
            yield _Fault(f"{pattern} has {len(present)} of {counted(total, 'shard')}", absent=present[0])


def _short_shards(files: list[_File]) -> Iterator[_Fault]:
    """The .distcp shards that are shorter than `.metadata` says. Nothing else shows a cut between two archives."""
    sizes = {file.name: file.size for file in files}
    for index in (file for file in files if matches(".metadata|*/.metadata", file.name)):
        values = list(pickled_values(start_of(index.path, _INDEX_BYTES)))
        for at in (at for at, value in enumerate(values) if value == "relative_path"):
            match values[at + 1 : at + 6]:
                case [str(shard), "offset", int(offset), "length", int(length)]:
                    name = posixpath.join(posixpath.dirname(index.name), shard)
                    if sizes.get(name, math.inf) < offset + length:
                        yield _Fault(f"{name} {formats.CUT_SHORT}")


def _missing_marks(layout: Layout, names: set[str]) -> Iterator[_Fault]:
    """What the framework writes into every whole save, and this one lacks."""
    kept = [name for name in names if not matches(layout.optimizer, name)]
    has_optimizer = len(kept) < len(names)
    # A model that was only exported under the name of a save lacks the trainer's marks too, and loads.
    may_be_export = bool(layout.picker) and not has_optimizer and matches_any(layout.model, kept)
    for label, pattern in layout.needs:
        if not matches_any(pattern, kept):
            yield _Fault(f"{label} is missing", is_proven=not may_be_export)
    if not has_optimizer and matches_any(layouts.WEIGHTS_ARE_IN_OPTIMIZER, names):
        is_gathered = matches_any("*.safetensors|*model*.bin", names)
        yield _Fault("the ZeRO shards, which hold its weights, are missing", is_proven=not is_gathered)


def _ahead_of_tracker(layout: Layout, root: str, files: list[_File]) -> Iterator[_Fault]:
    number, finished = _last_number(os.path.basename(root)), _tracked_number(layout, root)
    if number is None or finished is None or number <= finished:
        return
    with contextlib.suppress(OSError):
        # A tracker that is newer than the save was set back by hand, or by a run that resumed from further back.
        tracked_at = os.stat(os.path.join(os.path.dirname(root), layout.tracker)).st_mtime_ns
        if any(os.stat(file.path).st_mtime_ns >= tracked_at for file in files):
            yield _Fault(f"it was never finished: {layout.tracker} still says {finished}", is_proven=False)


def _had_optimizer(layout: Layout, root: str, files: list[_File]) -> bool:
    """Whether a save with no optimizer state once had some."""
    parent = os.path.dirname(root)
    if layout.had_optimizer:
        if matches_any(layout.had_optimizer, (file.name for file in files)):
            return True
        beside = [glob.removeprefix("../") for glob in layout.had_optimizer.split("|") if glob.startswith("../")]
        return any(os.path.exists(os.path.join(parent, name)) for name in beside)
    finished = _tracked_number(layout, root)
    if finished is None:
        return False
    # Nothing in the save itself tells, but the newest is never thinned.
    newest, _ = _list_save([os.path.join(parent, layout.tracked.format(finished))])
    return matches_any(layout.optimizer, (name for name, _ in newest))


def _tracked_number(layout: Layout, root: str) -> int | None:
    if not layout.tracker:
        return None
    return _last_number(start_of(os.path.join(os.path.dirname(root), layout.tracker), 256).decode(errors="replace"))


def _last_number(text: str) -> int | None:
    match = re.search(r"([0-9]+)\s*$", text)
    return int(match[1]) if match else None


def _told(faults: list[_Fault]) -> str:
    texts = list(dict.fromkeys(fault.text for fault in faults))
    more = f", and {len(texts) - _TOLD_FAULTS:,} more" if texts[_TOLD_FAULTS:] else ""
    return ", ".join(texts[:_TOLD_FAULTS]) + more
