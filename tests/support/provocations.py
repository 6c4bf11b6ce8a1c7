"""Small real jobs that die in each pattern, and the verdict that each deserves."""

import re
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass

from elbowroom.errors import ElbowroomError
from support.cramped import fill
from support.jobs import JOBS, python, wait_until

PRELUDE = """
import os, shutil, subprocess, sys, tempfile, time
MB = 1 << 20
def write(path, megabytes):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        for _ in range(int(megabytes * 16)):
            file.write(os.urandom(MB // 16))
def train(seconds):
    time.sleep(seconds)
def let_neighbour_in():
    print("neighbour's turn", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


@dataclass(frozen=True)
class Provocation:
    """The job's folder is roomy. `d` in it is a small disk, unless `memory` caps the job instead."""

    pattern: str | None
    name: str
    source: str
    fix: str  # a regular expression for the first fix
    memory: str | None = None
    setup: str = ""  # runs first, unguarded and without the cap
    variables: tuple[tuple[str, str], ...] = ()  # paths from the job's folder
    flags: tuple[str, ...] = ()
    shell: str = 'exec "$@"'  # starts elbowroom

    def provoke(self, elbowroom, mounts, memory_cap):
        """Runs the job, and ends it if it hangs after a kill. Returns the verdict."""
        folder = elbowroom.folder
        if not self.memory:
            mounts.tmpfs("12m", at=folder / "d")
        if self.setup:
            assert elbowroom.spawn(python(PRELUDE + textwrap.dedent(self.setup))).wait().returncode == 0
        (folder / "job.py").write_text(PRELUDE + textwrap.dedent(self.source))
        env = {name: folder / path for name, path in self.variables} | {"OMP_NUM_THREADS": 1}
        prefix = [*(memory_cap(self.memory).prefix if self.memory else []), "sh", "-c", self.shell, "sh"]
        arguments = ["run", "--wait=0", "--overflow=off", *self.flags, "--", sys.executable, "job.py"]
        job = elbowroom.start(*arguments, prefix=prefix, env=env)
        if "let_neighbour_in" in self.source:
            job.expect("neighbour's turn")
            wait_until(lambda: elbowroom.journal().last("disk"))
            fill(folder / "d")
            (folder / "go").touch()
        _end_if_hung(elbowroom, job)
        return elbowroom.verdict()

    def is_met_by(self, verdict):
        cause = "memory" if self.memory else "disk"
        has_fix = bool(verdict["fixes"] and re.search(self.fix, verdict["fixes"][0]))
        return (verdict["cause"], verdict["pattern"]) == (cause, self.pattern) and has_fix


def _end_if_hung(elbowroom, job):
    deadline = time.monotonic() + 240
    while time.monotonic() < deadline:
        try:
            job.process.wait(1)
            return
        except subprocess.TimeoutExpired:
            pass
        try:
            kills = elbowroom.journal().all("oom_kill")
        except (ElbowroomError, IndexError):  # it has not begun its record yet
            continue
        if kills and time.time() - kills[0]["t"] > 6:
            break
    job.process.terminate()
    job.wait()


def _checkpoints(name, source):
    return Provocation("checkpoints", name, source, "keep fewer")


def _runaway(name, source, **more):
    return Provocation("runaway", name, source, "outside the folder", **more)


def _neighbour(name, source, **more):
    return Provocation("neighbour", name, source, "free room on", **more)


def _cache(name, variable, source, variables=(("HOME", "d"),), **more):
    return Provocation("cache", name, source, variable, variables=variables, **more)


def _temporary(name, source, variable="TMPDIR", **more):
    return Provocation("temporary", name, source, variable, variables=(("TMPDIR", "d"),), **more)


def _own_output(name, source, **more):
    return Provocation(None, name, source, "write to a larger disk|free room on", **more)


def _prefetch(name, item, loader):
    source = f"""
        import numpy as np, torch
        class Clips:
            def __len__(self):
                return 9999
            def __getitem__(self, index):
                return {item}
        for batch in torch.utils.data.DataLoader(Clips(), {loader}):
            train(3)
    """
    return Provocation("prefetch", name, source, "prefetch_factor|batch", "650m", flags=("--observe",))


def _copies(name, items, start, memory="330m"):
    source = f"""
        import concurrent.futures, gc, multiprocessing
        items = {items}
        def read(_):
            for count, item in enumerate(items):
                repr(item)
                if count % (len(items) // 50) == 0:
                    time.sleep(0.05)
            time.sleep(3)
        train(1)
        {start}
    """
    return Provocation("copy-on-write", name, source, "numpy or Arrow", memory)


def _growth(name, source, fix="keeps from each step", memory="200m", **more):
    return Provocation("growth", name, source, fix, memory, **more)


def _peak(name, source, fix=r"\d MB", memory="260m", **more):
    return Provocation("peak", name, source, fix, memory, **more)


def _fan_out(name, start, memory="330m"):
    source = f"""
        import concurrent.futures, multiprocessing
        def task(_=0):
            volume = b"x" * (45 * MB)
            time.sleep(0.4)
            smooth = volume[1:]
            time.sleep(5)
        if __name__ == "__main__":
            {start}
    """
    return Provocation("fan-out", name, source, r"\b[1-3] (worker|process)", memory)


def _incident(pattern, script, fix, **more):
    """One of the jobs that were written to be rescued."""
    path = JOBS / "incidents" / script
    source = f"""
        import runpy
        sys.path.insert(0, {str(path.parent)!r})
        os.symlink("d", "disk")
        runpy.run_path({str(path)!r}, run_name="__main__")
    """
    return Provocation(pattern, script, source, fix, **more)


_DOWNLOAD = """
    sys.path.insert(0, {tests!r})
    from support.hub import Hub
    hub = Hub()
    hub.files["model.safetensors"] = os.urandom(20 * MB)
    import huggingface_hub
    huggingface_hub.hf_hub_download("org/model", "model.safetensors", endpoint=hub.url)
""".format(tests=__file__.rsplit("/", 2)[0])

PROVOCATIONS = [
    _checkpoints("numbered files", "for n in range(99): write(f'd/model.{n}.pth', 2.5); train(0.4)"),
    _checkpoints(
        "a folder for each step",
        """
        for n in range(99):
            write(f"d/out/checkpoint-{n}00/model.safetensors", 1)
            write(f"d/out/checkpoint-{n}00/optimizer.pt", 2)
            train(0.4)
        """,
    ),
    _checkpoints(
        "staged and renamed",
        "for n in range(99): write('d/tmp.part', 2.5); os.rename('d/tmp.part', f'd/epoch={n}.ckpt'); train(0.4)",
    ),
    _checkpoints(
        "safetensors",
        """
        import numpy as np, safetensors.numpy
        for n in range(99):
            safetensors.numpy.save_file({"w": np.ones(330_000)}, f"d/step_{n}.safetensors")
            train(0.4)
        """,
    ),
    _checkpoints(
        "the log fails first",
        """
        for n in range(4):
            write(f"d/ckpt_{n}.pt", 2.9)
            train(0.4)
        write("d/train.log", 1)
        """,
    ),
    _runaway(
        "dd appends a file to itself",
        "write('d/f', 0.5); os.execvp('dd', 'dd if=d/f of=d/f oflag=append conv=notrunc bs=64k'.split())",
    ),
    _runaway(
        "a loop copies its own output",
        "write('d/f', 0.5); shutil.copyfileobj(open('d/f', 'rb'), open('d/f', 'ab'))",
    ),
    _runaway(
        "a zip of its own folder",
        """
        import zipfile
        write("d/out/a", 1)
        with zipfile.ZipFile("d/out/code.zip", "w") as archive:
            for name in sorted(os.listdir("d/out")):
                archive.write(f"d/out/{name}")
        """,
        flags=("--observe",),
    ),
    _runaway(
        "shards merged into one that the glob matches",
        """
        import glob
        for n in range(3):
            open(f"d/{n}.jsonl", "w").write('{"text": "a line"}\\n' * 20000)
        with open("d/all.jsonl", "w") as merged:
            for path in sorted(glob.glob("d/*.jsonl")):
                merged.writelines(open(path))
        """,
    ),
    _runaway("tee feeds its input", "write('d/f', 0.5); sys.exit(subprocess.call('tee -a d/f <d/f >&-', shell=True))"),
    _neighbour("nearly full before the run", "write('d/results.bin', 3)", setup="write('d/theirs', 11)"),
    _neighbour("full before the run", "write('d/results.bin', 1)", setup="write('d/theirs', 12)"),
    _neighbour("fills during the run", "write('d/a', 1); let_neighbour_in(); write('d/b', 1)"),
    _neighbour(
        "fills between saves",
        "for n in range(3): write(f'd/model.{n}.pt', 1); train(0.4)\nlet_neighbour_in(); write('d/model.3.pt', 1)",
    ),
    _neighbour(
        "fills under an open log",
        "log = open('d/log', 'wb', 0); log.write(b'x'); let_neighbour_in()\nwhile True: log.write(bytes(999))",
    ),
    _cache("a hub download", "HF_HOME", _DOWNLOAD),
    _cache("a hub download where a variable says", "HF_HUB_CACHE", _DOWNLOAD, (("HF_HUB_CACHE", "d/hub"),)),
    _cache(
        "a data set is prepared",
        "HF_HOME",
        "import datasets; datasets.Dataset.from_generator(lambda: ({'x': os.urandom(9999)} for _ in range(2000)))",
    ),
    _cache(
        "artifacts are staged",
        "WANDB_DATA_DIR",
        """
        write("model.pt", 3)
        os.makedirs(staging := os.path.expanduser("~/.local/share/wandb/artifacts/staging"))
        for _ in range(9):
            shutil.copy("model.pt", tempfile.mkstemp(dir=staging)[1])
        """,
    ),
    _cache(
        "downloads fill it and the log fails",
        "TORCH_HOME",
        "write('d/.cache/torch/hub/checkpoints/resnet.pth', 11.5); train(1); write('d/train.log', 1)",
    ),
    _temporary("a nameless file", "file = tempfile.TemporaryFile()\nwhile True: file.write(bytes(MB)); train(0.1)"),
    _temporary("a named file", "with tempfile.NamedTemporaryFile() as file: file.write(bytes(20 * MB))"),
    _temporary(
        "an archive is unpacked",
        "with tempfile.TemporaryDirectory() as folder:\n for n in range(999): write(f'{folder}/{n}.jpg', 0.125)",
    ),
    _temporary(
        "sort",
        "sys.exit(subprocess.call('seq 4000000 | sort -S 2M >/dev/null', shell=True))",
    ),
    _temporary(
        "joblib hands over an array",
        """
        import joblib, numpy as np
        joblib.Parallel(2, temp_folder=tempfile.gettempdir())(joblib.delayed(len)(np.ones(3 * MB)) for _ in "ab")
        """,
        "JOBLIB_TEMP_FOLDER",
    ),
    _own_output("one large result", "write('d/features.bin', 20)"),
    _own_output("an inherited stdout", "while True: print('x' * 99999); train(0.01)", shell='exec "$@" >d/log'),
    _own_output(
        "a program without the library",
        """
        write("d/a", 0.25); train(1.5)
        subprocess.call(["sh", "-c", "sleep 1.5; head -c 11000000 /dev/zero > d/b"], env={"PATH": os.defpath})
        write("d/c", 3)
        """,
    ),
    _own_output(
        "a file made by a raw system call",
        """
        import ctypes
        write("d/a", 0.25); train(1.5)
        how = (ctypes.c_uint64 * 3)(os.O_WRONLY | os.O_CREAT, 0o600, 0)
        fd = ctypes.CDLL(None).syscall(437, -100, b"d/b", how, ctypes.c_size_t(24))  # openat2
        while True:
            os.write(fd, bytes(MB))
        """,
    ),
    _own_output(
        "a temporary file fails after the results",
        "write('d/out/features.bin', 11.5); train(1); tempfile.TemporaryFile().write(bytes(MB))",
        variables=(("TMPDIR", "d"),),
    ),
    _prefetch("a deep queue", "torch.ones(MB)", "batch_size=4, num_workers=2, prefetch_factor=20"),
    _prefetch("large batches", "torch.ones(MB)", "batch_size=16, num_workers=2, prefetch_factor=4"),
    _prefetch("many workers", "torch.ones(MB)", "batch_size=8, num_workers=6"),
    _prefetch("numpy items", "{'x': np.ones(MB)}", "batch_size=3, num_workers=3, prefetch_factor=8"),
    _prefetch(
        "batches that grow", "torch.ones(index // 4 + 1, MB // 4)", "batch_size=4, num_workers=2, prefetch_factor=9"
    ),
    _copies(
        "strings in a Pool", "['%0200d' % n for n in range(400_000)]", "multiprocessing.Pool(4).map(read, range(4))"
    ),
    _copies(
        "dicts in an executor",
        "[{'id': n, 'box': n / 2} for n in range(450_000)]",
        "list(concurrent.futures.ProcessPoolExecutor(4, multiprocessing.get_context('fork')).map(read, range(4)))",
    ),
    _copies(
        "plain forks",
        "[bytes(300) + b'%d' % n for n in range(300_000)]",
        "pids = [os.fork() or read(0) or os._exit(0) for _ in range(4)]; sys.exit(any(os.wait()[1] for _ in pids))",
    ),
    _copies(
        "the collector walks them",
        "[[n] for n in range(900_000)]",
        "[os.fork() or (train(n / 2), gc.collect(), train(9), os._exit(0)) for n in range(5)]; os.wait(); 1 / 0",
    ),
    _copies(
        "a DataLoader",
        "[b'%0400d' % n for n in range(300_000)]",
        "import torch; list(torch.utils.data.DataLoader(range(4), num_workers=4, collate_fn=lambda b: read(b) or 0))",
        "680m",
    ),
    _growth("a list of outputs", "kept = []\nwhile True: kept.append(b'x' * MB); train(0.04)"),
    _growth(
        "a cache without a bound",
        """
        import functools
        tokenize = functools.cache(lambda n: str(n) * 400)
        for n in range(10**9):
            tokenize(n)
            if not n % 400:
                train(0.04)
        """,
    ),
    _growth(
        "a leak under each epoch's rise and fall",
        """
        kept = []
        while True:
            epoch = [b"x" * MB for _ in range(25)]
            train(0.2)
            del epoch
            kept.append(b"x" * 6 * MB)
            train(0.2)
        """,
    ),
    _growth(
        "a leak in a job that reads its data",
        """
        kept = []
        while True:
            for _ in range(3):
                open("batch.bin", "rb").read()
            kept.append(b"x" * MB)
            train(0.04)
        """,
        setup="write('batch.bin', 4)",
    ),
    _growth(
        "segments pile up",
        "import mmap; kept = []\nwhile True: kept.append(mmap.mmap(-1, MB)); kept[-1].write(b'x' * MB); train(0.04)",
        r"\.clone\(\)",
    ),
    _growth(
        "glibc keeps what was freed",
        """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        libc.free(libc.malloc(30 * MB))  # from now on, smaller blocks come from the heap
        for step in range(9999):
            batch = ctypes.memset(libc.malloc(MB + step * 9000), 1, MB + step * 9000)
            [libc.malloc(200_000) for _ in range(6)]
            libc.free(batch)
            train(0.08)
        """,
        "MALLOC_|keeps from each step",
    ),
    _peak("one allocation", "model = b'x' * 80 * MB; train(2); copy = b'x' * (500 * MB)"),
    _peak(
        "a save copies every tensor",
        """
        import numpy as np, safetensors.numpy
        weights = {str(n): np.ones(MB // 2) for n in range(35)}
        train(5)
        safetensors.numpy.save_file({name: array.copy() for name, array in weights.items()}, "model.safetensors")
        """,
    ),
    _peak(
        "predictions are concatenated",
        "import numpy as np; parts = [np.ones(MB // 2) for _ in range(35)]; train(4); np.concatenate(parts)",
    ),
    _peak(
        "a pickle in memory",
        "import pickle; state = [os.urandom(MB) for _ in range(130)]; train(4); pickle.dumps(state)",
    ),
    _peak(
        "a data set is loaded file by file",
        "images = []\nwhile True: images.append(open('image.bin', 'rb').read() * 2); time.sleep(0.03)",
        "stream",
        setup="write('image.bin', 1)",
    ),
    _peak(
        "a table is parsed",
        "import json; rows = [json.loads(line) for line in open('rows.jsonl')]",
        "stream",
        setup="""open('rows.jsonl', 'w').write(('{"id": 1234, "text": "%s"}\\n' % ('word ' * 20)) * 900_000)""",
    ),
    _fan_out("a Pool", "multiprocessing.get_context('fork').Pool(6).map(task, range(6))"),
    _fan_out("a spawned Pool", "multiprocessing.get_context('spawn').Pool(5).map(task, range(5))"),
    _fan_out("an executor", "list(concurrent.futures.ProcessPoolExecutor(6).map(task, range(6)))"),
    _fan_out("joblib", "import joblib; joblib.Parallel(4)(joblib.delayed(task)(n) for n in range(4))", "400m"),
    _fan_out(
        "xargs",
        "sys.exit(task() if sys.argv[1:] else os.system(f'seq 5 | xargs -P5 -n1 {sys.executable} job.py') and 1)",
    ),
    _fan_out(
        "datasets.map",
        "import datasets; datasets.Dataset.from_dict({'x': range(5)}).map(task, num_proc=5)",
        "480m",
    ),
    _incident("growth", "dataset_in_ram.py", "keeps from each step", memory="500m"),
    _incident("growth", "leak.py", "keeps from each step", memory="450m"),
    _incident("growth", "allocator.py", "keeps from each step", memory="600m"),
    _incident("peak", "load_peak.py", "mmap", memory="560m"),
    _incident("peak", "predictions.py", "at a time", memory="650m"),
    _incident("fan-out", "pool.py", r"try \d worker", memory="400m"),
    _incident("copy-on-write", "copy_on_write.py", "numpy or Arrow", memory="600m"),
    _incident("cache", "datasets_cache.py", "HF_HOME", variables=(("HOME", "d"),)),
    _incident("temporary", "temporary.py", "TMPDIR", variables=(("TMPDIR", "d"),)),
    _incident(None, "preprocessing.py", "free room on"),
]
