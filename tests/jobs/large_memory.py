"""Jobs that keep about MEGABYTES of data. Each prints the seconds that its work took, and a digest.

python large_memory.py NAME MEGABYTES
"""

import hashlib
import multiprocessing
import os
import random
import sys
import time

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def timed(work):
    began = time.monotonic()
    result = work()
    print(f"{time.monotonic() - began:.3f}", hashlib.sha256(repr(result).encode()).hexdigest()[:16], flush=True)
    os._exit(0)


def small_network():
    """A step of a model of 20 MB on a batch of 256, which gives 4 MB of outputs."""
    import numpy

    generator = numpy.random.default_rng(0)
    first, second = (generator.standard_normal((1024, width), numpy.float32) / 32 for width in (1024, 4096))

    def step(batch=None):
        batch = generator.standard_normal((256, 1024), numpy.float32) if batch is None else batch
        hidden = numpy.maximum(batch @ first, 0)
        output = hidden @ second
        second[:] -= 1e-6 * (hidden.T @ output)
        return output

    return numpy, step


def leak(megabytes):
    """Keeps every step's outputs, and never looks at them."""
    _, step = small_network()
    timed(lambda: [step() for _ in range(megabytes // 4)][-1].sum())


def predictions(megabytes):
    """Keeps every step's outputs, and joins them at the end."""
    numpy, step = small_network()
    timed(lambda: numpy.concatenate([step() for _ in range(megabytes // 8)]).argmax(1).sum())


def dataset(megabytes):
    """Loads samples of 1 MB, and trains on them for two epochs, each in a new order."""
    numpy, step = small_network()

    def work():
        generator = numpy.random.default_rng(1)
        samples = [generator.random((256, 1024), numpy.float32) for _ in range(megabytes)]
        orders = [generator.permutation(megabytes).reshape(-1, 4) for _ in range(2)]
        return [step(sum(samples[index] for index in batch)).sum() for order in orders for batch in order]

    timed(work)


def arrow(megabytes):
    """Reads a Parquet file again and again into one table, and aggregates that."""
    import numpy
    import pyarrow
    from pyarrow import compute, parquet

    generator, file = numpy.random.default_rng(0), pyarrow.BufferOutputStream()
    keys = generator.integers(0, 1000, 200_000)
    columns = {"key": keys, "value": generator.random(len(keys)), "text": [f"sample {key:013}" for key in keys]}
    parquet.write_table(pyarrow.table(columns), file, compression="zstd")
    data = file.getvalue()

    def work():
        table = pyarrow.concat_tables(parquet.read_table(data, use_threads=False) for _ in range(megabytes // 8))
        totals = table.group_by("key", use_threads=False).aggregate([("value", "max"), ("value", "count")])
        return totals.sort_by("key").to_pylist(), compute.sum(compute.count_substring(table["text"], "7")).as_py()

    timed(work)


def creep(megabytes):
    """Four forked workers read a list of dictionaries in random order, and so copy it."""
    rows = [{"name": f"{n:0200}", "box": [n + k + 0.5 for k in range(8)]} for n in range(megabytes * 240)]
    totals, together = multiprocessing.SimpleQueue(), multiprocessing.Barrier(4)

    def read(seed):
        order = random.Random(seed).sample(range(len(rows)), len(rows))
        totals.put(sum(hashlib.sha256(rows[i]["name"].encode() * 100).digest()[0] + sum(rows[i]["box"]) for i in order))
        together.wait()

    def work():
        workers = [multiprocessing.get_context("fork").Process(target=read, args=(seed,)) for seed in range(4)]
        for worker in workers:
            worker.start()
        return [totals.get() for _ in workers]

    timed(work)


def objects(megabytes):
    """Builds millions of small Python objects, and reads them once."""

    def work():
        rows = [{"name": f"{n:040}", "box": (n + 0.5, n - 0.5)} for n in range(megabytes * 2500)]
        kept.append(rows)
        return sum(row["box"][0] for row in rows)

    kept = []
    timed(work)


JOBS = {job.__name__: job for job in (leak, predictions, dataset, arrow, creep, objects)}

if __name__ == "__main__":
    JOBS[sys.argv[1]](int(sys.argv[2]))
