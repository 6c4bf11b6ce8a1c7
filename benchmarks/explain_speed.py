"""Time and memory of `elbowroom explain` on huge logs of several shapes, and of `explain()` too on small inputs.

Each huge log has its failure in the middle, so all of it must be read. Where the steps start anew after it, it is
an earlier run's, and has to be mentioned. Needs room for one log in the temporary folder.
"""

import argparse
import base64
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from elbowroom.units import format_size, parse_size

TARGET_S_PER_GB, TARGET_BYTES, TARGET_SMALL_S = 10, 100e6, 0.2
FAILURE = b"""
Traceback (most recent call last):
  File "train.py", line 80, in save
    file.write(weights)
OSError: [Errno 122] Disk quota exceeded
"""
STEP = "2025-03-01 12:00:{:02} INFO epoch 3 step {}/90000 loss={:.4f} lr=0.0003 memory: {} MB data_time 0.01\n"
PIECE_BYTES = 1 << 20
CALL = "import sys, elbowroom; assert elbowroom.explain({}).cause == 'quota'"


def shapes() -> dict[str, bytes]:
    """A piece of each kind of log, to be repeated."""
    draw = random.Random(0)
    steps = "".join(STEP.format(n % 60, n, draw.random(), draw.randrange(9999)) for n in range(12_000)).encode()
    bar = "".join(f"\r {n % 100}%|\u2588\u2588\u258c  | {n}/90000 [01:02<10:00, 5.5it/s]" for n in range(25_000))
    docs = b"".join(page.read_bytes() for page in sorted(Path(os.__file__).parent.glob("pydoc_data/topics.py")))
    return {
        "training": steps,
        "one line": steps.replace(b"\n", b" "),
        "progress bar": bar.encode(),
        "warnings": b"WARNING: CUDA out of memory. Tried to allocate 2.00 GiB; skipping batch\n",
        "prose": docs,
        "base64": base64.b64encode(draw.randbytes(PIECE_BYTES)),
        "one letter": b"e",
        "blank lines": b"\n",
    }


def write_log(path: Path, piece: bytes, size_bytes: int) -> None:
    piece = (piece * (PIECE_BYTES // len(piece) + 1))[:PIECE_BYTES]
    count = max(size_bytes // PIECE_BYTES, 2)
    with path.open("wb") as file:
        for index in range(count):
            file.write(FAILURE + piece if index == count // 2 else piece)


def measure(*command: object) -> tuple[float, float, int, bytes]:
    """Wall seconds, CPU seconds, peak bytes and output."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak, output


def notebook(cell_count: int, output: bytes) -> bytes:
    """One in which every cell prints `output`, and the middle one fails."""
    texts = [output + FAILURE * (number == cell_count // 2) for number in range(cell_count)]
    outputs = [{"output_type": "stream", "text": text.decode().splitlines(keepends=True)} for text in texts]
    return json.dumps({"cells": [{"cell_type": "code", "outputs": [each]} for each in outputs], "nbformat": 4}).encode()


def median_seconds(*command: object) -> tuple[float, float]:
    """How long a command takes, and that as a multiple of an empty Python's time."""
    pairs = [(measure(*command)[0], measure("-c", "pass")[0]) for _ in range(7)]
    seconds, bare_s = map(statistics.median, zip(*pairs, strict=True))
    return seconds, seconds / bare_s


def time_small_inputs(path: Path) -> bool:
    """Prints each time, start-up included, and returns whether the small log met its target."""
    steps = shapes()["training"]
    inputs = {
        "small log": steps[:5000] + FAILURE,
        "500 kB log": steps[:500_000] + FAILURE,
        "small notebook": notebook(30, steps[:1000]),
        "6 MB notebook": notebook(300, steps[:20_000]),
    }
    times = {}
    for name, data in inputs.items():
        path.write_bytes(data)
        times[f"{name}, command"] = median_seconds("-m", "elbowroom", "explain", path)
        times[f"{name}, explain()"] = median_seconds("-c", CALL.format("open(sys.argv[1], 'rb').read()"), path)
    times["exception, explain()"] = median_seconds("-c", CALL.format("OSError(122, 'Disk quota exceeded')"))
    print("small inputs   target 200 ms for the small log")
    for name, (seconds, ratio) in times.items():
        print(f"  {name:26} {seconds * 1000:5.0f} ms, {ratio:.1f}x an empty Python")
    return times["small log, command"][0] <= TARGET_SMALL_S


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default=10**9, help="of each huge log (default 1GB)")
    size_bytes = parser.parse_args().size
    allowed_s = max(TARGET_S_PER_GB * size_bytes / 1e9, 2)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "train.log")
        met = time_small_inputs(log)
        print(f"{format_size(size_bytes)} logs   target {allowed_s:.0f} s and 100 MB")
        for name, piece in shapes().items():
            write_log(log, piece, size_bytes)
            read_s = measure("-c", "import sys\nf = open(sys.argv[1], 'rb')\nwhile f.read(1 << 20): pass", log)[0]
            wall_s, cpu_s, peak, output = measure("-m", "elbowroom", "explain", "--json", log)
            is_found = any("Disk quota exceeded" in line for line in json.loads(output)["evidence"])
            figures = f"{wall_s:5.1f} s ({cpu_s:.1f} s CPU, {wall_s / read_s:.0f}x a bare read)  {format_size(peak)}"
            print(f"  {name:13} {figures}  {'found' if is_found else 'MISSED'}", flush=True)
            met &= wall_s <= allowed_s and peak <= TARGET_BYTES and is_found
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
