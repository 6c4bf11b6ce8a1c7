"""Tells the supervisor how long the run is, from the Hugging Face Trainer and from Lightning, and Lightning's best.

It wraps the place where each calls its callbacks. A callback of our own would show in the job's logs and checkpoints.
"""

import functools
import math
import os
import time
import weakref

from . import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_LIGHTNING_DEFAULT_EPOCHS = 1000  # what it uses when the user gave no length


class _Reporter:
    """Reports at the start of a step, when every save of the steps before it is over."""

    def __init__(self, source: str, describe: "Callable[..., dict[str, Any] | None]") -> None:
        self._source = source
        self._describe = describe
        self._first = None  # type: tuple[float, int, int] | None
        self._due = 0.0

    def begin(self) -> None:
        self._first, self._due = None, 0.0

    def step(self, *subjects: "Any") -> None:
        if time.monotonic() >= self._due:
            self._report(subjects, has_ended=False)

    def end(self, *subjects: "Any") -> None:
        self._report(subjects, has_ended=True)

    def _report(self, subjects: "tuple[Any, ...]", has_ended: bool) -> None:
        now = time.monotonic()
        try:
            report = self._describe(*subjects) if channel.is_guarded() else None
            if report is None:
                self._due = now + 60
                return
            kept = report.pop("kept", 0)
            began, first_step, report["inherited"] = self._first = self._first or (now, report["step"], kept)
            self._due = now + max(0.25, (now - began) / 16)  # thins out, so that a month's reports fit in the journal
            done, total = report["step"] - first_step, report["total_steps"]
            left_s = (now - began) / done * (total - report["step"]) if done > 0 and total else None
            if has_ended:
                report["saves_left"], left_s = 0, 0.0
            at = time.time()
            report.update(type="progress", source=self._source, at=at, ends_at=None if left_s is None else at + left_s)
            channel.tell(report)
        except Exception:  # a version that keeps these things elsewhere
            self._due = math.inf


def _describe_trainer(args: "Any", state: "Any") -> "dict[str, Any] | None":
    if not state.is_local_process_zero:
        return None
    step, total = int(state.global_step), int(state.max_steps)
    strategy = getattr(args.save_strategy, "value", args.save_strategy)
    saves_left = None
    if strategy == "steps" and total > 0:
        every = int(getattr(state, "save_steps", None) or args.save_steps)
        saves_left = math.ceil(total / every) - step // every  # the last step is saved too
    elif strategy == "epoch" and 0 < state.num_train_epochs <= total:  # a stream without a length has "endless" epochs
        saves_left = math.ceil(state.num_train_epochs) - math.floor((state.epoch or 0) + 1e-6)
    limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
    if limit == 1 and args.load_best_model_at_end:
        limit = 2  # the best is kept beside the newest
    names = os.listdir(args.output_dir) if limit and os.path.isdir(args.output_dir) else []
    return {
        "kept": sum(name.startswith("checkpoint-") for name in names),
        "step": step,
        "total_steps": total if total > 0 else None,
        "saves_left": saves_left,
        "save_limit": limit,
        "folder": os.path.realpath(args.output_dir),
    }


def _describe_lightning(trainer: "Any") -> "dict[str, Any] | None":
    import tempfile

    if trainer.local_rank != 0:
        return None
    per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    # `global_step` counts each optimizer of a GAN, so the length in epochs is measured in batches.
    step, total = int(trainer.global_step), math.inf
    if trainer.max_steps > 0:
        total = trainer.max_steps
    if trainer.max_epochs not in (None, -1, _LIGHTNING_DEFAULT_EPOCHS) and per_epoch < math.inf:
        total = min(total, math.ceil(per_epoch) * trainer.max_epochs * max(1, len(trainer.optimizers)))
    report = {"step": step, "total_steps": int(total) if total < math.inf else None, "staging": tempfile.gettempdir()}
    savers = [saver for saver in trainer.checkpoint_callbacks if getattr(saver, "save_top_k", 0) and saver.dirpath]
    if savers:
        saver = max(savers, key=lambda saver: math.inf if saver.save_top_k < 0 else saver.save_top_k)
        report["folder"] = os.path.realpath(saver.dirpath)
        report["kept"] = len(saver.best_k_models) or int(bool(saver.best_model_path))
        report["save_limit"] = saver.save_top_k if saver.save_top_k > 0 else None
        if total < math.inf:
            report["saves_left"] = _lightning_saves_left(trainer, saver, int(total), per_epoch)
    return report


def _lightning_saves_left(trainer: "Any", saver: "Any", total: int, per_epoch: float) -> "int | None":
    if saver._every_n_train_steps:
        return int(total // saver._every_n_train_steps - trainer.global_step // saver._every_n_train_steps)
    # Otherwise it saves after each validation, which need not come once an epoch.
    is_each_epoch = trainer.check_val_every_n_epoch == 1 and repr(trainer.val_check_interval) == "1.0"
    if not (saver.every_n_epochs and is_each_epoch and per_epoch < math.inf):
        return None
    epochs = math.ceil(total / math.ceil(per_epoch) / max(1, len(trainer.optimizers)))
    return int(epochs // saver.every_n_epochs - trainer.current_epoch // saver.every_n_epochs)


def _tell_best(trainer: "Any", token: str, saving: "Any", earlier: "list[str]") -> "list[str]":
    """Waits for the answer, so that the supervisor knows before the save can run out of room."""
    try:
        chosen = [getattr(saver, "best_model_path", "") for saver in trainer.checkpoint_callbacks]
        paths = [_real_name(path) for path in chosen if path]
        folder = os.path.dirname(_real_name(saving))
        channel.ask({"type": "best", "trainer": token, "folder": folder, "paths": paths + earlier})
        return paths
    except Exception:  # a version that keeps these things elsewhere; the supervisor then spares them all
        return earlier


def _real_name(path: "Any") -> str:
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _report_best(trainer_class: "Any") -> None:
    """With `save_weights_only`, only the running callback knows which save is the best."""
    original = trainer_class.save_checkpoint
    told = weakref.WeakKeyDictionary()  # type: weakref.WeakKeyDictionary[Any, tuple[str, list[str]]]

    @functools.wraps(original)
    def save_checkpoint(trainer: "Any", filepath: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        if not channel.is_guarded() or type(trainer).__hash__ is None:
            return original(trainer, filepath, *args, **kwargs)
        token, earlier = told.get(trainer) or (os.urandom(8).hex(), [])
        _tell_best(trainer, token, filepath, earlier)  # the best so far counts until the new one is whole
        result = original(trainer, filepath, *args, **kwargs)
        told[trainer] = token, _tell_best(trainer, token, filepath, [])
        return result

    trainer_class.save_checkpoint = save_checkpoint


def _before(owner: "Any", name: str, note: "Callable[..., object]") -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def noted(*args: "Any", **kwargs: "Any") -> "Any":
        note(*args)
        return original(*args, **kwargs)

    setattr(owner, name, noted)


def install(module: "ModuleType") -> None:
    if hasattr(module, "CallbackHandler"):
        reporter = _Reporter("transformers", _describe_trainer)
        # Not `call_event`, which SetFit replaces.
        _before(module.CallbackHandler, "on_train_begin", lambda *args: reporter.begin())
        _before(module.CallbackHandler, "on_step_begin", lambda *args: reporter.step(*args[1:3]))
        _before(module.CallbackHandler, "on_train_end", lambda *args: reporter.end(*args[1:3]))
        return
    reporter = _Reporter("lightning", _describe_lightning)

    def note(trainer: "Any" = None, hook: str = "", *rest: "Any") -> None:
        if hook == "on_train_batch_start":
            reporter.step(trainer)
        elif hook == "on_train_start":
            reporter.begin()
        elif hook == "on_train_end":
            reporter.end(trainer)

    # A method of the Trainer before Lightning 2.
    _before(
        module.Trainer if hasattr(module.Trainer, "_call_callback_hooks") else module.call, "_call_callback_hooks", note
    )
    _report_best(module.Trainer)
