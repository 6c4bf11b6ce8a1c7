"""Uses PyTorch's loader in many ways, each prefetching about 48 samples, and prints a digest of each.

A digest covers the order of the batches, what the workers' generators drew, and the main generator's final state.
It does not depend on SAMPLE_FLOATS, so a run for reference can be quick.
"""

import gc
import hashlib
import json
import mmap
import multiprocessing
import os
import random
import sys
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

FLOATS = int(os.environ.get("SAMPLE_FLOATS", 1 << 20))
DEEP = {"num_workers": 3, "prefetch_factor": 16}

ever_held = []


def sample(index, *extra):
    tensor = torch.full((FLOATS,), float(index))
    draws = [torch.rand(()).item(), random.random(), np.random.rand(), get_worker_info().id, *extra]
    tensor[1 : 1 + len(draws)] = torch.tensor(draws)
    return tensor


class Augmented(Dataset):
    def __init__(self, size=48, broken=None):
        self.size, self.broken = size, broken
        self.own_generator = random.Random(5)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.broken:
            raise ValueError(f"sample {index} is broken")
        return sample(index, self.own_generator.random())


class Uneven(IterableDataset):
    """Its workers run out at different times."""

    def __iter__(self):
        return (sample(index) for index in range([30, 2, 18][get_worker_info().id]))


def let_queue_fill():
    """Gives the workers time, and on a busy machine more of it, until some worker has been held."""
    from _elbowroom_injob import loader_board

    time.sleep(0.3)
    slots, deadline = loader_board.job_board().slots(), time.monotonic() + 10
    while not ever_held and time.monotonic() < deadline:
        ever_held.extend(slot for slot in slots if any(slot.column(loader_board.HELD_US)))
        time.sleep(0.02)


class Run:
    def __init__(self):
        torch.manual_seed(0)
        self.digest = hashlib.sha256()

    def take(self, batches, count=None):
        for number, batch in enumerate(batches, 1):
            if number == 1 and FLOATS > 8:
                let_queue_fill()
            self.note(torch.as_tensor(batch).flatten()[:8].tolist(), torch.rand(()).item())
            if number == count:
                break

    def note(self, *values):
        self.digest.update(repr(values).encode())


def shuffled(run):
    run.take(DataLoader(Augmented(), shuffle=True, **DEEP))


def iterable(run):
    run.take(DataLoader(Uneven(), **DEEP))


def persistent_iterable(run):
    loader = DataLoader(Uneven(), persistent_workers=True, **DEEP)
    run.take(loader)
    run.take(loader, 5)


def persistent_with_break(run):
    loader = DataLoader(Augmented(), shuffle=True, persistent_workers=True, **DEEP)
    run.take(loader, 2)
    run.take(loader, 9)


def early_break(run):
    batches = iter(DataLoader(Augmented(), shuffle=True, **DEEP))
    run.take(batches, 2)
    workers = batches._workers
    del batches
    run.note([worker.exitcode for worker in workers])  # torch kills those that do not end by themselves


def several_loaders(run):
    paused = iter(DataLoader(Augmented(), shuffle=True, **DEEP))
    run.take(paused, 1)
    loaders = [DataLoader(Augmented(16), shuffle=True, num_workers=1, prefetch_factor=16) for _ in range(2)]
    run.take(first[:, :8] + second[:, :8] for first, second in zip(*loaders, strict=True))
    run.take(paused, 9)


def worker_exception(run):
    batches = iter(DataLoader(Augmented(broken=30), **DEEP))
    try:
        run.take(batches)
    except ValueError as error:
        run.note(str(error))
    run.take(batches, 3)


def as_array(samples):
    return np.stack(samples)


def arrays(run):
    run.take(DataLoader(Augmented(), collate_fn=as_array, **DEEP))


def named_segments(run):
    torch.multiprocessing.set_sharing_strategy("file_system")
    shuffled(run)
    torch.multiprocessing.set_sharing_strategy("file_descriptor")


def copy_to_own_pages(tensor, *device):
    pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def pinned(run):
    if not torch.accelerator.is_available():  # the thread is torch's own; only the pinning is a plain copy
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_device_index = lambda: 0
        torch.accelerator.set_device_index = lambda index: None
        torch.Tensor.pin_memory = copy_to_own_pages
    batches = iter(DataLoader(Augmented(), shuffle=True, pin_memory=True, **DEEP))
    run.note(batches._pin_memory_thread.is_alive())
    run.take(batches, 40)


def _started_by(method, run):
    context = multiprocessing.get_context(method)
    run.take(DataLoader(Augmented(), shuffle=True, num_workers=1, prefetch_factor=48, multiprocessing_context=context))


def spawn(run):
    _started_by("spawn", run)


def forkserver(run):
    _started_by("forkserver", run)


if __name__ == "__main__":
    torch.set_num_threads(1)
    digests = {}
    for name in sys.argv[1:]:
        print(name, file=sys.stderr)
        run = Run()
        globals()[name](run)
        gc.collect()  # a traceback keeps its loader, and the next workers would inherit it
        run.note(torch.get_rng_state().tolist())
        digests[name] = run.digest.hexdigest()[:16]
    print(json.dumps(digests))
