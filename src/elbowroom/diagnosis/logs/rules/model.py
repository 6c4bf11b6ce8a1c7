"""What a rule is. docs/internals/adding-a-rule.md shows how to add one."""

from dataclasses import dataclass
from typing import Any, Literal

from elbowroom.diagnosis.folders import KnownFolder
from elbowroom.diagnosis.logs.phrases import Phrase, Phrases
from elbowroom.diagnosis.verdict import Cause, Pattern

Strength = Literal[
    "proof",  # the wording has no other meaning
    "sign",  # it nearly always means this cause
    "symptom",  # it usually does, but is also what other failures leave behind, so any sign outranks it
    "guess",  # it sometimes does
    "warning",  # it counts only if the job fails right after it
    "harmless",  # it sounds like a shortage and is none, so nothing else on its line counts
]
Scope = Literal[
    "line",  # the error's own line
    "call",  # and the three innermost frames of its traceback
    "traceback",  # and all its frames, and the few lines around it
    "log",  # anywhere in any of the logs
]
_WITH_CODE = (
    *("exit code", "exit status", "exit value", "return code", "ret code", "error code", "non-zero code"),
    *("with code", "with status", "non-zero status", "exited", "exited with", "exits with", "exited with error"),
)
_BY_SIGNAL = ("by signal", "with signal", "on signal", "due to signal", "received signal", "caught signal", "wtermsig")


@dataclass(kw_only=True, eq=False)
class Meaning:
    """What rules, contexts and findings can each say of a wording."""

    tag: str = ""  # by which contexts pick it out; "some-" marks everyday words, which may be said in passing
    says: str = ""  # one short sentence, in place of the cause's own
    also: tuple[Cause, ...] = ()  # what else it may mean
    tell: str = ""  # the command that decides between those
    fixes: tuple[str, ...] = ()  # in place of the usual ways to need less
    out_of_reach: bool = False  # `elbowroom run` could not have prevented it
    pattern: Pattern | None = None
    during: str = ""  # what the job was doing, to follow the cause's name in the summary
    folder: KnownFolder | None = None  # or where


class Rule(Meaning):
    """A way in which a shortage is worded. A rule whose cause is "none" counts only where a context gives it one."""

    def __init__(self, cause: Cause, strength: Strength, *phrases: str | Phrase, **meaning: Any) -> None:
        super().__init__(**meaning)
        self.cause, self.strength, self.phrases = cause, strength, Phrases(*phrases)
        self.meaning = meaning


class Context(Meaning):
    """What an error means in certain surroundings. `on` lists the tags and causes that it applies to.

    Contexts are tried in order, and the first that fits gives each field. One that gives a `cause` starts afresh:
    what the rule said of its own cause no longer holds, and later contexts see its `tag`.
    """

    def __init__(
        self,
        on: str,
        scope: Scope,
        *phrases: str | Phrase,
        cause: Cause | None = None,
        strength: Strength | None = None,
        **meaning: Any,
    ) -> None:
        super().__init__(**meaning)
        self.on, self.scope, self.phrases = frozenset(on.split()), scope, Phrases(*phrases)
        self.cause, self.strength = cause, strength
        given = {"cause": cause, "strength": strength, "says": self.says or self.during or self.folder}
        self.decides = frozenset(name for name, value in given.items() if value)


def errno_wordings(number: int) -> list[Phrase]:
    """How programs print an errno without its English text."""
    value = rf"{number}(?!\.?\d)"
    between = r"[\s:=(\[#'\"]{0,4}(?:(?:is|was|of|code)[ :=]{1,3})?"
    return [
        Phrase(rf"errno{between}{value}", anchor="errno"),
        Phrase(rf"os[ _]error(?:[ _]code)?{between}{value}", anchor="oserror"),  # Rust, tensorstore
        Phrase(rf"errcode{between}{value}", anchor="errcode"),
        Phrase(rf"os \{{ code: {value}", anchor="oscode"),
        Phrase(rf"system error -{value}", anchor="systemerror"),  # Node
        Phrase(rf"object file: error {value}", anchor="objectfileerror"),  # the dynamic loader
        Phrase(rf"system(?::| error:? ){value}(?=[\])\r\n])", anchor="system"),  # Boost
        Phrase(rf"(?:os|io)error(?:\({value},|: \({value},|[:\]] {value}(?=[\r\n]))", anchor="error"),
    ]


def death_by_signal(number: int) -> list[Phrase]:
    """How shells (128 + N), Python and launchers (-N, or 256 - N) report that a signal ended a child."""
    code = rf"[\s:=('\"]{{1,12}}(?:of |was |is |\[)?(?:{128 + number}|{256 - number}|-{number})(?!\.?\d)"
    signal = rf"[ :=(]{{1,3}}(?:number )?-?{number}(?![\d.,]?\d)"
    return [
        *(Phrase(word.replace(" ", "[ _]?") + "s?" + code, anchor=word) for word in _WITH_CODE),
        *(Phrase(word + signal, anchor=word) for word in _BY_SIGNAL),
    ]
