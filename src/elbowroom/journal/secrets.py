"""Keeps tokens, keys and passwords out of the records."""

import re
from collections.abc import Sequence

HIDDEN = "***"

_ENDINGS = (
    *("token", "secret", "password", "passwd", "passphrase", "key", "credential", "credentials"),
    *("authorization", "signature", "cookie", "webhook", "notify"),
)
_WHOLE_WORDS = ("pass", "pw", "pwd", "pat", "auth", "sig", "dsn")
# The name of a secret. "tokenizer", "max_tokens" and "author" are none, so the telling word has to end there.
_NAME = rf"(?:{'|'.join(_ENDINGS)}|(?<![a-z])(?:{'|'.join(_WHOLE_WORDS)}))(?![a-z])"
_VALUE = r"""(?:(?:bearer|basic|token)\s+)?(?:"[^"]*"|'[^']*'|[^\s&"']+)"""
_PATTERNS = (
    rf"""({_NAME}[\w.-]{{0,40}}["']?\s*[=:]\s*){_VALUE}""",
    rf"((?<!\S)(?:--?[\w.-]{{0,60}}?{_NAME}[\w.-]{{0,40}}|login|bearer)\s+)(?!-){_VALUE}",
    r"(://)[^/\s@]+(?=@)",
    r"(hooks\.slack\.com/|/api/webhooks/)\S+",
    r"()(?<![a-z0-9])(?:hf_[a-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|dapi|AIza|wandb_v1_)[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.[\w.-]+)",
)
# What each match of the patterns holds, if not the name of a secret.
_OTHER_CLUES = "login bearer :// hook hf_ ghp_ gho_ ghu_ ghs_ ghr_ glpat- sk- xox dapi aiza akia asia eyj wandb_v1_"


def _has_clue(text: str) -> bool:
    """Whether a pattern could match. Most commands have no clue, and are spared the time to compile the patterns."""
    lowered = text.lower()
    has_name = any(word in _WHOLE_WORDS or word.endswith(_ENDINGS) for word in re.findall("[a-z]+", lowered))
    return has_name or any(clue in lowered for clue in _OTHER_CLUES.split())


def redact(text: str) -> str:
    if _has_clue(text):
        for pattern in _PATTERNS:
            text = re.sub(pattern, rf"\g<1>{HIDDEN}", text, flags=re.IGNORECASE)
    return text


def redact_command(command: Sequence[str]) -> list[str]:
    words, is_apptainer = [], False
    for before, argument in zip(["", *command], command, strict=False):
        is_apptainer |= before.rpartition("/")[2] in ("apptainer", "singularity")
        is_folder = is_apptainer and (argument.startswith("--pwd=/") or (before == "--pwd" and argument[:1] == "/"))
        words.append(argument if is_folder else _redact_argument(argument, before))
    return words


def _redact_argument(argument: str, before: str) -> str:
    if before == "-u":  # curl's user:password, but also python's unbuffered switch
        return HIDDEN if ":" in argument else redact(argument)
    if _names_secret(before) and before.startswith(("-", "login")) and not argument.startswith("--"):
        return HIDDEN
    name, equals, _ = argument.partition("=")
    return f"{name}={HIDDEN}" if equals and _names_secret(name) else redact(argument)


def _names_secret(word: str) -> bool:
    if not _has_clue(word):
        return False
    return word == "login" or bool(re.fullmatch(rf"[+\w.-]*?{_NAME}[\w.-]*", word, re.IGNORECASE))
