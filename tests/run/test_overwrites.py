"""A file that is overwritten in place behaves as it does unguarded."""

import os
from pathlib import Path

from support.cramped import fill
from support.holding import HELD
from support.jobs import python

SAMPLES = Path(__file__).parent.parent / "samples"


def test_the_jobs_record_lock_outlasts_an_overwrite(elbowroom, tmp_path):
    (tmp_path / "results.pkl").write_bytes(bytes(5000))
    source = """
        import fcntl, os
        guard = open("results.pkl", "r+b")
        fcntl.lockf(guard, fcntl.LOCK_EX)
        out = open("results.pkl", "wb")
        if not os.fork():
            try:
                fcntl.lockf(open("results.pkl", "r+b"), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("still locked", flush=True)
            os._exit(0)
        os.wait()
    """
    assert elbowroom("run", "--", *python(source)).stdout == "still locked\n"


def test_a_failed_job_leaves_the_same_file_and_no_other(elbowroom, mounts):
    checkpoint = mounts.tmpfs("8m") / "last.pt"
    checkpoint.write_bytes(bytes(9000))
    inode = checkpoint.stat().st_ino
    job = elbowroom("run", "--", *python("import sys; open(sys.argv[1], 'wb').write(bytes(8000)); 1 / 0", checkpoint))
    assert job.returncode == 1
    assert os.listdir(checkpoint.parent) == ["last.pt"]
    assert checkpoint.stat().st_ino == inode


def test_a_disk_that_fills_in_mid_overwrite_holds_it(elbowroom, mounts):
    checkpoint = mounts.tmpfs("8m") / "last.pt"
    checkpoint.write_bytes(bytes(1 << 20))
    filler = fill(checkpoint.parent)
    save = python("import sys; open(sys.argv[1], 'wb').write(b'n' * (2 << 20))", checkpoint)
    job = elbowroom.start("run", "--", *save).expect(HELD)
    filler.unlink()
    assert job.wait().returncode == 0
    assert checkpoint.read_bytes() == b"n" * (2 << 20)


def test_explain_names_a_copy_that_an_older_release_recorded(elbowroom, home, tmp_path):
    journal = (SAMPLES / "journals-1/previous.jsonl").read_text()
    (home / "runs/916bdc").mkdir(parents=True)
    (home / "runs/916bdc/node1-4829.jsonl").write_text(
        journal.replace("/data/exp", str(tmp_path)).replace('"code":0', '"code":1')
    )
    copy = tmp_path / ".last.pt.elbowroom-previous"
    copy.write_bytes(b"the only whole save")
    assert copy.name in elbowroom("explain", "916bdc").stdout
