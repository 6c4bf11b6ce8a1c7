"""The layouts against what the frameworks really write."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

from elbowroom.checkpoints.inspection import inspect_save
from support.jobs import python

pytestmark = pytest.mark.slow

SCRIPT = [sys.executable, Path(__file__).with_name("real_saves.py")]
# The layout's name, whether it names the best, and whether it can be thinned.
FRAMEWORKS = {
    "transformers": ("Hugging Face Trainer", True, True),
    "accelerate": ("accelerate", False, True),
    "lightning": ("Lightning", True, False),
    "torch": ("torch.distributed.checkpoint", False, False),
    "keras": ("Keras", False, False),
    "orbax": ("orbax", False, True),
    "timm": ("timm", False, False),
    "megatron": ("Megatron", False, False),
    "deepspeed": ("DeepSpeed", False, True),
    "deepspeed_stage_3": ("DeepSpeed", False, False),
}
GROUPS = [["transformers", "accelerate", "lightning", "torch"]]
# These are too heavy for tests/requirements.txt, and join in wherever they are installed.
EXTRAS = [["keras"], ["orbax"], ["timm"], ["megatron"], ["deepspeed", "deepspeed_stage_3"]]
GROUPS += [group for group in EXTRAS if importlib.util.find_spec(group[0])]


@pytest.mark.parametrize("group", GROUPS, ids="+".join)
def test_whole_then_thinned_and_loaded_then_broken(elbowroom, tmp_path, group):
    def series(name):
        return max(json.loads(elbowroom("checkpoints", name, "--json").stdout)["series"], key=lambda s: len(s["saves"]))

    assert (job := elbowroom.spawn([*SCRIPT, "save", *group]).wait()).returncode == 0, job
    for name in group:
        layout, names_best, can_thin = FRAMEWORKS[name]
        found = series(name)
        paths = [tmp_path / save["path"] for save in found["saves"]]
        assert found["layout"] == layout and [save["best"] for save in found["saves"]] == [False, names_best, False]
        assert [inspect_save([str(path)], verify=lambda count: None).state for path in paths] == ["whole"] * 3

        assert (job := elbowroom("room", name, "--thin", "1", "--yes")).returncode == 0, job
        files = [path for path in (paths[2], *paths[2].rglob("*")) if path.is_file()]
        largest = max(files, key=os.path.getsize)
        if layout == "orbax":  # in so small a save, that is a note
            largest = max((path for path in files if path.parent.name == "d"), key=os.path.getsize)
        whole = largest.read_bytes()
        os.truncate(largest, len(whole) - 100)
        older = "thinned" if can_thin else "whole"
        expected = [older, "whole" if names_best else older, "unknown" if layout == "orbax" else "broken"]
        assert [save["state"] for save in series(name)["saves"]] == expected, name
        largest.write_bytes(whole)
    if thinned := [name for name in group if FRAMEWORKS[name][2]]:
        assert (job := elbowroom.spawn([*SCRIPT, "load", *thinned]).wait()).returncode == 0, job


def test_torch_ends_an_interrupted_save_like_a_whole_one(elbowroom, tmp_path):
    source = """
        import torch
        write = torch._C.PyTorchFileWriter.write_record
        def interrupted(self, name, *rest):
            if name == "data/1":
                raise KeyboardInterrupt
            write(self, name, *rest)
        torch._C.PyTorchFileWriter.write_record = interrupted
        torch.save(torch.nn.Linear(8, 8).state_dict(), "last.pt")
    """
    elbowroom.spawn(python(source)).wait()
    assert inspect_save([str(tmp_path / "last.pt")]).reason == "last.pt lacks some of its tensors"
