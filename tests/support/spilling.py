"""Jobs that write files whose contents can be checked, for the tests of remedies."""

import inspect
import os
import random
import textwrap
from pathlib import Path

from support.jobs import python

SAVE = 2_000_000


def contents(seed, size=SAVE):
    """Random floats that grow with the number in `seed`, as weights move on from one save to the next."""
    data = bytearray(random.Random(seed).randbytes(size))
    number = int("0" + "".join(filter(str.isdecimal, str(seed))))
    data[3::4] = bytes([number % 127]) * (size // 4)
    return bytes(data)


_PRELUDE = f"""
import os, random, shutil, sys, time

SAVE = {SAVE}

{inspect.getsource(contents)}

def save(name, seed, size={SAVE}):
    data = contents(seed, size)
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "wb", buffering=0) as file:
        for start in range(0, size, 1 << 18):
            file.write(data[start : start + (1 << 18)])

def saves(numbers, pattern="model.{{}}.pth"):
    for number in numbers:
        save(pattern.format(number), number)

def load(name):
    with open(name, "rb") as file:
        return file.read()

def link_text(name):
    # Past the guard, which shows a spilled file as a file.
    import ctypes
    text, readlinkat = ctypes.create_string_buffer(4096), {{"x86_64": 267, "aarch64": 78}}[os.uname().machine]
    ctypes.CDLL(None).syscall(readlinkat, -100, os.fsencode(name), text, 4095)
    return os.fsdecode(text.value)

def is_spilled(name):
    return "/elbowroom-" in link_text(name)

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
"""


def job(source, *arguments):
    """The command for a snippet that may use `contents`, `save`, `saves`, and the rest of `_PRELUDE`."""
    return ["--", *python(_PRELUDE + textwrap.dedent(source), *arguments)]


def is_whole(path, seed, size=SAVE):
    return Path(path).read_bytes() == contents(seed, size)


def names(folder):
    return sorted(os.listdir(folder))


def links(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_symlink())


def targets(spill_folder):
    return sorted(path.name for path in Path(spill_folder).glob("elbowroom-*/*/*"))
