"""The command that a hold notice gives for a cache frees what it says, and takes nothing else."""

import hashlib
import os
import re
import subprocess
import sys
import time

import pytest

from elbowroom.limits.caches import known_caches
from elbowroom.limits.cleanup import Use, find_cleanup
from support.cramped import fill
from support.jobs import python

MEGABYTE = bytes(1 << 20)
TOOLS = os.path.dirname(sys.executable) + os.pathsep + os.defpath


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(MEGABYTE)
    return path


def put_model(hub, name, revision=None):
    repository = hub / f"models--{name.replace('/', '--')}"
    revision = revision or hashlib.sha1(name.encode()).hexdigest()
    blob = put(repository / "blobs" / ("b" * 64))
    (repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "snapshots" / revision / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    return blob


def cleanups(disk, environ):
    use = Use((), since=time.time() + 1)
    found = [find_cleanup(cache, disk.stat().st_dev, use, 60) for cache in known_caches({"HOME": str(disk)} | environ)]
    return list(filter(None, found))


def advised(elbowroom, disk, environ, first="pass"):
    """The commands in the notice of a job that does `first`, and is then held."""
    fill(disk)
    source = f"import ctypes, mmap, os, time\n{first}\nopen('out', 'wb').write(bytes(1 << 20))"
    job = elbowroom.start("run", "--", *python(source), cwd=disk, env={"HOME": disk, "PATH": TOOLS} | environ)
    job.expect("or: elbowroom room")
    job.process.terminate()
    return re.findall(r"if no job needs it: (.*)", job.wait().stderr)


def follow(command):
    environment = os.environ | {"PATH": TOOLS}
    subprocess.run(command, shell=True, check=True, input=b"y\n", env=environment)


@pytest.mark.parametrize(
    "variable", [cache.variable for cache in known_caches({"HF_HUB_CACHE": "/a", "HF_DATASETS_CACHE": "/b"})]
)
def test_a_folder_of_results_is_no_cache_whatever_variable_names_it(variable, mounts):
    disk = mounts.tmpfs("16m")
    for name in ("results.bin", "models/best.pt", "datasets/mine/part-0.parquet", "hub/notes", "cache/features.npy"):
        put(disk / "me" / name)
    assert cleanups(disk, {variable: str(disk / "me")}) == []


def test_only_what_torch_downloaded_is_named(elbowroom, mounts):
    disk = mounts.tmpfs("8m")
    results, download = put(disk / "me/results.bin"), put(disk / "me/hub/checkpoints/resnet.pth")
    (command,) = advised(elbowroom, disk, {"TORCH_HOME": disk / "me"})
    follow(command)
    assert results.exists() and not download.exists()


def test_the_command_frees_the_model_that_is_not_open(elbowroom, mounts):
    disk = mounts.tmpfs("8m")
    used, idle = put_model(disk / "hf/hub", "org/used"), put_model(disk / "hf/hub", "labs/idle")
    token = put(disk / "hf/token")
    (command,) = advised(elbowroom, disk, {"HF_HOME": disk / "hf"}, f"model = open({str(used)!r})")
    assert command == f"rm -r {disk}/hf/hub/models--labs--idle"
    follow(command)
    assert used.exists() and token.exists() and not idle.exists()


def test_a_model_in_use_is_not_taken_for_its_idle_twin_under_another_name(elbowroom, mounts):
    disk = mounts.tmpfs("8m")
    used, idle = (put_model(disk / "hf/hub", name, "a" * 40) for name in ("openai-community/gpt2", "gpt2"))
    (command,) = advised(elbowroom, disk, {"HF_HOME": disk / "hf"}, f"model = open({str(used)!r})")
    assert command == f"rm -r {disk}/hf/hub/models--gpt2"
    follow(command)
    assert used.exists() and not idle.exists()


def test_pips_own_command_is_given_only_if_it_frees_something(mounts):
    disk = mounts.tmpfs("8m")
    results, environ = put(disk / "me/results.bin"), {"PIP_CACHE_DIR": str(disk / "me")}
    assert cleanups(disk, environ) == []
    wheel = put(disk / "me/wheels/ab/a-1.0-py3-none-any.whl")
    (cleanup,) = cleanups(disk, environ)
    follow(cleanup.command)
    assert cleanup.size_bytes == len(MEGABYTE) and results.exists() and not wheel.exists()


def test_files_that_an_environment_also_links_to_free_nothing(mounts):
    disk = mounts.tmpfs("8m")
    cached = put(disk / ".cache/uv/archive-v0/torch.so")
    assert [cleanup.command for cleanup in cleanups(disk, {})] == ["uv cache clean"]
    os.link(cached, disk / "installed.so")
    assert cleanups(disk, {}) == []


@pytest.mark.parametrize(
    "use",
    [
        "kept = open(path)",
        "fd = os.open(path, os.O_RDONLY); ctypes.CDLL(None).mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, fd, None);"
        " os.close(fd)",
        "time.sleep(0.05); open(path, 'rb').read()",
        "open(path, 'r+').close()",
    ],
    ids=["open", "mapped", "read", "written"],
)
def test_what_the_job_uses_is_left_out(use, elbowroom, mounts):
    disk = mounts.tmpfs("8m")
    used, idle = put(disk / ".triton/cache/a/kernel.so"), put(disk / ".nv/ComputeCache/0/kernel")
    assert advised(elbowroom, disk, {}, f"path = {str(used)!r}; {use}") == [f"rm -r {idle.parents[1]}"]
