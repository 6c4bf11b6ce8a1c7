"""A call with a bad pointer ends under the guard as it does without it."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from elbowroom.supervisor.core.preload import LIBRARY

CALLER = Path(__file__).with_name("bad_pointers.py")
READ_NO_POINTER = """
    close dup2 dup3 fsync fdatasync sync_file_range tmpfile tmpfile64 _exit signal __sysv_signal
    ftruncate ftruncate64 fallocate fallocate64 posix_fallocate posix_fallocate64
    dup fcntl fcntl64 pipe pipe2 socket socketpair accept accept4 memfd_create epoll_create epoll_create1 eventfd
    signalfd timerfd_create inotify_init inotify_init1 posix_openpt getaddrinfo
    fork pthread_create bsd_signal sysv_signal sigset prctl
    madvise mremap
"""


def test_every_hook_is_in_the_table(needs):
    needs("nm")
    exported = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True).split()[2::3]
    hooks = {name for name in exported if "elbowroom" not in name and not name.startswith("__asan")}
    untried = READ_NO_POINTER.split()
    assert hooks == {*runpy.run_path(str(CALLER))["CALLS"], *untried}


@pytest.mark.parametrize("place", ["disk", "shm", "fuse", "no room"])
def test_bad_pointers_end_as_they_do_unguarded(place, elbowroom, mounts):
    folder = mounts.shm("64m") if place == "shm" else mounts.tmpfs("64m")
    if place == "fuse":
        folder = mounts.fuse(folder, late=False)
    selection = {"disk": [], "shm": [], "fuse": ["--writes"], "no room": ["--writes", "--no-room"]}[place]

    def outcomes(name, start):
        (folder / name).mkdir()
        return json.loads(start([sys.executable, CALLER, folder / name, *selection]).wait().stdout)

    bare = outcomes("bare", elbowroom.spawn)
    guarded = outcomes("guarded", lambda command: elbowroom.start("run", "--keep", "9", "--", *command))
    assert all(bare.values()) and bare["write 1 null"] == ("EFBIG" if place == "no room" else "EFAULT")
    assert guarded == bare
