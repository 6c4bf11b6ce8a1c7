"""Small saves on disk, in the real file formats, made without starting torch."""

import json
import os
import random
import time
import zipfile

import numpy
from safetensors.numpy import save_file


def torch_file(path, size=100_000, keys=b"state_dict"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}q\0" + keys + b".")
        archive.writestr("archive/data/0", random.Random(path.name).randbytes(size))
    return path


def make(folder, *names):
    """Each file gets the format that its name suggests."""
    for path in (folder / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            save_file({"weight": numpy.arange(25_000, dtype="f4")}, path)
        elif path.suffix == ".json":
            path.write_text(json.dumps({"name": path.name}, indent=2))
        else:
            torch_file(path, 200_000 if "optim" in path.name else 100_000 if "model" in path.name else 100)
    return folder


def orbax_save(folder, **items):
    """Each item has the first key of its tree, and the size of its arrays."""
    for item, (key, size) in items.items():
        (folder / item / "d").mkdir(parents=True)
        (folder / item / "_METADATA").write_text(json.dumps({"tree_metadata": {f"('{key}', 'kernel')": {}}}))
        node = b"\x0c\xdb\x20\xde" + (size + 12).to_bytes(8, "little") + b"x" * size
        (folder / item / "d" / os.urandom(16).hex()).write_bytes(node)
    handlers = dict.fromkeys(items, "orbax.checkpoint.StandardCheckpointHandler")
    (folder / "_CHECKPOINT_METADATA").write_text(json.dumps({"item_handlers": handlers}))
    return folder


def aged(path, step):
    """Dates it an hour back, later by its step."""
    for each in [path, *path.rglob("*")]:
        os.utime(each, (time.time() - 3600 + step,) * 2)
    return path


def trainer_saves(folder, steps, best=None):
    for step in steps:
        save = folder / f"checkpoint-{step}"
        make(save, "config.json", "model.safetensors", "training_args.bin", "optimizer.pt", "scheduler.pt")
        state = {"best_model_checkpoint": best and step >= best and f"out/checkpoint-{best}", "global_step": step}
        (save / "trainer_state.json").write_text(json.dumps(state, indent=2))
        aged(save, step)
    return folder


def died_in_optimizer(folder, step):
    save = trainer_saves(folder, [step]) / f"checkpoint-{step}"
    (save / "trainer_state.json").unlink()
    (save / "scheduler.pt").unlink()
    os.truncate(save / "optimizer.pt", 50_000)
    return aged(save, step)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
