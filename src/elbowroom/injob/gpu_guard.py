"""Follows a process's steps on CUDA, allows the rescue once they are steady, and tells the supervisor what it sees.

A step ends with an optimizer's. In a job that has no optimizer, half a second of work counts as one.
"""

import _thread
import atexit
import functools
import os
import sys
import threading
import time

from . import channel
from .gpu_library import REFUSALS, Library, uuid_of
from .gpu_placement import Placement
from .gpu_rules import Pace, Steadiness

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

torch = sys.modules["torch"]  # type: Any

_POLL_S = 0.5


class GpuGuard:
    """Follows the job's steps, and decides when the rescue is armed and when it gives up."""

    def __init__(self, probes: "list[object]") -> None:
        self._probes = probes
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._is_on = True
        self._began = self._stepped_at = time.monotonic()
        self._is_training = False
        self._stepped = set()  # type: set[int]  # the optimizers since the last step
        self._step = self._work = 0
        self._steadiness = Steadiness()
        self._is_steady = self._has_joined = self._has_given_up = self._has_graphs = False
        self._pace = Pace()
        self._library = None  # type: Library | None
        self._placement = None  # type: Placement | None
        self._phase = "roomy"
        self._rescues = self._most_host_bytes = 0
        self._report_due = 0.0
        after_optimizer = torch._disable_dynamo(lambda *args: self._after_optimizer(args[0]))  # it marks a function
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_optimizer)
        self._watch_captures(torch.cuda.CUDAGraph)
        if torch.cuda.get_allocator_backend() == "native":
            torch._C._cuda_attach_out_of_memory_observer(self._on_error)
        atexit.register(self._safely, self._stop)
        _thread.start_new_thread(self._poll_forever, ())  # unlike a Thread, it shows in none of the job's lists

    def update_permission(self) -> None:
        if self._library:
            is_wanted = self._is_on and self._is_steady and not (self._probes or self._has_given_up)
            self._library.state.may_rescue = is_wanted and channel.may_act()
            self._library.state.is_benchmarking = bool(torch.backends.cudnn.benchmark)

    def _safely(self, function: "Callable[..., None]", *args: "Any") -> None:
        if os.getpid() != self._pid:  # a fork has no CUDA, and may have the lock for ever
            return
        with self._lock:
            try:
                if self._is_on:
                    function(*args)
            except Exception as error:
                self._is_on = False
                self.update_permission()
                if self._library:
                    text = "the GPU rescue is switched off after an error ({}); the job goes on"
                    channel.say(text.format(repr(error)[:200]), once="gpu error")

    def _stop(self) -> None:
        """Ends the polling thread. A thread that is inside torch while the interpreter ends would abort the process."""
        self._report()
        self._is_on = False

    def _watch_captures(self, graph_class: "Any") -> None:
        """Hooks the capture of CUDA graphs.

        A capture gets its error, since host RAM would slow every replay, and nothing may be freed during one.
        """
        begin, end = graph_class.capture_begin, graph_class.capture_end

        def note(is_capturing: bool) -> None:
            if is_capturing:
                self._has_graphs = True
                self._probes.append(graph_class)
            elif graph_class in self._probes:
                self._probes.remove(graph_class)
            self.update_permission()

        @functools.wraps(begin)
        def capture_begin(*args: "Any", **kwargs: "Any") -> "Any":
            self._safely(note, True)
            try:
                return begin(*args, **kwargs)
            except BaseException:
                self._safely(note, False)
                raise

        @functools.wraps(end)
        def capture_end(*args: "Any", **kwargs: "Any") -> "Any":
            try:
                return end(*args, **kwargs)
            finally:
                self._safely(note, False)

        graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end

    # Steps

    def _after_optimizer(self, optimizer: "Any") -> None:
        """Counts a step. Of several optimizers, the one that comes round again marks the step."""
        if not self._stepped or id(optimizer) in self._stepped:
            self._stepped.clear()
            self._safely(self._after_step, optimizer, 1)
        self._stepped.add(id(optimizer))

    def _poll_forever(self) -> None:
        while self._is_on:
            time.sleep(_POLL_S)
            self._safely(self._poll)

    def _poll(self) -> None:
        self.update_permission()
        if self._is_training or _has_optimizer(torch.optim.Optimizer):
            self._begin_training()
            self._note_rescues()
            if not self._step and time.monotonic() >= self._report_due:
                self._report()
            return
        work = sum(stats["allocated_bytes"]["all"]["allocated"] for stats in _memory_stats().values())
        if work > self._work:
            self._after_step(None, work - self._work)
        self._work, self._stepped_at = work, time.monotonic()

    def _begin_training(self) -> None:
        """Starts the count of steps again.

        What the job did before it had an optimizer does not show that training fits.
        """
        if not self._is_training:
            self._is_training, self._is_steady, self._step = True, False, 0
            self._steadiness = Steadiness()
            self._pace.forget()
            self.update_permission()

    def _after_step(self, optimizer: "Any", work: int) -> None:
        if optimizer:
            self._begin_training()
        state = self._library.state if self._library else None
        is_aided = bool(state and (state.is_short or state.host_bytes))
        if not self._probes:
            if not self._is_steady:
                self._check_steadiness()
            if is_aided:
                self._tend(optimizer)
        self._step += 1
        now = time.monotonic()
        self._pace.step(now - self._stepped_at, work, is_aided)
        self._stepped_at = now
        if is_aided:
            self._judge(now)
        elif self._phase in ("rescued", "lasting"):  # a whole step has needed no help
            self._enter("roomy")
        if now >= self._report_due:
            self._report(is_between_steps=bool(optimizer))

    def _check_steadiness(self) -> None:
        stats = _memory_stats().values()
        peak_bytes = sum(each["allocated_bytes"]["all"]["peak"] for each in stats)
        self._is_steady = self._steadiness.step(peak_bytes, sum(each["num_ooms"] for each in stats))
        if self._is_steady and not self._has_joined:
            self._has_joined = True
            self._join()
        self.update_permission()

    def _join(self) -> None:
        if torch.version.hip or torch.cuda.get_allocator_backend() != "native":
            return
        grant = channel.ask({"type": "gpu_join"})
        if not grant:
            return
        try:
            self._library = Library(grant["board"], grant["slot"])
        except (OSError, ValueError):
            text = "this PyTorch cannot be rescued from a full GPU, so its GPU memory is only watched"
            channel.say(text, once="gpu unhooked")
            return
        self._placement = Placement(self._library)
        self._pace.wait_s = grant["wait_s"]
        pools = (tuple(segment.get("segment_pool_id", (0, 0))) for segment in torch.cuda.memory_snapshot())
        self._has_graphs |= any(pool != (0, 0) for pool in pools)  # captured before `guard()`

    # A job that has been rescued

    def _note_rescues(self) -> None:
        if not self._library:
            return
        state = self._library.state
        self._most_host_bytes = max(self._most_host_bytes, state.peak_host_bytes)
        if state.rescues != self._rescues and self._phase == "roomy":
            self._enter("rescued")
        self._rescues = state.rescues

    def _tend(self, optimizer: "Any") -> None:
        assert self._library and self._placement
        self._note_rescues()
        # Waiting for the card in the middle of a step could lock up ranks that wait for each other.
        if optimizer or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            self._placement.has_graphs = self._has_graphs
            with torch.cuda.device(self._library.state.device):
                self._placement.after_step(self._step, optimizer)

    def _judge(self, now: float) -> None:
        assert self._library and self._placement
        state = self._library.state
        self._most_host_bytes = max(self._most_host_bytes, state.host_bytes)
        if self._has_given_up:
            return
        if self._pace.is_too_slow(now - self._began):
            self._has_given_up = True
            self.update_permission()
            self._enter("gave-up")
            torch.cuda.empty_cache()
        elif self._placement.is_lasting and self._phase != "lasting":
            self._enter("lasting")

    # Reports

    def _enter(self, phase: str) -> None:
        self._phase = phase
        self._report()

    def _report(self, is_between_steps: bool = False) -> None:
        now = time.monotonic()
        self._report_due = now + max(_POLL_S, (now - self._began) / 200)
        stats = _memory_stats()
        if not stats:
            return
        state = self._library.state if self._library else None
        is_short = state and state.rescues and state.device in stats
        device = state.device if state and is_short else max(stats, key=lambda each: _reserved(stats[each]))
        message = self._about("gpu_job", device, stats[device])
        message.update(
            peak_bytes=stats[device]["allocated_bytes"]["all"]["peak"],
            is_between_steps=is_between_steps,
            phase=self._phase,
            host_bytes=max(state.host_bytes, state.peak_host_bytes * (self._phase == "rescued")) if state else 0,
            peak_host_bytes=self._most_host_bytes,
            lost_s=round(self._pace.lost_s, 3),
            slowdown=self._pace.slowdown,
            has_other_plans=bool(state and state.refused_workspaces),
        )
        channel.tell(message)

    def _on_error(self, device: int, request_bytes: int, total_bytes: int, free_bytes: int) -> None:
        """Reports an error that torch is about to throw. This may be on autograd's thread, so it takes no lock."""
        try:
            message = self._about("gpu_error", device, torch.cuda.memory_stats_as_nested_dict(device))
            message.update(request_bytes=request_bytes, free_bytes=free_bytes, refusal=self._refusal())
            channel.tell(message)
        except Exception:  # it would take the place of torch's own error
            pass

    def _refusal(self) -> "str | None":
        if self._probes:
            return "probing"
        if self._has_given_up:
            return "too-slow"
        if not self._is_steady:
            return "never-fitted"
        if not (self._library and self._library.state.may_rescue):
            return "off"
        refusal = REFUSALS[self._library.state.refusal]  # type: str | None
        self._library.state.refusal = 0
        return refusal

    def _about(self, kind: str, device: int, stats: "dict[str, Any]") -> "dict[str, Any]":
        return {
            "type": kind,
            "rank": channel.rank(),
            "gpu": device,
            "uuid": uuid_of(device),
            "step": self._step if self._is_training else None,
            "total_bytes": torch.cuda.get_device_properties(device).total_memory,
            "allocated_bytes": stats["allocated_bytes"]["all"]["current"],
            "reserved_bytes": _reserved(stats),
        }


def _memory_stats() -> "dict[int, dict[str, Any]]":
    """torch's figures for the devices that this process has allocated on."""
    every = {device: torch.cuda.memory_stats_as_nested_dict(device) for device in range(torch.cuda.device_count())}
    return {device: stats for device, stats in every.items() if stats and stats["allocated_bytes"]["all"]["allocated"]}


def _reserved(stats: "dict[str, Any]") -> int:
    return int(stats["reserved_bytes"]["all"]["current"])


def _has_optimizer(kind: "Any") -> bool:
    """Whether the job has made an optimizer.

    torch marks the `step` of a class when the first of its optimizers is made.
    """
    return hasattr(kind.step, "hooked") or any(map(_has_optimizer, kind.__subclasses__()))
