"""Reading a job's file without the job noticing."""

import fcntl
import time

import pytest

from elbowroom.checkpoints.peeking import PeekedFile


def test_a_lease_stops_the_reading_of_its_file_but_not_of_that_inode_number_on_another_disk(mounts):
    leased, twin = mounts.tmpfs("1m") / "model.pt", mounts.tmpfs("1m") / "model.pt"
    leased.write_bytes(b"one")
    twin.write_bytes(b"two")
    assert leased.stat().st_ino == twin.stat().st_ino
    with leased.open("rb") as holder:
        fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        time.sleep(0.05)  # the list of leases is read only so often
        with pytest.raises(BlockingIOError, match="another program has locked it"):
            PeekedFile(str(leased))
        with PeekedFile(str(twin)) as file:
            assert file.read(0, 3) == b"two"
