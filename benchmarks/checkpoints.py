"""Times `elbowroom checkpoints` on folders of the Trainer's saves, each with 10 files.

    python benchmarks/checkpoints.py

The target is 0.5 s for 1,000 saves, and a time that grows no faster than their number. The tensors are tiny, since only
the ends of a file are read, but there are as many as in a small transformer, and each state holds the log so far.
The last column compares its CPU time with that of a Python that only reads the start of each file.
"""

import argparse
import json
import os
import resource
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
from io import BytesIO
from pathlib import Path

TENSORS = 100
BARE_READ = """
import os, sys
for folder, _, names in os.walk(sys.argv[1]):
    for name in names:
        with open(os.path.join(folder, name), "rb") as file:
            file.read(64)
"""


def torch_file(tensors):
    with zipfile.ZipFile(data := BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}q\0" + bytes(60 * tensors) + b".")
        for number in range(tensors):
            archive.writestr(f"archive/data/{number}", b"data")
    return data.getvalue()


def safetensors_file(tensors):
    entries = {
        f"transformer.h.{n}.weight": {"dtype": "F32", "shape": [1], "data_offsets": [4 * n, 4 * n + 4]}
        for n in range(tensors)
    }
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + b"data" * tensors


def make_saves(folder, count):
    files = {"model.safetensors": safetensors_file(TENSORS), "optimizer.pt": torch_file(3 * TENSORS)}
    files |= dict.fromkeys(["scheduler.pt", "rng_state.pth", "training_args.bin"], torch_file(1))
    configs = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    files |= dict.fromkeys(configs, json.dumps({"model_type": "gpt2"}, indent=2).encode())
    log = ""
    for step in range(500, 500 * count + 1, 500):
        log += f'    {{\n      "loss": {1000 / step},\n      "step": {step}\n    }},\n'
        state = f'{{\n  "best_model_checkpoint": "out/checkpoint-500",\n  "log_history": [\n{log[:-2]}\n  ]\n}}\n'
        (save := folder / f"checkpoint-{step}").mkdir(parents=True)
        for name, data in (files | {"trainer_state.json": state.encode()}).items():
            (save / name).write_bytes(data)


def measure(*arguments):
    """Runs Python. Returns the seconds on the clock, those of the processor, and the output."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    output = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


def one_round(folder, count):
    seconds, cpu_seconds, output = measure("-m", "elbowroom", "checkpoints", folder)
    assert output.count("  whole") == count and "--thin 1" in output, output[-1000:]
    return seconds, cpu_seconds, cpu_seconds / measure("-c", BARE_READ, folder)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--saves", type=int, nargs="+", default=[250, 500, 1000, 2000])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("saves  seconds  CPU seconds  CPU ms a save  x a bare read")
    for count in args.saves:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ELBOWROOM_HOME"] = os.path.join(scratch, "home")
            make_saves(folder := Path(scratch, "out"), count)
            rounds = [one_round(folder, count) for _ in range(args.rounds)]
        seconds, cpu_seconds, ratio = map(statistics.median, zip(*rounds, strict=True))
        print(f"{count:5}  {seconds:7.2f}  {cpu_seconds:11.2f}  {1000 * cpu_seconds / count:13.2f}  {ratio:13.1f}")


if __name__ == "__main__":
    main()
