"""Containers that share /dev/shm give their supervisors the same process ids. A name still leads to no other data."""

import subprocess

import pytest

from support.segments import go_on, script

CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc"]
MAKER = "make('/{0}')[:] = b'{0}' * (2 << 20)"


@pytest.mark.parametrize(
    "attempt",
    [
        "print(error_of(open, '/dev/shm/a', 'rb') is not None)",
        "print(error_of(open, '/dev/shm/a', 'wb') is not None)",
        "print(error_of(shm_open, '/a', os.O_RDWR | os.O_TRUNC) is not None)",
        "print(subprocess.run(['/bin/cat', '/dev/shm/a'], env={}, capture_output=True).stdout == b'')",
        "print(error_of(os.unlink, '/dev/shm/a') is None); time.sleep(0.2)",
    ],
    ids=["read", "cut", "shm_open", "unguarded", "unlink"],
)
def test_a_neighbours_name_is_not_taken_for_ones_own(elbowroom, mounts, attempt):
    mounts.shm("1m")
    check = "print(open('/dev/shm/{0}', 'rb').read() == b'{0}' * (2 << 20))"
    source = f"{MAKER}; pause('made'); {check}".format("a")
    first = elbowroom.start("run", "--", *script(source), prefix=CONTAINER, stdin=subprocess.PIPE).expect("made")
    second = elbowroom("run", "--", *script(f"{MAKER.format('b')}; {attempt}; {check.format('b')}"), prefix=CONTAINER)
    assert second.stdout == "True\nTrue\n", second
    go_on(first)
    assert first.wait().stdout == ("made\n" if "unlink" in attempt else "made\nTrue\n"), first
