"""Each format against its real loader: what is called whole loads, and what is called broken does not."""

import importlib.util
import io
import os
import pickle
import random
import warnings

import h5py
import joblib
import msgpack
import numpy
import pytest
import safetensors.numpy
import tensorstore
import torch
import torch.distributed.checkpoint as dcp

from elbowroom.checkpoints.contents import contents_of, tensor_names
from elbowroom.checkpoints.formats import is_intact, read_file
from elbowroom.checkpoints.inspection import inspect_save

pytestmark = pytest.mark.slow

RECORD_STARTS = (b"PK\3\4", b"\x28\xb5\x2f\xfd", b"\x0c\xdb\x20\xde")
RANDOM_CUTS, FLIPS = 25, 40


def arrays():
    numbers = numpy.random.default_rng(0)
    return {f"layer{n}.weight": numbers.random(size, numpy.float32) for n, size in enumerate((3, 20_000, 500))}


def tensors():
    kinds = (torch.float32, torch.bfloat16, torch.float64)
    state = {key: torch.tensor(array).to(kind) for (key, array), kind in zip(arrays().items(), kinds, strict=True)}
    inner = io.BytesIO()
    torch.save([torch.ones(2) for _ in range(8)], inner)
    return {"state_dict": state, "tied": state["layer1.weight"][5:], "epoch": 7, "sampler": inner.getvalue()}


def with_torch(**options):
    return lambda path: torch.save(tensors(), path, **options), lambda path: torch.load(path, weights_only=False)


def with_pickle(protocol):
    state = arrays() | {"history": [46] * 40_000}  # 46 is the byte that ends a pickle
    return lambda path: path.write_bytes(pickle.dumps(state, protocol)), lambda path: pickle.loads(path.read_bytes())


def save_hdf5(path, version):
    with h5py.File(path, "w", libver=version) as file:
        file.update(arrays())


def load_hdf5(path):
    with h5py.File(path) as file:
        return [file[key][:] for key in arrays()]


def load_npz(path):
    with path.open("rb") as file:
        return dict(numpy.load(file))


def save_msgpack(path):
    packed = {key: msgpack.ExtType(1, array.tobytes()) for key, array in arrays().items()}  # as Flax does
    path.write_bytes(msgpack.packb({"params": packed, "step": 70_000, "rates": [0.5, -3, None, "x" * 40] * 5}))


def save_dcp(path):
    dcp.save(tensors()["state_dict"], checkpoint_id=path)


def array_in_store(path, key, **options):
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": f"file://{path}/", "path": key}}
    return tensorstore.open(spec | options.pop("more", {}), **options).result()


def save_ocdbt(path):
    """What orbax has tensorstore write."""
    more = {"metadata": {"compressor": {"id": "zstd"}}}
    array = numpy.random.default_rng(0).random(100_000)
    array_in_store(path, "w", more=more, create=True, dtype=array.dtype, shape=array.shape).write(array).result()


def save_orbax(path, **options):
    import orbax.checkpoint as ocp

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, arrays())


def load_orbax(path):
    import orbax.checkpoint as ocp

    return ocp.PyTreeCheckpointer().restore(path)


OLD = {"_use_new_zipfile_serialization": False}
# By file name: how to save, and how to load.
FORMATS = {
    "torch.pt": with_torch(),
    "torch-4.ckpt": with_torch(pickle_protocol=4),
    "old-torch.pt": with_torch(**OLD),
    "old-torch-4.pt": with_torch(pickle_protocol=4, **OLD),
    **{f"pickle-{protocol}.pkl": with_pickle(protocol) for protocol in (2, 4, 5)},
    "model.safetensors": (lambda path: safetensors.numpy.save_file(arrays(), path), safetensors.numpy.load_file),
    "model.npz": (lambda path: numpy.savez(path, **arrays()), load_npz),
    "packed.npz": (lambda path: numpy.savez_compressed(path, **arrays()), load_npz),
    "model.h5": (lambda path: save_hdf5(path, "earliest"), load_hdf5),
    "new.h5": (lambda path: save_hdf5(path, "latest"), load_hdf5),
    "model.msgpack": (save_msgpack, lambda path: msgpack.unpackb(path.read_bytes())),
    "dcp": (save_dcp, lambda path: dcp.load(tensors()["state_dict"], checkpoint_id=path)),
    "ocdbt": (save_ocdbt, lambda path: array_in_store(path, "w").read().result()),
    "joblib.pkl": (lambda path: joblib.dump(arrays(), path), joblib.load),
}
if importlib.util.find_spec("orbax"):  # too heavy for tests/requirements.txt
    FORMATS["orbax"] = (save_orbax, load_orbax)
    FORMATS["orbax-zarr"] = (lambda path: save_orbax(path, use_ocdbt=False), load_orbax)
NEVER_WHOLE, SELDOM_BROKEN = ("joblib.pkl",), ("joblib.pkl", "ocdbt", "orbax", "orbax-zarr")


def loads(name, path):
    try:
        FORMATS[name][1](path)
    except (Exception, dcp.CheckpointException):
        return False
    return True


def state_of(path):
    return inspect_save([str(path)]).state


@pytest.fixture(params=FORMATS)
def saved(request, tmp_path):
    """The format's name, its save, and the largest file of that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        FORMATS[request.param][0](path := tmp_path / request.param)
        yield (
            request.param,
            path,
            max([path, *path.rglob("*")], key=lambda each: each.is_file() and each.stat().st_size),
        )


def cuts(data, chance):
    """Near both ends, at blocks, anywhere, and just after whatever could be taken for an end."""
    sizes = {*range(0, 72, 3), *(len(data) - count for count in (1, 2, 8, 21, 22, 23, 98))}
    sizes |= {*chance.sample(range(0, len(data), 4096), 5), *chance.sample(range(len(data)), RANDOM_CUTS)}
    for mark, length in (
        (b".", 1),
        (b"PK\5\6", 22),
        (b"PK\5\6", 40),
        (b"\x95", 0),
        *((start, 0) for start in RECORD_STARTS),
    ):
        starts = [chance.randrange(len(data)) for _ in range(5)]
        sizes |= {data.find(mark, start) + length for start in (0, 20, 30, *starts)}
    return sorted(size for size in sizes if 0 <= size < len(data))


def test_no_cut_passes_for_whole_and_nothing_that_loads_for_broken(saved):
    name, path, file = saved
    data, chance = file.read_bytes(), random.Random(name)
    assert loads(name, path) and state_of(path) == ("unknown" if name in NEVER_WHOLE else "whole")
    assert inspect_save([str(path)]).may_resume
    states = []
    for size in cuts(data, chance):
        file.write_bytes(data[:size])
        states.append(state_of(path))
        assert file != path or not is_intact(str(path)), size
        assert states[-1] != "whole" and not (states[-1] == "broken" and loads(name, path)), size
        os.truncate(file, min(size, len(data) - 8))
        os.truncate(file, len(data))  # a writer that had set the length first, or a power cut
        state = state_of(path)
        assert state == "unknown" or loads(name, path) == (state == "whole"), size
    assert name in SELDOM_BROKEN or states.count("broken") > len(states) / 3
    for padding in (bytes(1), b"trailer.", bytes(4096)):
        file.write_bytes(data + padding)
        state = state_of(path)
        assert state == "unknown" or loads(name, path) == (state == "whole"), padding


def test_no_damage_gives_a_traceback(saved):
    name, path, file = saved
    data, chance = file.read_bytes(), random.Random(name)
    for _ in range(FLIPS):
        damaged, start = bytearray(data), chance.choice([0, len(data) - 700])
        for at in chance.sample(range(start, start + 700), chance.choice([1, 8])):
            damaged[at] = chance.choice([0, 0xFF, chance.randrange(256)])
        file.write_bytes(damaged)
        found = inspect_save([str(path)], verify=lambda count: None)
        assert found.state == "whole" or found.reason
        pickled = read_file(str(file)).pickled
        contents_of(pickled), tensor_names(pickled)


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, OLD, OLD | {"pickle_protocol": 4}], ids=str)
def test_keys_are_read_without_unpickling(tmp_path, options):
    torch.save(tensors(), tmp_path / "model.pt", **options)
    pickled = read_file(str(tmp_path / "model.pt")).pickled
    assert contents_of(pickled) == (True, False, {7}) and tensor_names(pickled) == {*arrays(), "tied"}
