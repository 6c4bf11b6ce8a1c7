import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elbowroom.checkpoints import SeenFile, may_be_checkpoint, newest_whole, recognise
from elbowroom.checkpoints.globs import Globs
from elbowroom.checkpoints.model import Contents

HF = ["config.json", "model.safetensors", "training_args.bin", "optimizer.pt", "rng_state_0.pth", "trainer_state.json"]
SERIES = [
    ["model.{n}.pth"],
    ["ckpt_{n}.pt"],
    ["epoch_{n}.pt"],
    ["checkpoint_{n}.pth.tar"],
    ["resnet50_epoch{n}.pth"],
    ["model_fold3_epoch{n}.pt"],
    ["rl_model_{n}_steps.zip"],
    ["weights.{n:02}-0.{m}.h5"],
    ["epoch={n}-step={n}00.ckpt"],
    ["epoch={n}-step={n}00-val_loss=0.{m}.ckpt"],
    ["epoch={n}-val_f1=0.{m}-reward=-1.{m}.ckpt"],
    ["model_{n}.pt", "optimizer_{n}.pt"],
    ["ckpt-{n}.index", "ckpt-{n}.data-00000-of-00001"],
    [f"ckpt_{{n}}_rank{rank}.pt" for rank in range(4)],
    [f"rank_{rank}/step_{{n}}.pt" for rank in range(2)],
    [f"checkpoint-{{n}}/{name}" for name in HF],
    [f"checkpoint-{{n}}/{name}" for name in [*HF, "global_step{n}/mp_rank_00_model_states.pt"]],
    [f"iter_2/checkpoint-{{n}}/{name}" for name in HF],
    ["step_{n}/__0_0.distcp", "step_{n}/__1_0.distcp", "step_{n}/.metadata"],
    ["step_{n}/model-00001-of-00002.safetensors", "step_{n}/model-00002-of-00002.safetensors"],
    ["global_step{n}/mp_rank_00_model_states.pt", "global_step{n}/zero_pp_rank_0_mp_rank_00_optim_states.pt"],
    ["iter_{n:07}/mp_rank_00/model_optim_rng.pt"],
    ["{n}/_CHECKPOINT_METADATA", "{n}/default/manifest.ocdbt", "{n}/default/d/{m:032x}"],
    [
        f"checkpoint_{{n}}/{name}"
        for name in ["model.safetensors", "random_states_0.pkl", "custom_checkpoint_0.pkl", "custom_checkpoint_1.pkl"]
    ],
    ["global_step_{n}/actor/model_world_size_1_rank_0.pt", "global_step_{n}/data.pt"],
    ["step={n}-consumed_samples={n}00.0.ckpt"],
    ["checkpoint_{n}_{n}00.pt"],
    ["perceiver_resampler/model_epoch{n}.pt"],
    ["ensemble/member_2/checkpoint_{n}.pt"],
]
NOT_SERIES = """
    model-{n:05}-of-99999.safetensors pytorch_model-{n:05}-of-99999.bin rank_{n}.pt model_rank{n}.pt __{n}_0.distcp
    consolidated.{n:02}.pth rng_state_{n}.pth mp_rank_{n:02}_model_states.pt part-{n:04}.parquet predictions_{n}.csv
    features_{n}.pt embeddings_{n}.pt {n}.pt img_{n}.png epoch_{n}.png logits_epoch_{n}.pt model_outputs_{n}.pt
    fold_{n}.pt model_fold{n}.pt seed_{n}/model.pt layer_{n}.pt model.layers.{n}.safetensors expert_{n}.pt
    trial_{n}/checkpoint.pt version_{n}/checkpoints/last.ckpt lr_0.{n}/model.pt model_lr0.{n}.pt model_0.{n}.pt
    {n}/model.pt step_{n}/samples.png step_{n}/activations.pt step_{n}.npz epoch_{n}.json model_{n}b.pt model_v{n}.pt
    checkpoint-{n}/predictions.json best_model_{n}.pt checkpoint-{n}.tmp/model.pt model.{n}.pth.tmp shard_{n}.tar
    .cache/model_{n}.pt probe_step_{n}.pt model_{n}_{m}.pt model_seed{n}_epoch10.pt model_seed{n}_10.pt
    epoch=9-step=90-v{n}.ckpt iter_{n}/checkpoint-70000/model.pt client_{n}/model.pt model_top{n}.pt
    predictions/step_{n}00.pt predictions/run1/step_{n}00.pt predictions/checkpoint-{n}00/test.pt ensemble/model_{n}.pt
    ensemble/checkpoints/model_{n}.pt activations/iter_{n:07}/mp_rank_00/model_optim_rng.pt custom_checkpoint_{n}.pkl
""".split()  # noqa: SIM905

# These could pass for saves if their numbers advanced like a step counter.
INDEXED = """
    model{n}-mp8.safetensors model-{n:05}.safetensors pytorch_model_{n}.bin weights.{n:02}.safetensors model_{n}.pt
    models/model_{n}.pt checkpoints/model_{n}.pt model_{n}/model.safetensors model_{n}.ckpt model_{n}.keras
""".split()  # noqa: SIM905

steps = st.lists(st.integers(1, 9999), min_size=2, max_size=6, unique=True).map(sorted)


def saved(layout, numbers, folder="/out"):
    return [
        SeenFile(f"{folder}/{name.format(n=n, m=random.Random(n).randrange(10, 99))}", 1000, order * 60 + index)
        for order, n in enumerate(numbers)
        for index, name in enumerate(layout)
    ]


@pytest.mark.parametrize(("name", "is_certain"), [("checkpoint-{n}/model.pkl", True), ("model_{n}.pt", False)])
def test_even_strides_need_no_weights_only_if_the_name_says_checkpoint(name, is_certain):
    (series,) = recognise(saved([name], range(100, 500, 100)))
    assert series.is_certain == is_certain


def certain(files):
    """Those that are, or will be if their weights agree."""
    return [each for each in recognise(files) if (each.is_certain or each.needs_weights) and len(each.members) > 1]


def wholeness(files, **options):
    (series,) = recognise(files, **options)
    return [member.is_whole for member in series.members]


@pytest.mark.parametrize("layout", SERIES, ids=lambda layout: layout[-1])
def test_known_layouts_are_one_series_oldest_first(layout):
    files = saved(layout, [8, 9, 10, 11])
    (series,) = recognise(reversed(files))
    assert series.is_certain != series.needs_weights
    assert [member.step[0] for member in series.members] == [8, 9, 10, 11]
    assert all(member.is_whole and len(member.files) == len(layout) for member in series.members)
    assert all(may_be_checkpoint(file.path) for file in files)


@pytest.mark.parametrize("name", NOT_SERIES + INDEXED)
def test_other_numbered_files_are_never_certain(name):
    assert certain(saved([name], range(1, 6))) == []


@given(st.sampled_from(SERIES), steps, st.lists(st.sampled_from(NOT_SERIES), max_size=4, unique=True), st.randoms())
def test_neither_order_nor_other_files_change_a_series(layout, numbers, others, rng):
    files = saved(layout, numbers)
    mixed = files + [file for at, name in enumerate(others) for file in saved([name], numbers, f"/out/x{at}")]
    rng.shuffle(mixed)
    assert certain(mixed) == recognise(files) != []


@given(st.sampled_from(SERIES), steps, st.data())
def test_a_save_stopped_at_any_point_is_not_whole(layout, numbers, data):
    files = saved(layout, numbers)
    last = len(files) - data.draw(st.integers(1, len(layout)))
    how = data.draw(st.sampled_from([{"is_finished": False}, {"is_doubtful": True}]))
    stopped = [*files[:last], files[last]._replace(size=data.draw(st.integers(0, 990)), **how)]
    assert newest_whole(recognise(stopped)).step[0] == numbers[-2]


@given(
    st.lists(st.text("model_step-=.0123/é\n\udcff²٣*", min_size=1, max_size=20), unique=True),
    st.sampled_from(["", ".pt"]),
)
def test_any_names_give_members_that_share_no_file(names, suffix):
    files = [SeenFile(f"/out/{name}{suffix}", 10) for name in names]
    used = [file for series in recognise(files) for member in series.members for file in member.files]
    assert len(used) == len(set(used))
    assert all(may_be_checkpoint(file.path) for file in used)


def test_numbers_that_do_not_follow_time_are_not_certain():
    assert certain(saved(["ckpt_{n}.pt"], [3, 1, 2])) == []


@pytest.mark.parametrize("name", ["ckpt_{n}.pt", "model.{n}.pth", "checkpoint-{n}/model.pt", "model_{n}.pt"])
@pytest.mark.parametrize("numbers", [range(4), range(1, 5), range(100, 500, 100)], ids=str)
def test_bare_numbers_may_count_shards_or_seeds_unless_each_file_records_its_own(name, numbers):
    def is_certain(counters):
        files = zip(saved([name], numbers), counters, strict=True)
        (series,) = recognise(file._replace(contents=Contents(counters={n})) for file, n in files)
        return series.is_certain

    assert not is_certain([1, 1, 1, 1]) and not is_certain([9, 14, 17, 30])
    assert not is_certain([*numbers[:2], 0, 0])  # the best epochs of folds
    assert is_certain(numbers) and is_certain([number + 1 for number in numbers])


def test_a_file_from_each_process_is_not_certain():
    files = saved(["ckpt_{n}.pt"], range(1, 5))
    assert certain([file._replace(writer=7) for file in files])
    assert not certain([file._replace(writer=100 + rank) for rank, file in enumerate(files)])


def test_models_of_different_sizes_are_not_certain():
    assert certain([SeenFile(f"/out/model_{step}.pt", 1000, step) for step in (128, 256, 512)])
    assert certain([SeenFile(f"/out/model_{width}.pt", width**2, width) for width in (128, 256, 512)]) == []


def test_a_folder_with_results_beside_the_model_is_not_certain():
    assert certain(saved(["epoch_{n}/model.pt", "epoch_{n}/predictions.csv"], range(4))) == []


def test_contents_settle_what_a_name_leaves_open():
    unknown, bare = saved(["resampler_epoch{n}.pt"], range(3)), saved(["step_{n}.pt"], [100, 200, 300])
    assert not certain(unknown) and certain([file._replace(contents=Contents(holds_state=True)) for file in unknown])
    assert certain(bare) and not certain([file._replace(contents=Contents(holds_data=True)) for file in bare])


@pytest.mark.parametrize(
    ("pattern", "members"),
    [
        ("/out/CKPT+*", [["CKPT+01-02/a.ckpt", "CKPT+01-02/b.ckpt"], ["CKPT+01-03/a.ckpt", "CKPT+01-03/b.ckpt"]]),
        ("/out/*.pth", [["D_7.pth", "G_7.pth"], ["D_8.pth", "G_8.pth"]]),
        ("/**/name-*", [["name-000009.safetensors"], ["name-000001.safetensors"]]),
    ],
)
def test_a_glob_makes_one_series_in_order_of_time(pattern, members):
    names = [*(name for member in members for name in member), "last.pth", "name-000010.tmp"]
    found = recognise([SeenFile(f"/out/{name}", 10, at) for at, name in enumerate(names)], named=Globs([pattern]))
    (series,) = [series for series in found if series.is_certain]
    assert [[file.path.removeprefix("/out/") for file in member.files] for member in series.members] == members


def test_unknown_names_are_followed_but_not_certain():
    (series,) = recognise(saved(["G_{n}.pth"], [100, 200, 300]))
    assert (series.pattern, series.is_certain, len(series.members)) == ("/out/G_*.pth", False, 3)


@pytest.mark.parametrize("name", ["{n}.pt", "graph_{n}.pt", "features_{n}.pt", "part-{n:04}.parquet", "img_{n}.png"])
def test_numbered_data_is_no_series_at_all(name):
    assert recognise(saved([name], range(50))) == []


def test_the_trainers_first_checkpoint_is_whole_only_with_its_state():
    files = saved([f"checkpoint-{{n}}/{name}" for name in HF], [500])
    assert wholeness(files[:-1]) == [False]
    assert wholeness(files, settled_before=0) == [True]


def test_a_first_folder_is_whole_only_after_a_pause():
    files = saved(["step_{n}/model.pt"], [1])
    assert wholeness(files, settled_before=0) == [False]
    assert wholeness(files, settled_before=1) == [True]


def test_shards_are_whole_only_together():
    files = saved(["model-{n:05}-of-00003.safetensors"], [1, 2, 3])
    assert (wholeness(files[:2]), wholeness(files)) == ([False], [True])


def test_a_short_save_in_the_middle_is_not_whole_but_a_lasting_change_is():
    def of_sizes(*sizes):
        return wholeness([SeenFile(f"/out/epoch_{n}.pt", size, n) for n, size in enumerate(sizes)])

    assert of_sizes(100, 100, 40, 100) == [True, True, False, True]
    assert of_sizes(100, 100, 40, 40, 40) == [True] * 5


def test_an_overwritten_name_is_a_checkpoint_but_cached_tensors_are_not():
    files = [SeenFile("/out/last.ckpt", 9, 1), SeenFile("/out/best_model.pth", 9, 2), SeenFile("/out/x_1.pt", 9, 3)]
    assert newest_whole(recognise(files)).path == "/out/best_model.pth"
    assert not any(series.is_certain for series in recognise(files))
