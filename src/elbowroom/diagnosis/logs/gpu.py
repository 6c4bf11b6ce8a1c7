"""Why a GPU was full, by the figures in torch's message, by the traceback and by how far the job had come."""

import re
from itertools import pairwise
from typing import NamedTuple

from elbowroom.diagnosis.logs.findings import Finding
from elbowroom.diagnosis.logs.progress import Count, JobProgress
from elbowroom.diagnosis.logs.sizes import SIZE, size_in, size_of
from elbowroom.diagnosis.verdict import Pattern
from elbowroom.units import GIB, MIB

_REPORT_LENGTH = 2000
_DRIVER_BYTES = 2.5 * GIB  # the most that a CUDA context takes; older messages count it as nobody's
_NEAR_PIDS = 64  # a launcher starts its ranks one after another
_PROVEN_STEPS = 10  # after so many, the job is known to fit
_FUNCTION = re.compile(r"\bin ([\w.<>]{1,80})")
_EVALUATES = re.compile(r"(?<![a-z])(?:eval|evaluat\w{1,3}|val|valid|validat\w{1,3}|test)(?![a-z])")
_PREDICTS = re.compile(r"predict|infer")
_IN_A_STEP = re.compile(r"forward|_call_impl|loss|train(?:ing)?_step")
_MEMORY_SHOWN = re.compile(
    r"(?:(?:gpu|cuda|max|peak)[ _]?mem\w{0,4}|vram|allocated)[a-z_ ()\"']{0,16}[:=]? ?(\d{1,12}(?:\.\d{1,9})?)"
)
_KEPT = "Look for tensors that are kept from step to step, such as a loss that is summed without .item() or .detach()."


class _Report(NamedTuple):
    """torch's figures, in bytes."""

    asked: float
    total: float
    free: float
    tensors: float
    gaps: float  # reserved by torch, and unused
    others: float  # held by other processes
    allowed: float


def _read_report(text: str) -> _Report | None:
    total = size_in("# total capacity", text) or size_in("total capaci?ty of #", text)
    if not total or "allocated" not in text:
        return None
    free, tensors = size_in("# (?:is )?free", text), size_in("# (?:already|is) allocated", text)
    gaps = size_in("# is reserved by", text) or max(size_in("# reserved in total", text) - tensors, 0)
    # In a container torch does not know its own pid, and lists itself among the others.
    listed = [size_of(match) for match in re.finditer(rf"process \d+ has {SIZE}", text)]
    itself = min((size for size in listed if 0 <= size - tensors - gaps < _DRIVER_BYTES), default=0)
    own = size_in("this process has #", text) or itself or tensors + gaps + _DRIVER_BYTES
    others = max(total - free - own, 0)
    return _Report(size_in("allocate #", text), total, free, tensors, gaps, others, size_in("# allowed", text))


def _amount(size: float) -> str:
    """A size in the units of torch's message, which is quoted beside it."""
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def _balance(report: _Report) -> list[str]:
    rest = report.total - report.tensors - report.gaps - report.free
    if rest < 0:  # torch also counts tensors whose memory a server has put to sleep
        return []
    return [
        f"The job asked for {_amount(report.asked)} more, and {_amount(report.free)} of {_amount(report.total)} was "
        f"free. Its tensors held {_amount(report.tensors)}, torch's unused reserve {_amount(report.gaps)}, and the "
        f"driver or other processes {_amount(rest)}."
    ]


def _shares_with_a_rank(finding: Finding, text: str) -> bool:
    whole = finding.log.lower
    if not re.search(r"\[rank ?\d|local_rank|torchrun", whole):
        return False
    holders = {int(pid) for pid in re.findall(r"process (\d{1,9}) has", text)}
    if not holders:
        return bool(re.search(r"\[rank ?[1-9]", finding.line.text)) and "gpu 0" in text
    named = {int(pid) for pid in re.findall(r"(?:pid[:= ]{1,2}|process )(\d{1,9})", whole)}
    ranks = {int(pid) for pid in re.findall(r"(?:pid[:= ]{1,2}|sending process )(\d{1,9})", whole)}
    if "this process has" in text:
        ranks |= named - holders  # each rank lists the other
    return any(abs(holder - rank) < _NEAR_PIDS for holder in holders for rank in ranks)


class _Blame(NamedTuple):
    """What torch's figures show."""

    reason: str  # a clause
    cure: str = ""
    pattern: Pattern | None = None
    fixes: tuple[str, ...] = ()


def _blame_by_figures(finding: Finding, report: _Report, text: str) -> _Blame | None:
    if report.asked > report.total / 2:
        size = "more than all" if report.asked > report.total else "over half"
        fix = "Shrink what sets that tensor's size: the sequence length, the image size or the batch."
        return _Blame(f"one tensor of {_amount(report.asked)} was asked for, which is {size} of it", fixes=(fix,))
    if report.others > report.total / 5 and report.others + report.free > report.asked:
        return _blame_others(finding, report, text)
    if report.allowed and report.free > report.asked + report.total / 10:
        cure = "Raise the fraction that is given to torch.cuda.set_per_process_memory_fraction, or remove that call."
        return _Blame(f"the job limits itself to {_amount(report.allowed)} of it", cure)
    if report.gaps > report.total / 10 and report.gaps + report.free > report.asked:
        return _blame_gaps(finding, report, text)
    return None


def _blame_others(finding: Finding, report: _Report, text: str) -> _Blame:
    if _shares_with_a_rank(finding, text):
        cure = "Give each rank its own GPU: call torch.cuda.set_device(local_rank) before anything uses CUDA."
        return _Blame(f"{_amount(report.others)} of it is held by what seems to be another rank of this job", cure)
    cure = "Choose a free GPU with CUDA_VISIBLE_DEVICES, or end the other processes on this one if they are yours."
    return _Blame(f"other processes hold {_amount(report.others)} of it", cure, "neighbour")


def _blame_gaps(finding: Finding, report: _Report, text: str) -> _Blame | None:
    if "expandable_segments: memory mapping failed" in finding.log.lower:  # the cure is in use already
        return None
    setting = "PYTORCH_ALLOC_CONF" if "pytorch_alloc_conf" in text else "PYTORCH_CUDA_ALLOC_CONF"
    older = " (before torch 2.1, max_split_size_mb:128)" if "already allocated" in text else ""
    cure = f"Set {setting}=expandable_segments:True{older}, which lets torch join those pieces."
    reason = f"{_amount(report.gaps)} of it lay unused in pieces too small for the request"
    return _Blame(reason, cure, finding.pattern or "fragmentation")


def _evaluating_frame(finding: Finding) -> int | None:
    """Where the traceback enters an evaluation. A function inside a training step is none, whatever its name."""
    if any("backward" in frame.text for frame in finding.frames):
        return None
    is_training = False
    for frame in reversed(finding.frames):
        called = _FUNCTION.search(frame.text) if re.search(r"\.py|File |ipython-input", frame.text) else None
        name = called[1].lower().rpartition(".")[2] if called else ""
        if "train" not in name and (_EVALUATES.search(name) or (_PREDICTS.search(name) and not is_training)):
            return frame.start
        if _IN_A_STEP.search(name):
            return None
        is_training = is_training or "train" in name or name == "fit"
    return None


def _growth(progress: JobProgress, end: int) -> str:
    """The job's own figures for its GPU memory, if they rose throughout. A warm-up rises only at first."""
    shown = [float(match[1]) for match in _MEMORY_SHOWN.finditer(progress.log.lower, 0, end)]
    if len(shown) < 6:
        return ""
    samples = [shown[(len(shown) - 1) * fifth // 5] for fifth in range(6)]
    if samples[-1] > samples[1] * 1.2 and all(earlier < later for earlier, later in pairwise(samples)):
        return f"The memory figure that the job prints rose throughout, from {shown[0]:g} to {shown[-1]:g}."
    return ""


def _add_when(finding: Finding) -> None:
    """What the job was doing, or how far it had come, with the fixes for that."""
    progress = finding.log.progress
    frames = " ".join(frame.text for frame in finding.frames)
    if (position := _evaluating_frame(finding)) is not None:
        has_no_grad = re.search("decorate_context|evaluation_loop|keras|jax", frames)
        no_grad = "" if has_no_grad else ", and make sure that it runs under torch.no_grad()"
        finding.during = "during evaluation"
        finding.fixes = (f"Lower the batch size or input size used for evaluation{no_grad}.",)
        finding.clues.append((finding.log, position))
        return
    counts = progress.counts(0, finding.position)
    if not counts:
        return
    last = counts[-1]
    start = counts[0] if "resum" in finding.log.lower else Count(1, 0)
    if last.epoch > max(start.epoch, 1) or last.step >= start.step + _PROVEN_STEPS:
        finding.during = f"after {last}"
        if growth := _growth(progress, finding.position):
            finding.pattern, finding.fixes = "growth", (_KEPT,)
            finding.notes.append(growth)
        else:
            finding.notes.append("The earlier steps fitted, so this one needed more, or memory had been building up.")
            finding.fixes = ("Cap the size of the longest inputs, or lower the batch size a little.", _KEPT)
    elif last.epoch <= 1 and re.search(r"\b0/\d", finding.log.original[progress.steps[0] : finding.position]):
        finding.during = "in the first steps" if last.step else "at the first step"


def refine(finding: Finding) -> None:
    """Adds to a finding of a full GPU what the log shows of the reason."""
    if not finding.during and not finding.fixes and not finding.says:
        _add_when(finding)
    message = finding.log.lower[finding.line.start : finding.line.start + _REPORT_LENGTH]
    text = " ".join(message.partition("tried to allocate")[2].partition("tried to allocate")[0].split())
    report = _read_report(f"allocate {text}")
    if not report:
        # CUDA's own wording comes from outside torch's allocator: most often, no context could be made.
        if "CUDA error: out of memory" in finding.line.text and not finding.notes:
            finding.cure = "See with `nvidia-smi` whether other processes fill that GPU; if so, choose a free one."
        return
    finding.has_figures = True
    if blame := _blame_by_figures(finding, report, text):
        finding.cure, finding.fixes = blame.cure, blame.fixes or finding.fixes
        finding.pattern = blame.pattern or finding.pattern
        finding.says = " ".join(filter(None, ["The GPU's memory ran out", finding.during])) + f": {blame.reason}."
        finding.notes = finding.notes if finding.pattern == "growth" else []
    finding.notes += _balance(report)
