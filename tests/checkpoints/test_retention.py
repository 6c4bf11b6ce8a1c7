"""What may be deleted, on real files. `room DIR` is the shortest way to the planner."""

import json
import os
import random
import zipfile

import numpy
import pytest
from safetensors.numpy import save_file

from elbowroom.cli import main
from support.saves import aged, make, orbax_save, torch_file, trainer_saves


def room(folder, *flags):
    assert main(["room", str(folder), *flags, "--yes"]) == 0
    return sorted(os.listdir(folder))


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize(
    ("pattern", "first", "key"),
    [
        ("model{}-mp8.safetensors", 0, "embed.weight"),
        ("checkpoint_{}.safetensors", 0, "embed.weight"),
        ("model_{}.safetensors", 1, "embed.weight"),
        ("checkpoint-{:05}.safetensors", 1, "layers.{}.weight"),
        ("checkpoint-{}/model.safetensors", 1, "layers.{}.weight"),
    ],
)
def test_the_parts_of_one_model_need_checkpoints(tmp_path, capsys, pattern, first, key, has_index):
    parts = {key.format(n) + "x" * n * (key == "embed.weight"): pattern.format(n) for n in range(first, first + 4)}
    for n, name in enumerate(parts.values()):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save_file({key.format(n): numpy.ones(1000)}, tmp_path / name)
        aged(tmp_path / name, 600 * n)
    if has_index:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": parts}))
    before = sorted(os.listdir(tmp_path))
    assert room(tmp_path, "--keep", "1") == before and "add --checkpoints" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(12))
def test_only_the_proved_whole_count_and_only_the_proved_broken_go_out_of_turn(tmp_path, seed):
    chance = random.Random(seed)
    states, count = chance.choices(["whole", "whole", "broken", "unknown"], k=7), chance.randint(1, 3)
    for epoch, state in enumerate(states):
        path = torch_file(tmp_path / f"model_epoch{epoch}.pt", 1000)
        if state != "whole":
            path.write_bytes(path.read_bytes()[:-1] if state == "broken" else b"r" * path.stat().st_size)
        aged(path, epoch)
    whole = [epoch for epoch, state in enumerate(states) if state == "whole"]
    oldest = whole[-count] if len(whole) >= count else 0
    left = [epoch for epoch, state in enumerate(states) if not whole or (epoch >= oldest and state != "broken")]
    assert room(tmp_path, "--keep", str(count)) == [f"model_epoch{epoch}.pt" for epoch in left]


def test_a_model_that_was_exported_under_a_saves_name_is_not_cleared_as_broken(tmp_path):
    trainer_saves(tmp_path, [5, 10])
    aged(make(tmp_path / "checkpoint-12", "config.json", "model.safetensors", "training_args.bin"), 12)
    assert room(tmp_path, "--keep", "1") == ["checkpoint-10", "checkpoint-12"]


def test_a_step_that_has_only_results_is_no_save(tmp_path):
    for step, name in (10, "model.pt"), (15, "metrics.json"), (20, "model.pt"), (25, "metrics.json"):
        aged(make(tmp_path / f"step_{step}", name), step)
    assert room(tmp_path, "--keep", "1") == ["step_15", "step_20", "step_25"]


def test_an_archive_that_ends_properly_after_half_its_arrays_does_not_count(tmp_path):
    for epoch, count in (1, 4), (2, 4), (3, 2):
        numpy.savez(tmp_path / f"model_epoch{epoch}.npz", *[numpy.ones(1000)] * count)
        aged(tmp_path / f"model_epoch{epoch}.npz", epoch)
    assert room(tmp_path, "--keep", "1") == ["model_epoch2.npz", "model_epoch3.npz"]


def test_a_save_that_lacks_a_ranks_optimizer_state_does_not_count(tmp_path):
    for step in (1, 2, 3):
        ranks = [f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(1 if step == 3 else 2)]
        aged(make(tmp_path / f"global_step{step}", "mp_rank_00_model_states.pt", *ranks), step)
    assert room(tmp_path, "--keep", "1") == ["global_step2", "global_step3"]


def test_a_damaged_zip_directory_neither_counts_nor_gives_a_traceback(tmp_path):
    for epoch in (1, 2, 3):
        path = torch_file(tmp_path / f"epoch={epoch}.ckpt", keys=b"pytorch-lightning_version lr_schedulers")
        aged(path, epoch)
    data = bytearray(path.read_bytes())
    data[data.rfind(b"PK\1\2") + 47] = 0x9B
    path.write_bytes(data)
    assert "archive/data/0" not in zipfile.ZipFile(path).namelist()
    assert main(["checkpoints", str(tmp_path), "--verify"]) == 0
    assert room(tmp_path, "--keep", "1") == ["epoch=2.ckpt", "epoch=3.ckpt"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "note",
    [
        "20\r\n",
        'step: "20"\n',
        "{'epoch': '20'}",
        "model_epoch200.pt, model_epoch20.pt, model_epoch300.pt",
    ],
)
def test_a_note_spares_the_save_that_it_names_however_it_was_written(tmp_path, note, encoding):
    for epoch in (2, 20, 30, 40):
        aged(torch_file(tmp_path / f"model_epoch{epoch}.pt", 1000), 600 * epoch)
    (tmp_path / "best.txt").write_bytes(note.encode(encoding))
    assert room(tmp_path, "--keep", "1") == ["best.txt", "model_epoch20.pt", "model_epoch40.pt"]


def test_thin_spares_the_best_save_as_a_run_does(tmp_path):
    room(trainer_saves(tmp_path, [5, 10, 15], best=5), "--thin", "1")
    assert sorted(path.parent.name for path in tmp_path.glob("*/optimizer.pt")) == ["checkpoint-15", "checkpoint-5"]


def test_thin_leaves_alone_an_item_that_holds_both_optimizer_and_model(tmp_path, capsys):
    for step in (100, 200, 300):
        aged(orbax_save(tmp_path / str(step), optimizer=("model", 10_000)), step)
    room(tmp_path, "--thin", "1")
    assert len(list(tmp_path.glob("*/optimizer/d/*"))) == 3 and "only optimizer state" in capsys.readouterr().out
