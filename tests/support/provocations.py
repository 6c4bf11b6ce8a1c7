"""Small real jobs that fill a disk in misleading ways, and the verdict that each deserves."""

import re
import textwrap
from dataclasses import dataclass

from support.jobs import python

PRELUDE = """
import os, sys, tempfile, time
MB = 1 << 20
def write(path, megabytes):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        for _ in range(int(megabytes * 16)):
            file.write(os.urandom(MB // 16))
def train(seconds):
    time.sleep(seconds)
"""


@dataclass(frozen=True)
class Provocation:
    """The job's folder is roomy, and `d` in it is a small disk."""

    pattern: str | None
    name: str
    source: str
    fix: str  # a regular expression for the first fix
    variables: tuple[tuple[str, str], ...] = ()  # paths from the job's folder

    def provoke(self, elbowroom, mounts):
        mounts.tmpfs("12m", at=elbowroom.folder / "d")
        env = {name: elbowroom.folder / path for name, path in self.variables}
        elbowroom("run", "--wait=0", "--", *python(PRELUDE + textwrap.dedent(self.source)), env=env)
        return elbowroom.verdict()

    def is_met_by(self, verdict):
        has_fix = bool(verdict["fixes"] and re.search(self.fix, verdict["fixes"][0]))
        return (verdict["cause"], verdict["pattern"]) == ("disk", self.pattern) and has_fix


_DOWNLOAD = """
    sys.path.insert(0, {tests!r})
    from support.hub import Hub
    hub = Hub()
    hub.files["model.safetensors"] = os.urandom(20 * MB)
    import huggingface_hub
    huggingface_hub.hf_hub_download("org/model", "model.safetensors", endpoint=hub.url)
""".format(tests=__file__.rsplit("/", 2)[0])

PROVOCATIONS = [
    Provocation(
        "cache", "a hub download where a variable says", _DOWNLOAD, "HF_HUB_CACHE", (("HF_HUB_CACHE", "d/hub"),)
    ),
    Provocation(
        "cache",
        "downloads fill it and the log fails",
        "write('d/.cache/torch/hub/checkpoints/resnet.pth', 11.5); train(1); write('d/train.log', 1)",
        "TORCH_HOME",
        (("HOME", "d"),),
    ),
    Provocation(
        "temporary",
        "an archive is unpacked",
        "with tempfile.TemporaryDirectory() as folder:\n for n in range(999): write(f'{folder}/{n}.jpg', 0.125)",
        "TMPDIR",
        (("TMPDIR", "d"),),
    ),
    Provocation(
        None,
        "a temporary file fails after the results",
        "write('d/out/features.bin', 11.5); train(1); tempfile.TemporaryFile().write(bytes(MB))",
        "write to a larger disk",
        (("TMPDIR", "d"),),
    ),
    Provocation(
        None,
        "a file made by a raw system call",
        """
        import ctypes
        write("d/a", 0.25); train(1.5)
        how = (ctypes.c_uint64 * 3)(os.O_WRONLY | os.O_CREAT, 0o600, 0)
        fd = ctypes.CDLL(None).syscall(437, -100, b"d/b", how, ctypes.c_size_t(24))  # openat2
        while True:
            os.write(fd, bytes(MB))
        """,
        "write to a larger disk|free room on",
    ),
]
