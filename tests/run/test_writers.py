"""Every way of writing is held on a really full filesystem, and ends with the right bytes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.cramped import fill
from support.holding import DATA, DIGEST, HELD, rescue, writer
from support.jobs import python

PLAIN = [
    *("buffered", "unchecked_write", "pwrite", "writev", "pwritev", "fallocate", "pickled", "zipped", "sendfile"),
    *("cp", "tar", "tee", "shell_printf", "stdio", "mapped", "mapped_and_deleted", "sqlite"),
]
LIBRARIES = [
    *("numpy_save", "numpy_tofile", "numpy_memmap", "hdf5", "lmdb", "lmdb_writemap", "parquet", "safetensors"),
    *("tensorstore", "tensorboard", "torch_save", "torch_distributed"),
]


@pytest.mark.parametrize("way", PLAIN + [pytest.param(way, marks=pytest.mark.slow) for way in LIBRARIES])
def test_held_on_tmpfs(elbowroom, mounts, way):
    disk = mounts.tmpfs("16m")
    filler = fill(disk, leave=1 << 20)
    job = rescue(elbowroom.start("run", "--wait", "10m", "--", *writer(way, disk)), filler)
    assert job.stdout == DIGEST
    assert "resumed after" in job.stderr


@pytest.mark.parametrize("way", ["buffered", "writev", "fallocate", "cp", "stdio", "mapped"])
@pytest.mark.parametrize("filesystem", ["ext4", pytest.param("xfs", marks=pytest.mark.slow)])
def test_held_on_a_block_device(elbowroom, mounts, filesystem, way):
    disk = mounts.ext4("32m") if filesystem == "ext4" else mounts.xfs()
    filler = fill(disk, leave=1 << 20)
    assert rescue(elbowroom.start("run", "--wait", "10m", "--", *writer(way, disk)), filler).stdout == DIGEST
    assert (disk / "out").read_bytes() == DATA


def test_a_writer_really_fails_without_the_guard(elbowroom, mounts):
    disk = mounts.tmpfs("1m")
    assert "No space left" in elbowroom.spawn(writer("buffered", disk)).wait().stderr
    assert elbowroom.spawn(writer("mapped", disk)).wait().returncode == -7


@pytest.mark.parametrize(
    "statement",
    [
        "open('new', 'w')",
        "os.mkdir('new')",
        "os.symlink('x', 'new')",
        "os.mkfifo('new')",
        "assert libc.mkstemp(ctypes.create_string_buffer(b'newXXXXXX')) > 0",
        "assert libc.mkdtemp(ctypes.create_string_buffer(b'newXXXXXX'))",
        "assert libc.fopen(b'new', b'w')",
    ],
)
@pytest.mark.parametrize("filesystem", ["tmpfs", "ext4"])
def test_held_when_inodes_run_out(elbowroom, mounts, filesystem, statement):
    disk = getattr(mounts, filesystem)("8m", inodes=32)
    with pytest.raises(OSError, match="No space"):
        for number in range(1000):
            (disk / f"filler{number}").touch()
    job = elbowroom.start(
        "run", "--wait", "10m", "--", *python(f"import ctypes, os; libc = ctypes.CDLL(None); {statement}"), cwd=disk
    )
    assert "no inodes left" in rescue(job, disk / "filler0").stderr
    assert len(list(disk.glob("new*"))) == 1


def test_a_terabyte_of_sparse_mapping_takes_only_what_is_touched(elbowroom, mounts):
    disk = mounts.tmpfs("8m")
    filler = fill(disk)
    source = """
        import mmap, sys
        with open(sys.argv[1], "w+b") as file:
            file.truncate(1 << 40)
            mmap.mmap(file.fileno(), 1 << 40)[1 << 39] = 7
    """
    rescue(elbowroom.start("run", "--", *python(source, disk / "sparse")), filler)
    assert (disk / "sparse").stat().st_blocks * 512 < 1 << 20


def test_a_fault_past_the_end_stays_fatal_and_reaches_faulthandler(elbowroom, mounts):
    disk = mounts.tmpfs("1m")
    fill(disk)
    source = """
        import faulthandler, mmap, sys
        faulthandler.enable()
        with open(sys.argv[1], "w+b") as file:
            file.truncate(1 << 20)
            memory = mmap.mmap(file.fileno(), 1 << 20)
            file.truncate(0)
            memory[5000] = 1
    """
    job = elbowroom("run", "--", *python(source, disk / "cut"))
    assert (job.returncode, "Fatal Python error: Bus error" in job.stderr, HELD in job.stderr) == (-7, True, False)


def test_errno_is_left_alone_by_a_call_that_was_held(elbowroom, mounts):
    disk = mounts.tmpfs("1m")
    filler = fill(disk)
    source = """
        import ctypes, os, sys
        libc = ctypes.CDLL(None, use_errno=True)
        fd = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
        ctypes.set_errno(42)
        print(libc.write(fd, b"abc", 3), ctypes.get_errno())
    """
    assert rescue(elbowroom.start("run", "--wait", "10m", "--", *python(source, disk / "f")), filler).stdout == "3 42\n"


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    build = Path(__file__).parents[2] / "native" / "build.py"
    subprocess.run([sys.executable, build, "--strict", "--sanitize", folder], check=True)
    runtime = subprocess.run(["cc", "-print-file-name=libasan.so"], check=True, capture_output=True, text=True).stdout
    # Until it has set itself up, the sanitizer must call no hook: neither malloc, nor setrlimit for its core dumps.
    options = "detect_leaks=0:handle_sigbus=0:disable_coredump=0"
    return ["env", f"LD_PRELOAD={runtime.strip()}:{folder / 'libelbowroom.so'}", f"ASAN_OPTIONS={options}"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["writev", "stdio", "mapped", "sendfile", "fallocate"])
@pytest.mark.parametrize("place", ["disk", "fuse", "shm", "spill"])
def test_under_the_sanitizers(elbowroom, mounts, sanitized, tmp_path, way, place):
    disk = mounts.shm("8m") if place == "shm" else mounts.tmpfs("8m")
    filler = fill(disk, leave=1 << 20)
    moves = place == "shm" or (place == "spill" and way != "mapped")
    folder = mounts.fuse(disk) if place == "fuse" and way not in ("mapped", "fallocate") else disk
    options = ["--spill", mounts.tmpfs("16m")] if place == "spill" else []
    job = elbowroom.start("run", "--wait", "10m", *options, "--", *sanitized, *writer(way, folder))
    assert (job.wait() if moves else rescue(job, filler)).stdout == DIGEST, job
    assert "Sanitizer" not in job.stderr
    assert os.path.exists(filler) == moves
