"""Reads one file or folder name: which number counts saves, which tells ranks apart, and which is neither."""

import re
from functools import lru_cache
from typing import NamedTuple

from elbowroom.checkpoints import words

# Release 0.2 may have left a copy of an overwritten file as `.NAME.elbowroom-previous`. Nothing deletes one.
PREVIOUS_SUFFIX = ".elbowroom-previous"
_TOKEN = re.compile(r"[0-9]+\.[0-9]+(?:e[-+]?[0-9]+)?|[0-9]+e-[0-9]+|[0-9]+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_SUFFIX = re.compile(r"(?:\.pth?(?=\.tar$))?\.[A-Za-z][A-Za-z0-9]*$|\.data(?=-\d+-of-\d+$).*")
_EPOCH_AND_UPDATES = re.compile(r"checkpoint_[0-9]+_[0-9]+")  # fairseq
_REGISTERED_OBJECT = re.compile(r"custom_checkpoint_[0-9]+")  # accelerate, within one save
_CHOSEN = re.compile(r"(?<![a-z])(?:best|last|latest|final)|(?<=[a-z])(?:Best|Last|Final)|^BEST|BEST$", re.ASCII)
_SUFFIXES = words.TENSOR_SUFFIXES | words.GENERAL_SUFFIXES
_SCORES = ("metric", "decimal", "score")
_HARMLESS = words.TIME | words.RANK | words.METRIC | words.FILLER | words.ARCHITECTURE | words.CHOSEN


class Name(NamedTuple):
    key: str  # the same for all members of one series
    pattern: str  # for people: `model.*.pth`
    part: str  # tells the files of one member apart, and is the same in every member
    step: tuple[int, ...]
    metrics: tuple[str, ...]
    words: frozenset[str]
    suffix: str
    counts_time: bool  # the step is labelled `epoch`, `step` or the like
    counts_saves: bool  # that, or it is the one number, after a word such as `model` or `checkpoint`
    has_ranks: bool
    numbers: tuple[int, ...]  # all that may tell one save from another, labelled or not
    scores: tuple[float, ...]  # all that may be a result
    last_word: str  # empty if it ends in a number

    @property
    def is_data(self) -> bool:
        return bool(self.words & words.DATA)

    @property
    def says_state(self) -> bool:
        """Whether the name itself says that this is a model's or a trainer's state."""
        if self.is_data:
            return False
        if self.words & words.STATE or self.suffix in words.CHECKPOINT_SUFFIXES:
            return True
        return self.suffix in words.TENSOR_SUFFIXES and self.words <= _HARMLESS


def is_chosen(name: str) -> bool:
    """Whether it says best, last or final, also as a part of a word."""
    return bool(_CHOSEN.search(name) or _CHOSEN.search(name.lower()))


def split_suffix(name: str) -> tuple[str, str]:
    """`model.pth.tar` gives `model` and `.pth.tar`. A TensorFlow shard's suffix is `.data`."""
    match = _SUFFIX.search(name)
    return (name[: match.start()], match[0].partition("-")[0].lower()) if match else (name, "")


@lru_cache(maxsize=1024)  # every save of a series has the same names in it
def may_hold_state(file_name: str) -> bool:
    """A quick test that turns most files away unparsed."""
    suffix = split_suffix(file_name)[1]
    lowered = file_name.lower()
    return suffix in _SUFFIXES or (not suffix and ("checkpoint" in lowered or "ckpt" in lowered))


@lru_cache(maxsize=16384)  # each recognition goes through every save, so fewer would never hit
def read_name(name: str) -> Name:
    stem, suffix = split_suffix(name)
    if suffix not in _SUFFIXES:
        stem, suffix = name, ""
    tokens = list(_TOKEN.finditer(stem))
    texts = [token[0].lower() for token in tokens]
    roles = _roles(stem, tokens, texts)
    timed = [index for index, role in roles.items() if role == "time"]
    steps = timed or [index for index, role in roles.items() if role == "count"]
    steps = steps or [index for index, role in roles.items() if role == "unknown"]
    # A decimal after the step is a result; one before it is more likely a setting, such as a learning rate.
    metrics = [i for i, role in roles.items() if steps and (role == "metric" or (role == "decimal" and i > steps[0]))]
    ranks = [index for index, role in roles.items() if role == "rank"]
    companions = {index: "model" for index, text in enumerate(texts) if text in words.COMPANION}

    # NeMo's `consumed_samples=800.0` moves with the step, and says nothing of what the file holds.
    tallies = [index for index in roles if texts[max(0, index - 2) : index] == ["consumed", "samples"]]
    metrics = [index for index in metrics if index not in tallies]
    scores = [i for i, role in roles.items() if i not in tallies and (role in _SCORES or not texts[i].isdecimal())]

    def is_negative(index: int) -> bool:
        return stem[: tokens[index].start()].endswith(("=-", "_-", "--"))

    def spelled(replacements: dict[int, str]) -> str:
        text = stem
        for index in sorted(replacements, reverse=True):
            start, end = tokens[index].span()
            text = text[: start - (index in metrics and is_negative(index))] + replacements[index] + text[end:]
        return text

    varying = dict.fromkeys(steps + metrics + tallies, "*")
    any_rank = varying | dict.fromkeys(ranks, "*")
    is_alone = len(steps) == 1 and roles[steps[0]] == "count" and "unknown" not in _after(roles, steps[0])
    is_alone |= bool(_EPOCH_AND_UPDATES.fullmatch(stem))
    return Name(
        key=spelled(dict.fromkeys(any_rank, "\0") | companions),
        pattern=spelled(any_rank) + name[len(stem) :],
        part=spelled(varying) + name[len(stem) :],
        step=tuple(int(texts[index]) for index in steps),
        metrics=tuple(texts[index] for index in metrics),
        words=frozenset(text for index, text in enumerate(texts) if index not in roles and index + 1 not in tallies),
        suffix=suffix,
        counts_time=bool(timed),
        counts_saves=bool(timed) or is_alone,
        has_ranks=bool(ranks) or suffix in (".data", ".index", ".distcp"),
        numbers=tuple(int(texts[i]) for i, role in roles.items() if role != "rank" and i not in scores + tallies),
        scores=tuple(float(texts[index]) * (-1 if is_negative(index) else 1) for index in scores),
        last_word=texts[-1] if texts and len(texts) - 1 not in roles else "",
    )


def _after(roles: dict[int, str], position: int) -> list[str]:
    return [role for index, role in roles.items() if index > position]


def _roles(stem: str, tokens: list[re.Match[str]], texts: list[str]) -> dict[int, str]:
    """What each number is, by the index of its token."""
    roles: dict[int, str] = {}
    padded = ["", *texts, "", ""]
    for index, text in enumerate(texts):
        if not text[0].isdecimal():
            continue
        before, after, after_that = padded[index], padded[index + 2], padded[index + 3]
        has_unit = stem[tokens[index].end() :][:1].isalpha()  # `7b`, `4bit`, or a hash
        if before == "1" and padded[index - 1] == "f":
            before = "f"  # `f1=0.93`
        if before in words.VARIANT or _REGISTERED_OBJECT.fullmatch(stem):
            roles[index] = "fixed"
        elif not text.isdecimal():
            roles[index] = "metric" if before in words.METRIC else "decimal"
        elif before in words.RANK or after == "of" or stem.startswith("__"):
            roles[index] = "rank"
        elif before in words.TIME:
            roles[index] = "time"
        elif after in words.TIME and not after_that[:1].isdecimal():
            roles[index] = "time"  # `model_1000_steps`
        elif _EPOCH_AND_UPDATES.fullmatch(stem):
            roles[index] = "count"
        elif before in words.METRIC:
            roles[index] = "score"
        elif has_unit:
            roles[index] = "fixed"
        elif not before or before in words.STATE | words.CHOSEN:
            roles[index] = "count"
        else:
            roles[index] = "unknown"
    return roles
