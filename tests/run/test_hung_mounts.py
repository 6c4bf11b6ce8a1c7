"""A mount that stops answering costs the run nothing on the other mounts."""

import signal

import pytest

from support.cramped import fill
from support.holding import HELD
from support.jobs import wait_until
from support.spilling import is_whole, job


@pytest.mark.parametrize("what", ["checkpoints", "journal"])
def test_a_hold_elsewhere_is_announced_and_resumes(elbowroom, mounts, tmp_path, monkeypatch, what):
    disk, remote = mounts.tmpfs("4m"), mounts.fuse(mounts.tmpfs("20m"), late=False)
    if what == "journal":
        monkeypatch.setenv("ELBOWROOM_HOME", str(remote / "home"))
    filler = fill(disk)
    source = """
        saves([1, 2], sys.argv[1] + "/model.{}.pth")
        print("saved", flush=True)
        wait_for("frozen")
        time.sleep(1.5)  # until the next sample has met the mount
        save(sys.argv[2] + "/result", 3)
    """
    run = elbowroom.start(
        "run", "--wait", "10m", *job(source, remote if what == "checkpoints" else tmp_path, disk)
    ).expect("saved")
    wait_until(lambda: elbowroom.journal().last("disk"))
    mounts.servers[0].send_signal(signal.SIGSTOP)
    try:
        (tmp_path / "frozen").touch()
        run.expect(HELD, timeout=60)
        filler.unlink()
        wait_until(lambda: is_whole(disk / "result", 3))
    finally:
        mounts.servers[0].send_signal(signal.SIGCONT)
    assert run.wait().returncode == 0, run
    wait_until(lambda: elbowroom.journal().exit)
    assert elbowroom.journal().last("hold")["mount"] == str(disk)
