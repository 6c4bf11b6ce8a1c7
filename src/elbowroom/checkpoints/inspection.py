"""Says whether one save is whole, broken or unknown, from what is on the disk. It never unpickles."""

import contextlib
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from elbowroom.checkpoints import formats, layouts, words
from elbowroom.checkpoints.formats import Progress, Reading
from elbowroom.checkpoints.layouts import Layout, matches
from elbowroom.checkpoints.names import may_hold_state, read_name
from elbowroom.checkpoints.peeking import opened, start_of
from elbowroom.checkpoints.streams import pickled_values
from elbowroom.text import counted

State = Literal["whole", "thinned", "broken", "unknown"]

_TOLD_FAULTS = 3
_INDEX_BYTES = 64 << 20
_NEVER_EMPTY = (*(words.TENSOR_SUFFIXES - {".distcp"}), ".bin", ".pkl", ".npz", ".h5", ".json", "metadata")
_ONE_OF_MANY = re.compile(r"\d+-of-(\d+)|world_size_(\d+)_rank_\d+")
_MAY_HAVE_GAPS = ("hdf5",)
_NOTE_BYTES = 4096
_ZEROS_BECOME_HOLES = ("zfs",)
_MOST_OPTIMIZER_PER_MODEL = 64  # in bytes; Adam with master weights has 6 for each of a bfloat16 model


@dataclass(frozen=True)
class Inspection:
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
    name: str  # within the save
    path: str
    size: int = 0
    reading: Reading = Reading(None)


class _Fault(NamedTuple):
    name: str
    text: str
    is_proven: bool = True
    is_absence: bool = False


def inspect_save(
    roots: Sequence[str], *, verify: Progress | None = None, watched_since: float = math.inf, was_watched: bool = False
) -> Inspection:
    """`roots` are the files or folders of one save. With `verify`, every CRC is read too. Raises no OSError.

    Zeros in a file from after `watched_since` are what the job wrote: no power cut came between, and a loss was seen.
    `was_watched` says that a run saw it written to its end, which is the only proof for a format that has none.
    """
    save_name = os.path.basename(roots[0])
    is_folder = os.path.isdir(roots[0])
    files: list[_File] = []
    faults: list[_Fault] = []
    for root in roots:
        if os.path.isdir(root):
            _list(root, "", files, faults)
        else:
            files.append(_File(os.path.basename(root), root))
    files = [_examine(file, verify, watched_since) for file in files]
    names = {file.name for file in files}
    layout = layouts.layout_of(save_name, names if is_folder else None, files[0].reading.pickled if files else b"")
    for name, _, _, reading in files:
        if reading.damage:
            is_needed = not is_folder or _is_needed(name, layout)
            faults.append(_Fault(name, f"{name} {reading.damage}", reading.is_proven and is_needed))
    if matches(layouts.UNFINISHED_NAMES, save_name):
        faults.append(_Fault("", "it still has its temporary name"))
    elif is_folder and not faults and all(posixpath.basename(name).startswith(".tmp") for name in names):
        faults.append(_Fault("", "it holds only temporary files" if names else "it is empty"))
    if is_folder or len(roots) > 1:  # one shard that is asked about alone says nothing of the others
        faults += [*_missing_pieces(files, names), *_short_shards(files)]
    if layout:
        faults += _missing_marks(layout, roots[0], files, names)

    optimizer = layout.optimizer if layout and _has_model_apart(layout, files) else ""
    own_files = tuple(file.path for file in files if matches(optimizer, file.name))
    if grave := [fault for fault in faults if not (fault.is_absence and _is_in(optimizer, fault.name))]:
        is_proven = any(fault.is_proven for fault in grave)
        return Inspection("broken" if is_proven else "unknown", _told(grave), layout, is_suspect=not is_proven)
    is_proven = was_watched or _is_checked(files, layout)
    if faults or (layout and optimizer and not own_files and _had_optimizer(layout, roots[0], names)):
        reason = f"{'some of ' if own_files else ''}its optimizer state is gone"
        if not is_proven:
            return Inspection("unknown", reason, layout, is_suspect=True)
        return Inspection("thinned", reason, layout, own_files)
    if not is_proven:
        return Inspection("unknown", "its format has no end that could be checked", layout)
    is_one_piece = not is_folder and len(files) == 1 and files[0].reading.format in formats.SELF_CONTAINED
    return Inspection("whole", "", layout, own_files, is_self_contained=is_one_piece)


def is_ours(name: str) -> bool:
    """A temporary name, or a copy that an earlier release kept of an overwritten file. Neither is part of a save."""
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
    own = [file for file in files if matches(layout.optimizer, file.name)]
    if any(matches(layouts.WEIGHTS_ARE_IN_OPTIMIZER, file.name) for file in files):
        return False
    trees = (start_of(file.path, _INDEX_BYTES) for file in own if file.name.endswith("/_METADATA"))
    if any(map(layouts.TREE_WITH_WEIGHTS.search, trees)):
        return False
    model_bytes = sum(file.size for file in files if file not in own and matches(layout.model, file.name))
    return model_bytes * _MOST_OPTIMIZER_PER_MODEL > sum(file.size for file in own)


def _list(folder: str, prefix: str, files: list[_File], faults: list[_Fault]) -> None:
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if is_ours(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                _list(entry.path, f"{prefix}{entry.name}/", files, faults)
            elif entry.is_file(follow_symlinks=False) or (entry.is_symlink() and not os.path.isdir(entry.path)):
                files.append(_File(prefix + entry.name, entry.path))
    except OSError as error:
        faults.append(_Fault(prefix, f"{prefix or 'it'} cannot be read ({error.strerror})", is_proven=False))


def _examine(found: _File, verify: Progress | None, watched_since: float) -> _File:
    try:
        with opened(found.path) as (file, size):
            reading = formats.read_structure(file, size, found.name)
            if reading.damage == formats.ZEROS and os.fstat(file.fileno()).st_mtime >= watched_since:
                reading = Reading(None)
            if not size and found.name.lower().endswith(_NEVER_EMPTY):
                reading = Reading(None, "is empty")
            if not reading.damage and reading.format not in _MAY_HAVE_GAPS:
                has_holes = formats.has_holes(file, size)
                if reading.format in ("zip", "torch") and (verify or has_holes):
                    reading = reading._replace(damage=formats.crc_damage(file, verify or (lambda count: None)))
                elif has_holes and not _makes_holes(found.path):
                    # With no CRC to ask, they could also be zeros that a sparse copy left out.
                    reading = reading._replace(damage="has unwritten holes", is_proven=False)
            return found._replace(size=size, reading=reading)
    except OSError as error:
        damage = f"cannot be read ({error.strerror})"
        if isinstance(error, FileNotFoundError):
            damage = "is missing"
            with contextlib.suppress(OSError):
                damage = f"links to {os.readlink(found.path)}, which is missing"
        return found._replace(reading=Reading(None, damage, is_proven=False))


def _makes_holes(path: str) -> bool:
    from elbowroom.limits.mounts import mount_of, read_mounts

    return mount_of(os.path.realpath(path), read_mounts()).fstype in _ZEROS_BECOME_HOLES


def _missing_pieces(files: list[_File], names: set[str]) -> Iterator[_Fault]:
    """Those that an index lists, or else that the names of the others count."""
    listed: set[str] = set()
    for name, path, _, _ in files:
        for pattern, entry in layouts.INDEXES:
            if matches(pattern, name):
                found = set(entry.findall(start_of(path, _INDEX_BYTES)))
                listed |= {posixpath.join(posixpath.dirname(name), os.fsdecode(piece)) for piece in found}
    if missing := sorted(listed - names - {name.partition("/")[0] for name in names}):
        # transformers leaves the index of an earlier, sharded save beside a model that it saves as one file.
        is_proven = names.isdisjoint(("model.safetensors", "pytorch_model.bin"))
        yield from (_Fault(name, f"{name} is missing", is_proven, is_absence=True) for name in missing)
        return
    shards: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name in sorted(names):
        if ("-of-" in name or "world_size" in name) and (match := _ONE_OF_MANY.search(name)):
            shards[f"{name[: match.start()]}*{name[match.end() :]}", int(match[1] or match[2])].append(name)
    for (pattern, total), present in shards.items():
        if len(present) < total:
            yield _Fault(present[0], f"{pattern} has {len(present)} of {counted(total, 'shard')}", is_absence=True)


def _short_shards(files: list[_File]) -> Iterator[_Fault]:
    """A .distcp shard is one archive after another, so only `.metadata` shows a cut between two."""
    sizes = {file.name: file.size for file in files}
    for index in (file for file in files if posixpath.basename(file.name) == ".metadata"):
        values = list(pickled_values(start_of(index.path, _INDEX_BYTES)))
        for at in (at for at, value in enumerate(values) if value == "relative_path"):
            match values[at + 1 : at + 6]:
                case [str(shard), "offset", int(offset), "length", int(length)]:
                    name = posixpath.join(posixpath.dirname(index.name), shard)
                    if sizes.get(name, math.inf) < offset + length:
                        yield _Fault(name, f"{name} {formats.CUT_SHORT}")


def _missing_marks(layout: Layout, root: str, files: list[_File], names: set[str]) -> Iterator[_Fault]:
    kept = [name for name in names if not matches(layout.optimizer, name)]
    has_optimizer = len(kept) < len(names)
    # A model that was only exported under the name of a save lacks the trainer's marks too, and loads.
    may_be_export = bool(layout.picker) and not has_optimizer and any(matches(layout.model, name) for name in kept)
    for label, pattern in layout.needs:
        if not any(matches(pattern, name) for name in kept):
            yield _Fault("", f"{label} is missing", is_proven=not may_be_export)
    if not has_optimizer and any(matches(layouts.WEIGHTS_ARE_IN_OPTIMIZER, name) for name in names):
        is_gathered = any(matches("*.safetensors|*model*.bin", name) for name in names)
        yield _Fault("", "the ZeRO shards, which hold its weights, are missing", is_proven=not is_gathered)
    number, finished = _last_number(os.path.basename(root)), _tracked_number(layout, root)
    if number is not None and finished is not None and number > finished:
        with contextlib.suppress(OSError):
            # A tracker that is newer than the save was set back by hand, or by a run that resumed from further back.
            tracked_at = os.stat(os.path.join(os.path.dirname(root), layout.tracker)).st_mtime_ns
            if any(os.stat(file.path).st_mtime_ns >= tracked_at for file in files):
                yield _Fault("", f"it was never finished: {layout.tracker} still says {finished}", is_proven=False)


def _had_optimizer(layout: Layout, root: str, names: set[str]) -> bool:
    if layout.had_optimizer:
        beside = [glob[3:] for glob in layout.had_optimizer.split("|") if glob.startswith("../")]
        return any(matches(layout.had_optimizer, name) for name in names) or any(
            os.path.exists(os.path.join(os.path.dirname(root), name)) for name in beside
        )
    if (finished := _tracked_number(layout, root)) is None:
        return False
    newest: list[_File] = []  # nothing in the save itself tells, but the newest is never thinned
    _list(os.path.join(os.path.dirname(root), layout.tracked.format(finished)), "", newest, [])
    return any(matches(layout.optimizer, file.name) for file in newest)


def _tracked_number(layout: Layout, root: str) -> int | None:
    if not layout.tracker:
        return None
    return _last_number(start_of(os.path.join(os.path.dirname(root), layout.tracker), 256).decode(errors="replace"))


def _last_number(text: str) -> int | None:
    match = re.search(r"([0-9]+)\s*$", text)
    return int(match[1]) if match else None


def _is_in(pattern: str, name: str) -> bool:
    return matches(pattern, name) or matches(pattern, name + "/")


def _told(faults: list[_Fault]) -> str:
    texts = list(dict.fromkeys(fault.text for fault in faults))
    more = f", and {len(texts) - _TOLD_FAULTS:,} more" if texts[_TOLD_FAULTS:] else ""
    return ", ".join(texts[:_TOLD_FAULTS]) + more
