"""How each framework lays out a save. Only data: `inspection` holds it against the disk.

Patterns are globs on a file's path inside the save, in which `*` also crosses folders. `a|b` means either, and a
leading `../` looks beside the save.
"""

import fnmatch
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

_WEIGHTS = "*.safetensors|*model*.bin|*model*.pt|*model*.pth|*model*.distcp|*weights*"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How one framework's saves are recognised, proved whole, and thinned."""

    name: str
    # What one save is. Each of these that is given has to hold.
    is_folder: bool
    called: str = "*"  # the save's own name
    holds: str = ""  # a file in it
    pickles: bytes = b""  # a key in its pickle
    # What marks it whole.
    needs: tuple[tuple[str, str], ...] = ()  # (what to call it when it is missing, its pattern)
    marks_its_end: bool = True  # False if more may follow those, which only the other saves can show
    tracker: str = ""  # a file beside the saves, which gets a save's number once that save is finished
    tracked: str = ""  # the name of the save with that number
    # Where the best is named: a file in the newest save or beside it. Lightning has it in its pickle.
    best: str = ""
    # Which files are optimizer state, and nothing else.
    optimizer: str = ""
    model: str = _WEIGHTS  # the files that have to stay beside those
    had_optimizer: str = ""  # saved only along with those, so it tells a thinned save from one that never had any
    picker: str = ""  # who resumes from the highest number, whole or not


_ZERO_OPTIMIZER = "*zero_pp_rank_*_optim_states.pt"
_FSDP_OPTIMIZER = "optimizer.bin|optimizer_[0-9]*"
_ITERATION = "latest_checkpointed_iteration.txt"

# ZeRO stage 3 writes these, with no weights in them: its optimizer files hold the only copy, so they have to stay.
WEIGHTS_ARE_IN_OPTIMIZER = "*zero_pp_rank_*_model_states.pt"

# An orbax item that is called `optimizer` may hold the model too, as Flax's optimizer objects do.
TREE_WITH_WEIGHTS = re.compile(rb"""["]\('(?:model|target|params|weights)',""")
ORBAX_STORE = "*.ocdbt|d/*|*/d/*|*/[0-9]|*/[0-9].[0-9]*|_METADATA|*/_METADATA"

# Files that list what else belongs in their folder, under any layout.
INDEXES = (
    ("*.index.json", re.compile(rb'"([^"/\\]+\.(?:safetensors|bin))"\s*[,}]')),
    (".metadata|*/.metadata", re.compile(rb"(__\d+_\d+\.distcp)")),
    ("_CHECKPOINT_METADATA", re.compile(rb'"(?!item_handlers"|metrics")([^"/\\]+)": "orbax\.')),
)

# The first that fits is taken, so a framework comes before those that it builds on.
LAYOUTS = (
    Layout(
        name="Hugging Face Trainer",
        is_folder=True,
        called="*checkpoint-[0-9]*",
        holds="trainer_state.json|training_args.bin",
        needs=(("the model", _WEIGHTS), ("trainer_state.json", "trainer_state.json")),
        best="trainer_state.json",
        optimizer=f"optimizer.pt|optimizer.pt_*|rank*-of-*-optimizer.pt|{_FSDP_OPTIMIZER}|{_ZERO_OPTIMIZER}",
        had_optimizer="scheduler.pt|rng_state*.pth",  # save_only_model leaves these out too
        picker="the Trainer",
    ),
    Layout(
        name="accelerate",
        is_folder=True,
        holds="random_states_*.pkl|optimizer.bin|scheduler.bin",
        needs=(("the model", _WEIGHTS), ("random_states_0.pkl", "random_states_*.pkl")),
        marks_its_end=False,  # custom_checkpoint_0.pkl
        optimizer=f"{_FSDP_OPTIMIZER}|{_ZERO_OPTIMIZER}",
        had_optimizer="random_states_*.pkl",
        picker="accelerate",
    ),
    Layout(name="Lightning", is_folder=False, pickles=b"pytorch-lightning_version"),
    Layout(
        name="Lightning",  # sharded, by FSDP or tensor parallelism
        is_folder=True,
        called="*.ckpt",
        holds="meta.pt",
        needs=((".metadata", ".metadata"),),
    ),
    Layout(
        name="verl",
        is_folder=True,
        called="global_step_*",
        holds="*model_world_size_*_rank_*.pt|actor/*",
        needs=(("the model", f"{_WEIGHTS}|*.distcp"),),
        tracker=_ITERATION,
        tracked="global_step_{}",
        optimizer="*optim_world_size_*_rank_*.pt",
        model=f"{_WEIGHTS}|*.distcp",
        had_optimizer="*extra_state_world_size_*_rank_*.pt",
    ),
    Layout(
        name="DeepSpeed",
        is_folder=True,
        holds=f"*mp_rank_*_model_states.pt|{_ZERO_OPTIMIZER}",
        needs=(("the model", "*_model_states.pt"),),
        tracker="latest",
        tracked="global_step{}",
        optimizer=_ZERO_OPTIMIZER,
        had_optimizer="zero_to_fp32.py|../zero_to_fp32.py",  # without ZeRO, the model's file holds the optimizer too
    ),
    Layout(
        name="Megatron",
        is_folder=True,
        called="iter_[0-9]*",
        holds="mp_rank_*/model_optim_rng.pt|mp_rank_*/distrib_optim.pt",
        needs=(("model_optim_rng.pt", "mp_rank_*/model_optim_rng.pt"),),
        tracker=_ITERATION,
        tracked="iter_{:07}",
        optimizer="mp_rank_*/distrib_optim.pt",
    ),
    Layout(
        name="Megatron",  # its torch_dist format, whose shards mix the model and the optimizer
        is_folder=True,
        called="iter_[0-9]*",
        holds="common.pt|metadata.json",
        needs=(("metadata.json", "metadata.json"),),
        tracker=_ITERATION,
        tracked="iter_{:07}",
    ),
    Layout(
        name="torch.distributed.checkpoint",
        is_folder=True,
        holds="*.distcp",
        needs=((".metadata", ".metadata|*/.metadata"),),
    ),
    Layout(
        name="orbax",  # whole once it has its name: until then that ends in .orbax-checkpoint-tmp
        is_folder=True,
        holds="_CHECKPOINT_METADATA|_METADATA|*/_METADATA|*manifest.ocdbt|commit_success.txt",
        best="metrics/metrics",
        optimizer="opt_state/*|optimizer/*|optimizer_state/*",
        model="params/*|parameters/*|model/*|model_params/*|weights/*",
    ),
    Layout(name="Ray", is_folder=True, called="checkpoint_" + "[0-9]" * 6, marks_its_end=False),
    Layout(name="Keras", is_folder=False, called="*.keras|*.weights.h5"),
    Layout(name="fairseq", is_folder=False, pickles=b"optimizer_history", best="../checkpoint_best.pt"),
    Layout(
        name="timm",
        is_folder=False,
        called="checkpoint-[0-9]*.pth.tar|recovery-[0-9]*.pth.tar|last.pth.tar|model_best.pth.tar",
        pickles=b"arch",
        best="../model_best.pth.tar",
    ),
)

# Files inside a save whose number counts its pieces, even where it happens to be the save's own number.
NUMBERED_PIECES = "custom_checkpoint_[0-9]*.pkl"

UNFINISHED_NAMES = "*.orbax-checkpoint-tmp*|tmp-checkpoint-[0-9]*"


@lru_cache(maxsize=16384)  # the same few names come up in every save
def matches(pattern: str, name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in pattern.split("|"))


def matches_any(pattern: str, names: Iterable[str]) -> bool:
    return any(matches(pattern, name) for name in names)


def layout_of(save_name: str, inside: Collection[str] | None, pickled: bytes = b"") -> Layout | None:
    """`inside` has the paths within a folder, and is None for a file. Plain numbered files have no layout."""
    for layout in LAYOUTS:
        if (
            layout.is_folder == (inside is not None)
            and matches(layout.called, save_name)
            and (not layout.holds or matches_any(layout.holds, inside or ()))
            and layout.pickles in pickled
        ):
            return layout
    return None
