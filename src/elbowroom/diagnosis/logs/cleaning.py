"""Undoes what terminals, loggers and pasting do to a log.

Line feeds are kept as they are, so line numbers stay true. A carriage return marks every other break: one that a
progress bar made, one that JSON escaped, or one that was lost when a traceback was run together.
"""

import json
import re
from itertools import pairwise

_ESCAPE_CODE = re.compile(
    r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|#033|\^\[|\u241b|\ufffd)\[[0-9;?]{0,40}[A-Za-z]"
    r"|\x1b\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\x1b\(B|\[\d\d?(?:;\d{1,3}){0,8}m"
)
_LOOKALIKES = {
    **dict.fromkeys("\u2502\u2503\u00a0\u202f\u2009", " "),  # the sides of rich's boxes, and typographic spaces
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\0\ufeff\u200b", ""),
    **dict.fromkeys(["&#39;", "&#x27;", "\\u0027"], "'"),
    "\\ufffd": "\ufffd",  # how Python prints an undecodable byte to a console that lacks the mark
    "&quot;": '"',
    "&lt;": "<",
    "&gt;": ">",
    **dict.fromkeys(["#012", "#015"], "\r"),  # line breaks, as syslog and CloudWatch write them
}
_JSON_LINE = re.compile(r'(?m)^\{"[^\n]{1,200000}')
_MESSAGE_KEYS = frozenset({"log", "message", "msg", "text", "textPayload", "MESSAGE", "line", "event", "data"})
_LEVEL_KEYS = frozenset({"level", "levelname", "severity", "lvl"})
# Only where a Windows path cannot be meant: C:\new stays as it is.
_ESCAPED_BREAK = re.compile(r"\\{1,2}n(?=[ \"'\\\[A-Z]|[a-z_.]{1,60}\.[A-Z])")
_LOST_BREAK = re.compile(
    r' (?=File "|Traceback \(most|During handling of|The above exception|ERROR:[ a-z]|WARNING:[ a-z]|\[rank\d{1,5}\]:)'
    r"| (?=\[\d,\d{1,5}\](?:<std...>)?:|\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)"
)
# IPython heads a traceback with the exception's bare class, which misleads without the message at the foot.
_HEADING = re.compile(r"(?<!\w)[A-Za-z_]\w{0,80} {3,80}(?=Traceback \(most)")
_LONGEST_PASTE = 50_000
_TERMINAL_WIDTHS = range(79, 300)
_LINE_START = re.compile(r"[\u2500-\u257f|+]|Traceback|Killed|\s{0,4}File \"|[A-Z][\w.]{0,80}Error: ")
_LONGEST_PREFIX = 120
_NO_PREFIX = re.compile(r", line \d|recent call|Error|Warning|[Ee]xception|\d:\d\d:\d\d.{50}")
_AFTER_FRAME = re.compile(
    r"(, line \d{1,7}, in [^\r\n]{0,300}?) (?=[\w.]{0,80}[A-Z]\w{0,40}(?:Error|Exception|Warning)(?::|\s{0,2}$))", re.M
)
_AFTER_BAR = re.compile(r"((?:it/s|s/it|B/s|examples/s)[^\]\r\n]{0,200}\])(?=[^\r\n])")
# A shell prints its notice wherever the cursor is: over the start of a progress bar, or after an unfinished line.
_KILLED_MID_LINE = re.compile(
    r"Killed(?:(?<![^\r\n]Killed)(?=[^\r\n]{0,120}\|)|(?<=[a-z]Killed)(?<!TaskKilled)(?=\s{0,9}\Z))"
)


def _flattened(value: object, key: str = "") -> str:
    if isinstance(value, dict):
        level_first = sorted(value.items(), key=lambda item: item[0] not in _LEVEL_KEYS)
        return " ".join(_flattened(item, name) for name, item in level_first)
    if isinstance(value, list):
        return "\r".join(_flattened(item, key) for item in value)
    text = str(value).replace("\n", "\r")
    if key in _MESSAGE_KEYS or key in _LEVEL_KEYS:
        return text
    return f"{key}:\r{text}" if "\r" in text else f"{key}: {text}"


def _unwrapped(match: re.Match[str]) -> str:
    try:
        record = json.loads(match[0])
        if "log" in record and "stream" in record:  # Docker's wrapper adds nothing to the line that it wraps
            return _flattened(record["log"], "log").rstrip("\r")
        return _flattened(record)
    except (ValueError, RecursionError):
        return match[0]


def _with_lost_breaks(text: str) -> str:
    """Breaks a line before what should begin one, unless only a prefix (rank, time, level) stands before it."""
    pieces, start = [], 0
    for match in _LOST_BREAK.finditer(text):
        before = text[max(start, match.start() - _LONGEST_PREFIX) : match.start()]
        before = before.rpartition("\n")[2].rpartition("\r")[2]
        if len(before) == _LONGEST_PREFIX or _NO_PREFIX.search(before):
            pieces.append(text[start : match.start()])
            start = match.start()
    return "\r".join([*pieces, text[start:]])


def _without_hard_wraps(text: str) -> str:
    """Rejoins lines that a terminal cut at its width, even inside words. The line feeds move to the end of the line."""
    if len(text) > _LONGEST_PASTE:
        return text
    lines = text.split("\n")
    width = max(map(len, lines))
    # A logger's lines may have one length too, but then they also begin alike.
    cut = {
        index
        for index, (line, following) in enumerate(pairwise(lines))
        if len(line) == width and following and not _LINE_START.match(following) and line[:3] != following[:3]
    }
    if width not in _TERMINAL_WIDTHS or (len(cut) < 2 and width != 80):
        return text
    pieces, owed = [], 0
    for index, line in enumerate(lines):
        owed += 1
        pieces.append(line)
        if index not in cut:
            pieces.append("\n" * owed)
            owed = 0
    return "".join(pieces)[:-1]


def cleaned(text: str) -> str:
    text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    text = _ESCAPE_CODE.sub("", _JSON_LINE.sub(_unwrapped, text))
    text = _without_hard_wraps(text)
    for lookalike, plain in _LOOKALIKES.items():
        text = text.replace(lookalike, plain)
    text = _ESCAPED_BREAK.sub("\r", text).replace('\\"', '"')
    text = _with_lost_breaks(_HEADING.sub("", text) if " Traceback (most" in text else text)
    text = _KILLED_MID_LINE.sub(
        lambda match: "Killed\r" if text[match.start() - 1 : match.start()] in "\r\n" else "\rKilled", text
    )
    return _AFTER_BAR.sub("\\1\r", _AFTER_FRAME.sub("\\1\r", text))
