"""Tells from their weights whether saves are successive states of one training, where their names cannot.

Training moves a weight step by step, so of three saves the middle one's value lies between the other two at least half
of the time. Shards, folds and the members of an ensemble have no order, and for them it does a third of the time, even
if all began as one pretrained model. So do bytes that are no weights, which is why no format has to be understood.
"""

import math
import os
import struct
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from elbowroom.checkpoints.model import Checkpoint, Series
from elbowroom.checkpoints.peeking import PeekedFile

Sample = list[bytes]  # short blocks, from the same places in every save of a model

_FEWEST_SAVES, _MOST_SAVES = 3, 5
_PARTS, _BLOCKS_PER_PART = 3, 96  # Adam's state takes two thirds of a file, and only the weights move steadily
_BLOCK_BYTES = 67  # 16 floats at any alignment
_FLOATS = struct.Struct("<16f")  # a pair of 16-bit floats sorts as its upper one does
_SMALLEST_TENSOR_BYTES = 1024
_BY_CHANCE, _LEAST_SHARE = 1 / 3, 0.45
_STANDARD_ERRORS = 4
_FEWEST_BLOCKS = 16


def sample_of(path: str, timeout_s: float = math.inf) -> Sample:
    """Samples a file. Empty if it is too small, or was spilled to storage too slow for `timeout_s`. Raises OSError."""
    deadline = time.monotonic() + (timeout_s if os.path.islink(path) else math.inf)
    with PeekedFile(path) as file:
        spans = _spans(file)
        starts = [0, *accumulate(length for _, length in spans)]
        stride = starts[-1] // (_PARTS * _BLOCKS_PER_PART)
        if stride < _BLOCK_BYTES:
            return []
        # A round stride is the same in saves whose sizes differ a little.
        stride -= stride % (1 << max(3, stride.bit_length() - 4))
        blocks = []
        for number in range(_PARTS * _BLOCKS_PER_PART):
            at = number * stride + number * 136 % stride  # staggered, or each block could be in the same columns
            span = bisect_right(starts, at) - 1
            block = file.read(spans[span][0] + at - starts[span], _BLOCK_BYTES)
            blocks.append(block.ljust(_BLOCK_BYTES, b"\0"))
            if time.monotonic() > deadline:
                return []
        return blocks


def _spans(file: PeekedFile) -> list[tuple[int, int]]:
    """The offset and length of each stretch of tensors. Names and counters, which vary in length, are left out."""
    head, size = file.read(0, 10), file.size
    if head[8:] == b'{"':  # safetensors
        start = min(size, 8 + int.from_bytes(head[:8], "little"))
        return [(start, size - start)]
    if not head.startswith(b"PK\3\4"):
        return [(0, size)]
    import zipfile

    try:
        with zipfile.ZipFile(file.stream()) as archive:
            entries = [entry for entry in archive.infolist() if not entry.filename.endswith((".pkl", ".json"))]
        entries = [entry for entry in entries if entry.compress_size >= _SMALLEST_TENSOR_BYTES]
        spans = []
        for entry in entries[:: 1 + len(entries) // (_PARTS * _BLOCKS_PER_PART)]:
            if entry.header_offset < 0:
                return []
            name_and_extra = struct.unpack("<HH", file.read(entry.header_offset + 26, 4))
            spans.append((entry.header_offset + 30 + sum(name_and_extra), min(size, entry.compress_size)))
    except (zipfile.BadZipFile, ValueError, OverflowError, NotImplementedError, struct.error):
        return []
    return spans


class Drift:
    """Judges each series by the first saves that it is shown, and remembers those when they have been deleted."""

    def __init__(self, sample: Callable[[str], Sample] = sample_of) -> None:
        self._sample = sample
        self.is_waiting = False  # for a save that could not be read just now; whoever asks again resets it
        self._samples: dict[str, dict[tuple[int, ...], Sample]] = {}  # by pattern and step
        self._verdicts: dict[str, bool] = {}

    def settled(self, series: Series) -> Series:
        """The series, made certain if only its weights could tell, and they do."""
        if not series.needs_weights:
            self._verdicts[series.pattern] = series.is_certain  # its counters may say less once saves have gone
            return series
        samples = self._samples.setdefault(series.pattern, {})
        unseen = [save for save in series.members if save.is_whole and save.step not in samples]
        unseen = unseen[: _MOST_SAVES - len(samples)]
        if unseen and len(samples) + len(unseen) >= _FEWEST_SAVES:
            samples |= self._sampled(unseen)
            self._verdicts[series.pattern] = _all_move_on([samples[step] for step in sorted(samples)])
            if len(samples) == _MOST_SAVES:  # the verdict is final, so the samples can go
                self._samples[series.pattern] = {step: [] for step in samples}
        return replace(series, is_certain=self._verdicts.get(series.pattern, False))

    def _sampled(self, saves: list[Checkpoint]) -> dict[tuple[int, ...], Sample]:
        samples = {}
        for save in saves:
            try:
                samples[save.step] = self._sample(_model_file(save))
            except (BlockingIOError, TimeoutError):  # it is locked for a move, or its disk is slow
                self.is_waiting = True
            except OSError:
                continue
        return samples


def _model_file(save: Checkpoint) -> str:
    folder = os.path.dirname(save.path)
    return max(save.files, key=lambda file: ("optim" not in file.path.removeprefix(folder), file.size)).path


def _all_move_on(samples: list[Sample]) -> bool:
    threes = list(zip(samples, samples[1:], samples[2:], strict=False))
    return bool(threes) and all(_move_on(*three) for three in threes)


def _move_on(old: Sample, middle: Sample, new: Sample) -> bool:
    blocks = list(zip(old, middle, new, strict=False))
    parts = [blocks[start : start + _BLOCKS_PER_PART] for start in range(0, len(blocks), _BLOCKS_PER_PART)]
    return any(_are_in_order(part, alignment) for alignment in range(4) for part in parts)


def _are_in_order(blocks: list[tuple[bytes, bytes, bytes]], alignment: int) -> bool:
    """Whether the middle weights lie between the others more often than by chance.

    Each block counts once, since the weights of one row move together.
    """
    shares = []
    for three in blocks:
        weights = zip(*(_FLOATS.unpack_from(block, alignment) for block in three), strict=True)
        between = [a < b < c or a > b > c for a, b, c in weights if a != b and b != c and a != c]
        if between:
            shares.append(sum(between) / len(between))
    if len(shares) < _FEWEST_BLOCKS:
        return False
    mean = sum(shares) / len(shares)
    error = math.sqrt(sum((share - mean) ** 2 for share in shares)) / len(shares)
    return mean >= max(_LEAST_SHARE, _BY_CHANCE + _STANDARD_ERRORS * error)
