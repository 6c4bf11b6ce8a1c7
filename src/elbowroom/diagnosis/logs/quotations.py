"""Tells a program's reports from what it only shows: source code, advice, data and a model's prose.

All of these name errors that never happened.
"""

import re
from itertools import islice

from elbowroom.diagnosis.logs.lines import Line, is_code, level_of
from elbowroom.diagnosis.logs.log import Log

_LONGEST_STATEMENT = 40  # lines
_FRAME = re.compile(r"(?<=  )File \"[^\"\r\n]{1,400}\", line \d{1,7}(?:, in [\w<>.]{1,200})?")
_FRAME_NAMES = re.compile(
    r"File \"[^\"\r\n]{1,400}\", line \d{1,7}(?:,? in [\w<>.]{1,200})?"
    r"|(?<!\S)\S{1,400}\.py(?::\d{1,7},?)? in [\w<>.]{1,200}"
    r"|^\s{0,40}at [\w$.<>]{1,300}\("
)
_EXCEPTION = re.compile(r"\s{0,200}[\w.]{0,120}(?:Error|Exception)(?::|\s{0,80}$)")
_NUMBERED = re.compile(r"[\s>]{0,12}?(?P<arrow>-{1,6}>|\u2771)? {0,8}(?:\d{1,5}|\(\.\.\.\))(?: |$)")
# These exceptions quote a name or a datum of the program's, which may read like anything.
_QUOTES_DATA = re.compile(
    r"(?:Key|Attribute|Name|Type|Index|Syntax|ModuleNotFound|UnboundLocal|FileNotFound|FileExists|Permission"
    r"|IsADirectory)Error: |cannot import name|could not convert|invalid literal|unrecognized arguments"
)
_OPEN_QUOTE = re.compile(r"(?<!\w)(['\"`])(?:(?!\1).){0,300}$")
_ERROR_NAME = re.compile(r"(?:Error|Exception): \S")
_ERROR_NAME_LENGTH = 40
_OWN_LINE = re.compile(r"(?:^|[\s\]:])elbowroom: |^verdict[ :]|^\s{1,4}(?:fix \d|line \d{1,12}|also possible): ")
_ADVISED = re.compile(
    r"(?:(?<!\bas )\bif (?:you|it|we|your|this|there|the \w{1,20})\b|\bif (?:an? )?(?:cuda |gpu )?(?:out.of.)?$"
    r"|\bin case\b|\bto (?:avoid|prevent)\b"
    r"|(?:\bmay|\bmight|\bcan|\bcould|\bwould|\bwill|\bnot|n't) (?:also )?(?:cause|lead|result|trigger)\b)"
    r"[^.:!;]{0,70}$|\btest_\w{1,80}\[[^\]]{0,200}$|causes(?: include)?[.:] \(1\)"
)
_SUPPOSED = re.compile(
    r"(?:\b(?:when|whenever) (?:you|it|we|your|this|there|the \w{1,20})\b|\bavoid|\bprevent|\brisk"
    r"|\b(?:may|might|can|could|would|will) (?:also )?(?:run|be|get|see|hit|fail)\b"
    r"|\b(?:no|not|never|without)(?: an| any| a| be| run| running)? $|\bon $|\bchecking\b|\bcheck (?:for|if))"
    r"[^.:!;]{0,70}$"
)
# What programs put before a text that they were given or that a model wrote.
_LABEL = re.compile(
    r"(?:\b|_)(?:prompt|sample|question|answer|completion|response|generat(?:ed|ion)|title|prediction|query|input"
    r"|assistant|reference|hypothesis|caption|translation|decoded|model output)(?:[ _#]{1,2}(?:\d{1,9}|text|output))?"
    r"[\"'\]]?(?:[:=]| ?-{3})|<\|\w{1,20}\|>|\[/?inst\]|<think>|^[hdst]-\d{1,9}\t"
)
_COMPLAINT = re.compile("error|exception|fail|fatal")
_LABEL_REACH = 8  # lines
# People, explanations and Markdown, none of which a program's own report of an error has.
_NARRATIVE = re.compile(
    r"(?<![\w/.-])(?:[Ii](?:\\?'m|\\?'ve| am| was| have| had| got| get| keep| think| ran)"
    r"|[Mm]y|[Ss]?[Hh]e|[Hh]is|[Hh]er|[Oo]ur|[Tt]hey|means that"
    r"|(?:happens|occurs) (?:when|because|if)|[Ff]or example|[Oo]nce upon|said)[ ,]|\*\*\w+ .{1,80}\*\*"
)
_REPORT = re.compile(r"\W{0,9}(?:Killed|[\w./-]{1,80}: (?:error|line \d|cannot|failed)|terminate called|what\(\))")


def _is_under_a_frame(log: Log, line: Line) -> bool:
    """Whether a line is a frame's code, which Python indents two columns past `File`, whatever the lines' prefix."""
    if _EXCEPTION.match(line.message):
        return False
    statement = [line]
    for earlier in islice(log.above(line), _LONGEST_STATEMENT):
        if frame := _FRAME.search(earlier.text):
            indent = slice(frame.start() - 2, frame.start() + 2)
            return all(each.text[indent] == "    " for each in statement)
        if "    " not in earlier.text:
            return False
        statement.append(earlier)
    return False


def _is_in_a_listing(log: Log, line: Line) -> bool:
    """Whether a line is among the numbered ones that IPython and rich show around the one that failed."""
    if not (own := _NUMBERED.match(line.message)):
        return False
    for neighbours in (log.above(line), log.below(line)):
        for neighbour in islice(neighbours, _LONGEST_STATEMENT):
            if not (numbered := _NUMBERED.match(neighbour.message)):
                break
            if numbered["arrow"]:
                return True
    return bool(own["arrow"])


def _is_program_text(log: Log, line: Line, position: int) -> bool:
    """Whether `position` lies in source code, in the name of a file or function, or in data that an error quotes."""
    column = position - line.start
    before = line.text[:column]
    if any(frame.start() < column < frame.end() for frame in _FRAME_NAMES.finditer(line.text)):
        return True
    if (error := _QUOTES_DATA.search(before)) and _OPEN_QUOTE.search(before, error.end()):
        return True
    if _is_under_a_frame(log, line):
        return True
    # Where a traceback was run together, its last line of code and the error share a line.
    errors = list(_ERROR_NAME.finditer(line.text, 0, column + _ERROR_NAME_LENGTH))
    if errors and not any(line.text.count(quote, 0, errors[-1].start()) % 2 for quote in "\"'"):
        return is_code(line.text[errors[-1].start() :])
    return is_code(line.message) or _is_in_a_listing(log, line)


def _is_prose(log: Log, line: Line, before: str) -> bool:
    """Whether this is text that the job handles: it has a label, stands under one, or reads like a story."""
    if label := _LABEL.search(before):
        return not _COMPLAINT.search(before, 0, label.start()) and not log.frames_above(line)
    if _REPORT.match(line.message) or log.frames_above(line):
        return False
    is_error = level_of(Line(0, line.text[: len(before) + _ERROR_NAME_LENGTH])) == "error"
    if story := _NARRATIVE.search(line.text):
        return not is_error or level_of(Line(0, line.text[: story.start()])) != "error"
    if (
        is_error
        or _COMPLAINT.search(before.rpartition(":")[0])
        or not re.search(r"(?: [a-z]{1,20},?){4}.{0,600}[.!?]", line.text)
    ):
        return False
    return any(_LABEL.search(earlier.text.lower()) for earlier in islice(log.above(line), _LABEL_REACH))


def is_quoted(log: Log, line: Line, position: int) -> bool:
    """Whether the words at `position` are no report of the program's. elbowroom's own lines quote errors, too."""
    before = line.text[: position - line.start].lower()
    if is_own(line) or _is_program_text(log, line, position) or _is_prose(log, line, before):
        return True
    # An error may hedge about its own reason ("might be caused by"), but a line that is no error only warns of one.
    is_raised = re.search(r"(?:Error|Exception)\b|Errno", line.text) and level_of(line) == "error"
    return bool(_ADVISED.search(before[-400:]) or (not is_raised and _SUPPOSED.search(before[-400:])))


def is_own(line: Line) -> bool:
    return bool(_OWN_LINE.search(line.text[:200]))
