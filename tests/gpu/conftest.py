"""A stand-in for a card, and for PyTorch on it. scripts/gpu_check.py is the test on a real one."""

import shutil
import struct
import subprocess
import textwrap
from pathlib import Path

import pytest

from support.jobs import python

STAND_IN = Path(__file__).parent / "stand_in"
# Sizes are in MiB, and multiples of 20, as an expandable segment's pages are.
PRELUDE = """
import os, struct, time, torch
from torch import Tensor

def neighbour(mib):
    with open(os.environ["STAND_IN_CARD"], "r+b") as card:
        card.seek(8)
        card.write(struct.pack("Q", mib << 20))

def step(optimizer, *sizes, seconds=0):
    '''Returns how much of the step's own tensors was on the host.'''
    tensors = [Tensor(mib, mark) for mark, mib in enumerate(sizes, 1)]
    assert [set(tensor.marks()) for tensor in tensors] == [{mark} for mark in range(1, len(sizes) + 1)]
    host_mib = sum(tensor.host_mib() for tensor in tensors)
    del tensors
    time.sleep(seconds)
    if optimizer:
        optimizer.step()
    return host_mib

def warmed_up(*sizes, state=(), seconds=0):
    optimizer = torch.optim.Optimizer(state)
    for _ in range(6):
        step(optimizer, *sizes, seconds=seconds)
    return optimizer

def fails(function, *args):
    try:
        function(*args)
    except torch.cuda.OutOfMemoryError:
        return True
"""


@pytest.fixture(scope="session")
def stand_in_libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    build = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE"]
    driver = folder / "libcuda.so.1"
    subprocess.run([*build, "-Wl,-soname,libcuda.so.1", STAND_IN / "cuda.c", "-o", driver], check=True)
    subprocess.run([*build, STAND_IN / "calls.c", driver, "-ldl", "-o", folder / "libc10_cuda.so"], check=True)
    shutil.copy(folder / "libc10_cuda.so", folder / "libtorch_cuda.so")
    (folder / "libnvidia-ml.so.1").symlink_to(driver)
    return folder


class Card:
    """Of 4000 MiB."""

    def __init__(self, elbowroom, libraries):
        self._elbowroom = elbowroom
        self._file = elbowroom.folder / "card"
        self.env = {"STAND_IN_CARD": self._file, "LD_LIBRARY_PATH": libraries, "PYTHONPATH": STAND_IN}
        self.set()

    def set(self, neighbour_mib=0, lacks_host_numa=False):
        self._file.write_bytes(struct.pack("5Q", 4000 << 20, neighbour_mib << 20, 0, 0, lacks_host_numa))

    def command(self, source):
        return python(PRELUDE + textwrap.dedent(source))

    def run(self, source, *flags, status=0, **options):
        job = self._elbowroom("run", *flags, "--", *self.command(source), env=self.env, **options)
        assert job.returncode == status and "switched off" not in job.stderr, job
        return job


@pytest.fixture
def card(elbowroom, stand_in_libraries):
    return Card(elbowroom, stand_in_libraries)


@pytest.fixture(params=["native", "expandable"])
def either_allocator(request, card):
    if request.param == "expandable":
        card.env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return card
