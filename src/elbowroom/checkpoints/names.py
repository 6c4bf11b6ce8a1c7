"""Reads one file or folder name: which number counts saves, which tells ranks apart, and which is neither."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from elbowroom.checkpoints import words

# Release 0.2 may have left a copy of an overwritten file as `.NAME.elbowroom-previous`. Nothing deletes one.
PREVIOUS_SUFFIX = ".elbowroom-previous"
_TOKEN = re.compile(r"[0-9]+\.[0-9]+(?:e[-+]?[0-9]+)?|[0-9]+e-[0-9]+|[0-9]+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_SUFFIX = re.compile(r"(?:\.pth?(?=\.tar$))?\.[A-Za-z][A-Za-z0-9]*$|\.data(?=-\d+-of-\d+$).*")
_EPOCH_AND_UPDATES = re.compile(r"checkpoint_[0-9]+_[0-9]+")  # fairseq
_REGISTERED_OBJECT = re.compile(r"custom_checkpoint_[0-9]+")  # accelerate, within one save
_CHOSEN = re.compile(r"(?<![a-z])(?:best|last|latest|final)|(?<=[a-z])(?:Best|Last|Final)|^BEST|BEST$", re.ASCII)
_SUFFIXES = words.TENSOR_SUFFIXES | words.GENERAL_SUFFIXES
_HARMLESS = words.TIME | words.RANK | words.METRIC | words.FILLER | words.ARCHITECTURE | words.CHOSEN


_Role = Literal[
    "word",
    "time",  # `epoch3`
    "count",  # `model_3`
    "rank",  # `rank3`, `3-of-8`
    "fixed",  # `fold3`, `7b`
    "metric",  # `loss=0.3`
    "score",  # `acc93`
    "decimal",  # any other number with a fraction
    "unknown",
]


class Name(NamedTuple):
    """What one name says, by its words and by what each of its numbers counts."""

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


@lru_cache(maxsize=1024)
def is_chosen(name: str) -> bool:
    """Whether it says best, last or final, also as a part of a word."""
    return bool(_CHOSEN.search(name) or _CHOSEN.search(name.lower()))


def split_suffix(name: str) -> tuple[str, str]:
    """`model.pth.tar` gives `model` and `.pth.tar`. A TensorFlow shard's suffix is `.data`."""
    match = _SUFFIX.search(name)
    return (name[: match.start()], match[0].partition("-")[0].lower()) if match else (name, "")


@lru_cache(maxsize=1024)  # every save of a series has the same names in it
def may_hold_state(file_name: str) -> bool:
    """Whether a file is worth a closer look, by a quick test that turns most away unparsed."""
    suffix = split_suffix(file_name)[1]
    lowered = file_name.lower()
    return suffix in _SUFFIXES or (not suffix and ("checkpoint" in lowered or "ckpt" in lowered))


@lru_cache(maxsize=16384)  # each recognition goes through every save, so fewer would never hit
def read_name(name: str) -> Name:
    stem, suffix = split_suffix(name)
    if suffix not in _SUFFIXES:
        stem, suffix = name, ""
    tokens = _tokens(stem)
    numbers = [token for token in tokens if token.role != "word"]
    steps = _with_role(numbers, "time") or _with_role(numbers, "count") or _with_role(numbers, "unknown")
    ranks = _with_role(numbers, "rank")
    tallies = [token for token in numbers if token.is_tally]
    scores = [token for token in numbers if token.is_score and not token.is_tally]
    metrics = [token for token in scores if steps and _is_metric(token, steps[0])]
    counters = [token for token in numbers if token.role != "rank" and not token.is_score and not token.is_tally]

    # A metric's minus sign varies with it.
    varying = {token.span: "*" for token in steps + tallies} | {token.signed_span: "*" for token in metrics}
    any_rank = varying | {token.span: "*" for token in ranks}
    companions = {token.span: "model" for token in tokens if token.text in words.COMPANION}
    labels = {tokens.index(token) - 1 for token in tallies}
    counts_time = bool(_with_role(steps, "time"))
    return Name(
        key=_spelled(stem, dict.fromkeys(any_rank, "\0") | companions),
        pattern=_spelled(stem, any_rank) + name[len(stem) :],
        part=_spelled(stem, varying) + name[len(stem) :],
        step=tuple(int(token.text) for token in steps),
        metrics=tuple(token.text for token in metrics),
        words=frozenset(token.text for at, token in enumerate(tokens) if token.role == "word" and at not in labels),
        suffix=suffix,
        counts_time=counts_time,
        counts_saves=counts_time or _is_the_one_count(steps, numbers) or bool(_EPOCH_AND_UPDATES.fullmatch(stem)),
        has_ranks=bool(ranks) or suffix in (".data", ".index", ".distcp"),
        numbers=tuple(int(token.text) for token in counters),
        scores=tuple(-float(token.text) if token.is_negative else float(token.text) for token in scores),
        last_word=tokens[-1].text if tokens and tokens[-1].role == "word" else "",
    )


class _Token(NamedTuple):
    """A word or a number in a name."""

    text: str  # in lower case
    span: tuple[int, int]
    role: _Role
    is_negative: bool
    is_tally: bool  # NeMo's `consumed_samples=800.0` moves with the step, and says nothing of what the file holds

    @property
    def is_score(self) -> bool:
        return self.role == "score" or not self.text.isdecimal()

    @property
    def signed_span(self) -> tuple[int, int]:
        return self.span[0] - self.is_negative, self.span[1]


def _tokens(stem: str) -> list[_Token]:
    matches = list(_TOKEN.finditer(stem))
    texts = ["", "", *(match[0].lower() for match in matches), "", ""]
    tokens = []
    for at, match in enumerate(matches, 2):
        text, before, after = texts[at], texts[at - 2 : at], texts[at + 1 : at + 3]
        role = _role(stem, match, before, after) if text[0].isdecimal() else "word"
        is_negative = stem.endswith(("=-", "_-", "--"), 0, match.start())
        tokens.append(_Token(text, match.span(), role, is_negative, is_tally=before == ["consumed", "samples"]))
    return tokens


def _role(stem: str, number: re.Match[str], before: list[str], after: list[str]) -> _Role:
    """What a number counts, by the two tokens on each side of it."""
    label = "f" if before == ["f", "1"] else before[1]  # `f1=0.93`
    if label in words.VARIANT or _REGISTERED_OBJECT.fullmatch(stem):
        return "fixed"
    if not number[0].isdecimal():
        return "metric" if label in words.METRIC else "decimal"
    if label in words.RANK or after[0] == "of" or stem.startswith("__"):
        return "rank"
    if label in words.TIME:
        return "time"
    if after[0] in words.TIME and not after[1][:1].isdecimal():  # `model_1000_steps`
        return "time"
    if _EPOCH_AND_UPDATES.fullmatch(stem):
        return "count"
    if label in words.METRIC:
        return "score"
    if stem[number.end() :][:1].isalpha():  # `7b`, `4bit`, or a hash
        return "fixed"
    return "count" if not label or label in words.STATE or label in words.CHOSEN else "unknown"


def _with_role(tokens: list[_Token], role: _Role) -> list[_Token]:
    return [token for token in tokens if token.role == role]


def _is_metric(score: _Token, step: _Token) -> bool:
    """A decimal after the step is a result. One before it is more likely a setting, such as a learning rate."""
    return score.role == "metric" or (score.role == "decimal" and score.span > step.span)


def _is_the_one_count(steps: list[_Token], numbers: list[_Token]) -> bool:
    if [token.role for token in steps] != ["count"]:
        return False
    return not any(token.span > steps[0].span for token in _with_role(numbers, "unknown"))


def _spelled(stem: str, replacements: dict[tuple[int, int], str]) -> str:
    for start, end in sorted(replacements, reverse=True):
        stem = stem[:start] + replacements[start, end] + stem[end:]
    return stem
