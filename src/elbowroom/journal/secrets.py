"""Keeps tokens, keys and passwords out of the records."""

import re
from collections.abc import Sequence

HIDDEN = "***"

# "tokenizer", "max_tokens" and "author" are not secrets, so the telling word has to end there.
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|(?<![a-z])(?:pass|pwd?|pat|auth|sig|dsn)|key|credentials?"
    r"|authorization|signature|cookie|webhook|notify)(?![a-z])"
)
_VALUE = r"""(?:(?:bearer|basic|token)\s+)?(?:"[^"]*"|'[^']*'|[^\s&"']+)"""
_PATTERNS = (
    rf"""({_NAME}[\w.-]{{0,40}}["']?\s*[=:]\s*){_VALUE}""",
    rf"((?<!\S)(?:--?[\w.-]{{0,60}}?{_NAME}[\w.-]{{0,40}}|login|bearer)\s+)(?!-){_VALUE}",
    r"(://)[^/\s@]+(?=@)",
    r"(hooks\.slack\.com/|/api/webhooks/)\S+",
    r"()(?<![a-z0-9])(?:hf_[a-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|dapi|AIza|wandb_v1_)[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.[\w.-]+)",
)
# Every match of the patterns holds one of these. Most commands have none, and are spared the time to compile them.
_CLUES = (
    "token secret pass pw pat auth sig dsn key cred cookie hook notify login bearer :// "
    "hf_ ghp_ gho_ ghu_ ghs_ ghr_ sk- xox dapi aiza akia asia eyj wandb_"
)


def _has_clue(text: str) -> bool:
    lowered = text.lower()
    return any(clue in lowered for clue in _CLUES.split())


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
