"""One save, judged by what is on the disk."""

import json
import os
import pickle

import pytest

from elbowroom.checkpoints.inspection import inspect_save
from support.saves import aged, make, orbax_save, torch_file

ZERO_2 = ["mp_rank_00_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"]
TRAINER = ["model.safetensors", "training_args.bin", "scheduler.pt", "trainer_state.json"]
VERL = [f"actor/{kind}_world_size_2_rank_{rank}.pt" for kind in ("model", "extra_state", "optim") for rank in (0, 1)]


def inspect(path, **options):
    return inspect_save([str(path)], **options)


@pytest.mark.parametrize(
    ("layout", "name", "files", "optimizer", "vital"),
    [
        ("Hugging Face Trainer", "checkpoint-8", [*TRAINER, "optimizer.pt"], 1, "trainer_state.json"),
        ("Hugging Face Trainer", "checkpoint-8", TRAINER + [f"global_step7/{n}" for n in ZERO_2], 1, TRAINER[-1]),
        ("accelerate", "any", ["model.safetensors", "random_states_0.pkl", "optimizer.bin"], 1, "model.safetensors"),
        ("DeepSpeed", "global_step8", ["../zero_to_fp32.py", *ZERO_2], 1, ZERO_2[0]),
        ("verl", "global_step_8", ["data.pt", *VERL], 2, VERL[1]),
        ("Megatron", "iter_0000008", ["common.pt", "__0_0.distcp", "metadata.json"], 0, "metadata.json"),
        ("Lightning", "step=8.ckpt", ["meta.pt", "__0_0.distcp", ".metadata"], 0, ".metadata"),
    ],
)
def test_whole_then_thinned_then_broken(tmp_path, layout, name, files, optimizer, vital):
    (save := tmp_path / name).mkdir()
    found = inspect(make(save, *files))
    assert (found.state, found.layout.name) == ("whole", layout)
    assert set(found.optimizer_files) == {str(save / file) for file in files[len(files) - optimizer :]}
    for path in found.optimizer_files:
        os.remove(path)
        assert inspect(save).state == "thinned"
    (save / vital).unlink()
    found = inspect(save)
    # With neither optimizer nor state, a Trainer's save is what `save_model` writes, and loads.
    assert (found.state, found.optimizer_files) == ("unknown" if vital == "trainer_state.json" else "broken", ())
    assert not found.may_resume


def test_zero_3_keeps_its_weights_in_the_optimizer_files(tmp_path):
    files = [f"zero_pp_rank_0_mp_rank_00_{kind}_states.pt" for kind in ("model", "optim")]
    found = inspect(save := make(tmp_path / "global_step8", *files))
    assert (found.state, found.optimizer_files) == ("whole", ())
    (save / files[1]).unlink()
    assert inspect(save).state == "broken"


def test_a_save_that_never_had_an_optimizer_is_not_thinned(tmp_path):
    save = make(tmp_path / "checkpoint-8", "model.safetensors", "training_args.bin", "trainer_state.json")
    assert inspect(save).state == "whole"


def test_megatron_goes_by_its_tracker(tmp_path):
    files = ["mp_rank_00/model_optim_rng.pt", "mp_rank_00/distrib_optim.pt"]
    saves = [aged(make(tmp_path / f"iter_{step:07}", *files), step) for step in (10, 20, 30)]
    (tracker := tmp_path / "latest_checkpointed_iteration.txt").write_text("20\n")
    aged(tracker, 21)
    (saves[0] / files[1]).unlink()
    assert [inspect(save).state for save in saves] == ["thinned", "whole", "unknown"]
    assert not inspect(saves[2]).may_resume
    tracker.touch()  # as if set back by hand
    assert inspect(saves[2]).state == "whole"


def test_an_index_names_the_missing_shard(tmp_path):
    save = make(tmp_path / "checkpoint-8", "model-00001-of-00002.safetensors")
    assert inspect(save).reason == "model-*.safetensors has 1 of 2 shards"
    index = {"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}}
    (save / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    assert inspect(save).reason == "model-00002-of-00002.safetensors is missing"


def test_the_metadata_of_a_distributed_save_names_the_missing_shard(tmp_path):
    (make(tmp_path, "__0_0.distcp") / ".metadata").write_bytes(pickle.dumps(["__0_0.distcp", "__1_0.distcp"]))
    assert inspect(tmp_path).reason == "__1_0.distcp is missing"


@pytest.mark.parametrize(
    ("name", "state"), [("trainer_state.json", "broken"), ("optimizer.pt", "broken"), ("predictions.pt", "unknown")]
)
def test_only_damage_to_what_a_loader_reads_is_proof(tmp_path, name, state):
    save = make(tmp_path / "checkpoint-8", *TRAINER, "optimizer.pt", "predictions.pt")
    for size in ((save / name).stat().st_size - 1, 10, 1, 0):
        os.truncate(save / name, size)
        assert inspect(save).state == state, size


def test_a_format_without_an_end_is_whole_only_if_a_run_saw_it_written(tmp_path):
    save = make(tmp_path / "checkpoint-8", *TRAINER, "optimizer.pt")
    (save / "tokenizer.model").write_bytes(b"raw" * 100_000)
    assert inspect(save).state == "whole"
    (save / "model.safetensors").rename(save / "pytorch_model.bin")
    (save / "pytorch_model.bin").write_bytes(b"raw" * 30_000)
    assert (inspect(save).state, inspect(save).optimizer_files) == ("unknown", ())
    assert inspect(save, was_watched=True).state == "whole"


@pytest.mark.parametrize(
    ("items", "can_thin"),
    [
        ({"params": ("w", 10_000), "opt_state": ("0", 20_000)}, True),
        ({"optimizer": ("w", 3000)}, False),
        ({"optimizer": ("w", 3000), "batch_stats": ("mean", 1000)}, False),
        ({"optimizer": ("model", 3000), "params": ("w", 1000)}, False),
        ({"optimizer": ("w", 100_000), "params": ("w", 10)}, False),
    ],
)
def test_optimizer_state_may_go_only_if_the_model_is_elsewhere(tmp_path, items, can_thin):
    found = inspect(orbax_save(tmp_path / "100", **items))
    assert (found.state, bool(found.optimizer_files)) == ("whole", can_thin)


def test_holes_and_crcs(mounts):
    disk = mounts.tmpfs("4m")
    for path in make(disk, "model.safetensors", "model.pt").iterdir():
        data = path.read_bytes()
        with path.open("wb") as file:
            file.write(data[:20_000])
            file.seek(60_000)
            file.write(data[60_000:])
    assert inspect(disk / "model.pt").reason == "model.pt fails its CRC check"
    found = inspect(disk / "model.safetensors")
    assert (found.reason, found.state) == ("model.safetensors has unwritten holes", "unknown")
    with torch_file(disk / "flipped.pt").open("r+b") as file:
        file.seek(30_000)
        file.write(b"flipped")
    assert inspect(disk / "flipped.pt").state == "whole"
    assert inspect(disk / "flipped.pt", verify=lambda count: None).state == "broken"


def test_links_are_followed_and_a_dead_one_proves_nothing(tmp_path):
    (link := tmp_path / "model.pt").symlink_to(target := torch_file(tmp_path / "away" / "model.pt"))
    assert inspect(link).state == "whole"
    target.unlink()
    assert (inspect(link).state, inspect(link).may_resume) == ("unknown", False)


def test_fairseq_is_known_by_a_key_in_its_pickle(tmp_path):
    assert inspect(torch_file(tmp_path / "checkpoint_1_50.pt", keys=b"optimizer_history")).layout.name == "fairseq"
    assert inspect(torch_file(tmp_path / "checkpoint_1_50.pt")).layout is None


def test_nothing_is_unpickled(tmp_path):
    torch_file(tmp_path / "a.ckpt", keys=b"cos\nmkdir\n(V%s\ntRpytorch-lightning_version" % bytes(tmp_path / "ran"))
    assert inspect(tmp_path / "a.ckpt").layout.name == "Lightning"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("model.safetensors", bytes(5000), "begins with zeros"),
        ("optimizer.pt", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "is only a Git LFS pointer"),
        ("config.json", b'{"a": {"b": 1}', "is cut short"),
        ("config.json", b'{"a": "}', "is cut short"),
        ("config.json", b"{'written': 'with str()'}", None),
        ("config.json", b'\xef\xbb\xbf{\r\n  "a": 1\r\n}\r\n', None),
        ("config.json", b'{"a": 1,}\n', None),
        ("tokens.bin", bytes(5000), None),
        (".model-00001-of-00002.safetensors.elbowroom-previous", b"", None),
    ],
)
def test_odd_contents(tmp_path, name, data, reason):
    (make(tmp_path / "checkpoint-8", *TRAINER, "optimizer.pt") / name).write_bytes(data)
    assert inspect(tmp_path / "checkpoint-8").reason == (f"{name} {reason}" if reason else "")
