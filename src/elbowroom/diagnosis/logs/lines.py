"""One line of a log, and what can be told from it alone."""

import re
from typing import NamedTuple

LINE_REACH = 600  # how far a line is followed either way, so that a log of one line costs no more than any other
TRACEBACK_REACH = 12_000
_SPEAKER = re.compile(
    r"\[(?:rank|default)(?P<torch>\d{1,6})\]:|\[\d,(?P<mpi>\d{1,6})\](?:<std...>)?:|^ {0,4}(?P<srun>\d{1,4}): "
    r"|\([\w.]{0,60} ?pid=\d{1,8}[^)]{0,60}\)"
)
_LEVEL = re.compile(
    r"(?P<error>\b(?:ERROR|FATAL|CRITICAL|Error|error:|fatal)\b|\w(?:Error|Exception):|NCCL WARN|OP_REQUIRES failed"
    r"|(?:^|[ \[])[EF](?:\d{4,8} | \w{1,20}[/.]))"
    r"|(?P<warning>(?i:warn(?:ing)?\b)|will fail if|(?:^|[ \[])W(?:\d{4,8} | \w{1,20}[/.]))"
    r"|(?P<info>\b(?:INFO|DEBUG|[Hh]int|HINT|[Nn]ote|NOTE|[Tt]ip|TIP)\b|\[(?:info|debug)\]|^ ?(?:info|debug)\b"
    r"|(?:^|[ \[])I(?:\d{4,8} | \w{1,20}[/.]))"
)
_RELAYED_ERROR = re.compile(r"\w(?:Error|Exception): |\b(?:ERROR|FATAL|Error)\b")
_KILL = re.compile(
    r"\b(?:job|step|task|process|container|pod|worker|replica|executor|workload|kernel|session)s?\b[^\r\n]{0,80}?"
    r"(?<!be )(?<!get )(?<!not )\b(?:killed|evicted|put on hold|was held|removed by)\b"
    r"|\bkilled process\b|\bbeing killed\b"
)
_CODE = re.compile(
    r"(?:^|\s)(?:raise [\w.]{1,80}(?:\(|$)|except[ (]{1,2}[\w., ]{0,120}$|except [\w.(), ]{1,120}:\s{0,80}$)"
    r"|^\s{0,80}(?:(?:-{1,6}>|\u2771|>)? {0,8}\d{1,5} {1,80})?"
    r"(?:#{1,2} [a-z`(]|(?:el)?if [^\r\n]{0,200}(?: in |==|isinstance)"
    r"|(?:print|warnings\.warn|logger\.\w{1,9})\(|assert )"
    r"|^\s{0,80}(?:-{1,6}>|\u2771)? {0,8}\d{1,5} {1,80}(?:f?[\"']|# )"
)


class Line(NamedTuple):
    """A line, and its position in the cleaned log."""

    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_cut(self) -> bool:
        """Whether this may be only a stretch of a much longer line."""
        return len(self.text) >= LINE_REACH

    @property
    def speaker(self) -> re.Match[str] | None:
        """The prefix by which a launcher says which process printed the line."""
        return _SPEAKER.search(self.text[:120])

    @property
    def message(self) -> str:
        """The line without that prefix."""
        return self.text[speaker.end() :] if (speaker := self.speaker) else self.text


def level_of(line: Line) -> str | None:
    """The level of a line, by the first mark on it: "error", "warning" or "info"."""
    if "NCCL WARN" in line.text or "OP_REQUIRES failed" in line.text:  # errors, though printed as warnings
        return "error"
    if "from device: CUDA_ERROR_OUT_OF_MEMORY" in line.text:  # TensorFlow asks for all of it, then settles for less
        return "warning"
    mark = _LEVEL.search(line.text)
    if mark and mark.lastgroup == "info" and _RELAYED_ERROR.search(line.text, mark.end()):
        return "error"  # a launcher may relay all of its child's output at its own level
    return mark.lastgroup if mark else None


def reports_a_kill(line: Line) -> bool:
    return bool(_KILL.search(line.text.lower()))


def is_code(text: str) -> bool:
    """Whether this is source code that a traceback shows, which may name errors that never happened."""
    return bool(_CODE.search(text))
