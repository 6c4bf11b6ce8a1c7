"""Finds what still points to an old checkpoint: a symlink, or a framework's own state. It only reads."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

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
_DIGIT = re.compile(rb"[0-9]")
_STEP = rb"""(?:step|epoch|iter\w*)["']?\s*[:=]\s*["']?(\d+)"""
_ANY_STEP = re.compile(_STEP, re.IGNORECASE)
_BEST_STEP = re.compile(rb"""best[\w ]{0,20}(?:["']:\s*\{[^{}]{0,200}?)?""" + _STEP, re.IGNORECASE)


class Pointers:
    """The links and state files around one series, as they are now. `links` are further symlinks, from anywhere."""

    def __init__(self, series: Series, links: Iterable[str], newest_whole: Checkpoint | None) -> None:
        saves = {root for member in series.members for root in member.roots}
        folders = set(map(os.path.dirname, saves))
        beside = [entry for folder in folders for entry in _entries(folder) if entry.path not in saves]
        above = [entry for folder in set(map(os.path.dirname, folders)) for entry in _entries(folder)]
        near = [entry for entry in beside + above if entry.path not in folders]
        self._links = _by_target(_links_around(saves, beside, near).union(links), saves)

        newest = [newest_whole or series.members[-1], series.members[-1]]
        paths = {file.path for member in newest for file in member.files} | {member.path for member in newest}
        paths |= {entry.path for entry in near if _STATE_FILE.search(entry.name)}
        self._states = [_StateFile(path, text) for path in sorted(paths) if (text := _state_in(path))]
        self._naming: dict[tuple[str, ...], str | None] = {}  # by the roots of a save

    def link_to(self, member: Checkpoint) -> str | None:
        return next((self._links[root] for root in member.roots if root in self._links), None)

    def file_naming(self, member: Checkpoint) -> str | None:
        for root in member.roots:
            metrics = f"{root}/metrics/metrics"
            if os.path.lexists(metrics):  # orbax is tracking the best
                return metrics
        if member.roots not in self._naming:
            spellings = _spellings(member)
            naming = (state.path for state in self._states if state.names(member, spellings))
            self._naming[member.roots] = next(naming, None)
        return self._naming[member.roots]


class _StateFile:
    """A file in which a framework may name saves."""

    def __init__(self, path: str, text: bytes) -> None:
        self.path, self._text = path, text
        self._steps = _steps_in(path, text)
        self._reaches: dict[bytes, tuple[int, int]] = {}  # the first and the last place of each prefix

    def names(self, member: Checkpoint, spellings: list[tuple[bytes, bytes]]) -> bool:
        return not self._steps.isdisjoint(member.step) or any(self._mentions(*each) for each in spellings)

    def _mentions(self, prefix: bytes, word: bytes) -> bool:
        """Searches only where the word's prefix occurs: all saves share that, and the Trainer's state is long."""
        if prefix not in self._reaches:
            self._reaches[prefix] = self._text.find(prefix), self._text.rfind(prefix)
        first, last = self._reaches[prefix]
        if first < 0 or self._text.find(word, first, last + len(word)) < 0:
            return False
        return bool(re.search(re.escape(word) + rb"(?![0-9])", self._text))


def _spellings(member: Checkpoint) -> list[tuple[bytes, bytes]]:
    """The words by which a file may name a save, each after its part before the first digit."""
    words = set()
    for root in member.roots:
        name = os.fsencode(os.path.basename(root))
        words.add(b"/" + name if name.isdigit() else name)  # a bare number counts only as part of a path
        stem = os.path.splitext(name)[0]  # TensorFlow names a save without its suffixes
        if not stem.isdigit() and all(b"%d" % number in stem for number in member.step):
            words.add(stem)
    return [(_DIGIT.split(word, maxsplit=1)[0], word) for word in words]


def _links_around(saves: set[str], beside: list[os.DirEntry[str]], near: list[os.DirEntry[str]]) -> set[str]:
    """The symlinks near the saves, in them, and in the folders beside them."""
    chosen = [entry.path for entry in near if entry.is_dir(follow_symlinks=False) and is_chosen(entry.name)]
    others = [entry.path for entry in beside if entry.is_dir(follow_symlinks=False)][:_GLANCED_FOLDERS]
    listings = chain([near], map(_entries, [*chosen, *saves]), (_entries(each, _GLANCED_ENTRIES) for each in others))
    return {entry.path for listing in listings for entry in listing if entry.is_symlink()}


def _by_target(links: Iterable[str], saves: set[str]) -> dict[str, str]:
    """For each save, a link that leads into it from outside it."""
    found: dict[str, str] = {}
    for link in links:
        for hop in _hops(link):
            while hop not in saves and hop != os.path.dirname(hop):
                hop = os.path.dirname(hop)
            if not is_within(link, hop):
                found.setdefault(hop, link)
    return found


def _steps_in(path: str, text: bytes) -> set[int]:
    """The steps that a file calls the best. One like `best.json` need not say so again."""
    step = _ANY_STEP if "best" in os.path.basename(path).lower() else _BEST_STEP
    numbers = step.findall(text) + ([text.strip()] if len(text) < 20 and text.strip().isdigit() else [])
    return {int(number[:30]) for number in numbers}


def _entries(folder: str, most: int = _MOST_ENTRIES) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, most))
    except OSError:
        return []


def _hops(link: str) -> Iterator[str]:
    """Every name on the way from a link to its end, since a spilled checkpoint is itself a link."""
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
            return re.sub(rb"(?m)^all_model_checkpoint_.*", b"", _as_utf8(start_of(path, limit)))
    return b""


def _as_utf8(text: bytes) -> bytes:
    """Undoes the byte order marks and the UTF-16 in which Windows saves a note."""
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return text.decode("utf-16", "replace").encode()
    return text.removeprefix(codecs.BOM_UTF8)


def lightning_pickle(path: str) -> bytes:
    """The pickle of a Lightning save. A sharded one keeps it in a file of its own."""
    return read_file(os.path.join(path, "meta.pt") if os.path.isdir(path) else path).pickled
