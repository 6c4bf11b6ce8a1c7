import pickle
import shlex
import zipfile

import h5py
import numpy
import pytest
from safetensors.numpy import save_file

from elbowroom.checkpoints import SeenFile, recognise
from elbowroom.checkpoints.drift import Drift, sample_of
from support.saves import aged
from support.spilling import is_whole, job, names

SHAPE = (256, 256)


def as_torch(weights, path):
    """With Adam's state, which has no order, and a pickle that grows."""
    noise = numpy.random.default_rng(list(path.name.encode()))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{path.stem}/data.pkl", pickle.dumps({"state_dict": "x" * noise.integers(999)}))
        for key, tensor in enumerate([weights, *noise.random((2, *SHAPE), "f4")]):
            archive.writestr(f"{path.stem}/data/{key}", tensor.tobytes())


def as_hdf5(weights, path):
    with h5py.File(path, "w") as file:
        file["weight"] = weights


WRITERS = {
    "pt": as_torch,
    "h5": as_hdf5,
    "safetensors": lambda weights, path: save_file({"weight": weights.astype("f2")}, path),
    "pkl": lambda weights, path: path.write_bytes(pickle.dumps({"weight": weights})),
    "npz": lambda weights, path: numpy.savez(path, weight=weights),
}


def models(kind, seed=0, count=4):
    random = numpy.random.default_rng(seed)
    base, steps = random.normal(size=SHAPE), random.normal(size=(count, *SHAPE))
    return {
        "training": base + 0.05 * steps.cumsum(0),
        "independent": steps,
        "fine-tuned": base + 0.05 * steps,
        "low rank": base + 0.05 * steps[:, :, :1] * base[0],
        "identical": base + 0 * steps,
        "two trainings": numpy.concatenate([base + 0.05 * steps[:3].cumsum(0), base + 0.05 * steps[3:]]),
    }[kind].astype("f4")


def write(folder, pattern, all_weights, stride=1):
    paths = [folder / pattern.format((8 + number) * stride) for number in range(len(all_weights))]
    for order, (path, weights) in enumerate(zip(paths, all_weights, strict=True)):
        WRITERS[path.suffix[1:]](weights, path)
        aged(path, order)
    return paths


def is_certain(paths, drift=None):
    (series,) = recognise(SeenFile(str(path), path.stat().st_size, path.stat().st_mtime) for path in paths)
    return (drift or Drift()).settled(series).is_certain


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("kind", ["training", "independent", "fine-tuned", "low rank", "identical", "two trainings"])
def test_only_the_states_of_one_training_move_on(tmp_path, kind, suffix):
    for seed in range(2):
        assert is_certain(write(tmp_path, f"ckpt_{{}}.{suffix}", models(kind, seed))) == (kind == "training")


def test_it_takes_three_saves_of_which_the_oldest_may_since_have_gone(tmp_path):
    paths, drift = write(tmp_path, "ckpt_{}.pt", models("training", count=7)), Drift()
    assert not is_certain(paths[:2], drift) and is_certain(paths[:3], drift)
    assert all(is_certain([path], drift) for path in paths[3:])


@pytest.mark.parametrize(("kind", "left"), [("training", 1), ("fine-tuned", 4)])
def test_room_in_a_folder_goes_by_it(elbowroom, tmp_path, kind, left):
    (folder := tmp_path / "out").mkdir()
    write(folder, "model_{}.safetensors", models(kind), stride=100)
    room = elbowroom("room", folder, "--keep", "1", "--yes")
    assert len(names(folder)) == left and ("--checkpoints" in room.stdout + room.stderr) == (left > 1), room


@pytest.mark.parametrize(("seeds", "is_advised"), [("n", True), ("'abcd'[n - 1]", False)], ids=["saves", "shards"])
def test_a_run_neither_deletes_shards_nor_advises_fewer(elbowroom, mounts, seeds, is_advised):
    disk, flags = mounts.tmpfs("7m"), "" if is_advised else "--keep 1"
    source = f"for n in range(1, 5): save(f'ckpt_{{n}}.pt', {seeds})"
    run = elbowroom("run", "--wait", "0", *shlex.split(flags), *job(source), cwd=disk)
    assert run.returncode == 1 and is_whole(disk / "ckpt_1.pt", 1 if is_advised else "a"), run
    assert any("keep fewer" in fix for fix in elbowroom.verdict()["fixes"]) == is_advised


def test_a_save_that_is_locked_for_a_move_is_read_later(tmp_path):
    paths, errors = write(tmp_path, "ckpt_{}.pt", models("training", count=3)), [BlockingIOError()]

    def sample(path):
        if errors:
            raise errors.pop()
        return sample_of(path)

    drift = Drift(sample)
    assert not is_certain(paths, drift) and drift.is_waiting and is_certain(paths, drift)
