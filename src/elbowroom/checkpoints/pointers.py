"""Finds what still points to an old checkpoint: a symlink, or a framework's own state. It only reads."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from elbowroom.checkpoints.formats import read_file
from elbowroom.checkpoints.model import Checkpoint, Series
from elbowroom.checkpoints.names import is_chosen
from elbowroom.checkpoints.peeking import start_of
from elbowroom.text import is_within
from elbowroom.units import MIB

_STATE_FILE = re.compile(r"best|last|latest|final|^checkpoint$|\.(?:json|ya?ml)$", re.IGNORECASE)
_STATE_BYTES = 64 * MIB  # the Trainer's state holds its whole log
_PLAIN_BYTES = MIB
_MOST_ENTRIES = 50_000
_GLANCED_FOLDERS, _GLANCED_ENTRIES = 100, 1000  # of the other folders beside a series, which may hold whole data sets
_STEP = rb"""(?:step|epoch|iter\w*)["']?\s*[:=]\s*(\d+)"""
_ANY_STEP = re.compile(_STEP, re.IGNORECASE)
_BEST_STEP = re.compile(rb"""best[\w ]{0,20}(?:["']:\s*\{[^{}]{0,200}?)?""" + _STEP, re.IGNORECASE)


class Pointers:
    """What lies around one series now. `links` are further symlinks, from anywhere."""

    def __init__(self, series: Series, links: Iterable[str], newest_whole: Checkpoint | None) -> None:
        folders = {os.path.dirname(root) for member in series.members for root in member.roots}
        saves = {root for member in series.members for root in member.roots}
        beside = [entry for folder in folders for entry in _entries(folder) if entry.path not in saves]
        above = [entry for folder in set(map(os.path.dirname, folders)) for entry in _entries(folder)]
        near = [entry for entry in beside + above if entry.path not in folders]
        below = [inner for entry in near if _may_hold_links(entry) for inner in _entries(entry.path)]
        others = [entry.path for entry in beside if entry.is_dir(follow_symlinks=False)][:_GLANCED_FOLDERS]
        below += [inner for folder in others for inner in _entries(folder, _GLANCED_ENTRIES)]
        inside = [entry for root in saves for entry in _entries(root)]
        found = {entry.path for entry in near + below + inside if entry.is_symlink()}
        self._links: dict[str, str] = {}  # by the save that each leads into, from outside it
        for link in found.union(links):
            for hop in _hops(link):
                while hop not in saves and hop != os.path.dirname(hop):
                    hop = os.path.dirname(hop)
                if not is_within(link, hop):
                    self._links.setdefault(hop, link)

        newest = [newest_whole or series.members[-1], series.members[-1]]
        own = {file.path for member in newest for file in member.files} | {member.path for member in newest}
        paths = own | {entry.path for entry in near if entry.path in own or _STATE_FILE.search(entry.name)}
        self._states = {path: text for path in sorted(paths) if (text := _state_in(path))}
        self._numbers = {path: _numbers_in(path, text) for path, text in self._states.items()}

    def link_to(self, member: Checkpoint) -> str | None:
        return next((self._links[root] for root in member.roots if root in self._links), None)

    def file_naming(self, member: Checkpoint) -> str | None:
        for root in member.roots:
            if os.path.lexists(metrics := os.path.join(root, "metrics", "metrics")):  # orbax is tracking the best
                return metrics
        names = [os.fsencode(os.path.basename(root)) for root in member.roots]
        stems = [os.fsencode(os.path.splitext(os.path.basename(root))[0]) for root in member.roots]
        # TensorFlow names a save without its suffixes. A bare number counts only as part of a path.
        words = [b"/" + name if name.isdigit() else name for name in names] + [s for s in stems if _has_step(s, member)]
        for path, text in self._states.items():
            if any(_mentions(text, word) for word in set(words)) or not self._numbers[path].isdisjoint(member.step):
                return path
        return None


def _mentions(text: bytes, word: bytes) -> bool:
    return word in text and bool(re.search(re.escape(word) + rb"(?![0-9])", text))


def _numbers_in(path: str, text: bytes) -> set[int]:
    """A file like `best.json` need not say again that its step is the best one."""
    step = _ANY_STEP if "best" in os.path.basename(path).lower() else _BEST_STEP
    numbers = step.findall(text) + ([text.strip()] if len(text) < 20 and text.strip().isdigit() else [])
    return {int(number[:30]) for number in numbers}


def _has_step(stem: bytes, member: Checkpoint) -> bool:
    return not stem.isdigit() and all(b"%d" % number in stem for number in member.step)


def _entries(folder: str, most: int = _MOST_ENTRIES) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry, _ in zip(entries, range(most), strict=False)]
    except OSError:
        return []


def _may_hold_links(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False) and is_chosen(entry.name)


def _hops(link: str) -> Iterator[str]:
    """Every name on the way, since a spilled checkpoint is itself a link."""
    with contextlib.suppress(OSError):
        for _ in range(8):
            folder, name = os.path.split(os.path.join(os.path.dirname(link), os.readlink(link)).rstrip(os.sep))
            link = os.path.normpath(os.path.join(os.path.realpath(folder), name))
            yield link


def _state_in(path: str) -> bytes:
    """The part of a file in which a framework may name other checkpoints."""
    name = os.path.basename(path)
    if name.endswith(".ckpt"):  # Lightning pickles best_model_path and best_k_models
        return lightning_pickle(path)
    limit = _STATE_BYTES if name == "trainer_state.json" else _PLAIN_BYTES
    with contextlib.suppress(OSError):
        if _STATE_FILE.search(name) and os.path.getsize(path) <= limit:
            # TensorFlow also lists every save that it has not yet rotated out, which singles out none.
            return re.sub(rb"(?m)^all_model_checkpoint_.*", b"", start_of(path, limit))
    return b""


def lightning_pickle(path: str) -> bytes:
    """A sharded save keeps it in a file of its own."""
    return read_file(os.path.join(path, "meta.pt") if os.path.isdir(path) else path).pickled
