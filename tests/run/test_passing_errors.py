"""One passing error, in any system call that the supervisor makes during a hold or a spill, costs the job nothing."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.cramped import fill
from support.holding import HELD
from support.jobs import Job, python
from support.spilling import SAVE, is_whole, job

FAULTY = Path(__file__).parent.parent / "support" / "faulty.py"
# Closed files move, then the held one, and then a file from before the run has to wait for someone to make room.
SOURCE = f"""
    saves([1, 2])
    save("large", 3, {3 * SAVE})
    with open(sys.argv[1], "ab") as older:
        older.write(contents(4))
"""


def attempt(place, folder, disk, other):
    """Returns whether the error was injected."""
    (other / "older").touch()
    filler = fill(other)
    report = folder / "report"
    flags = ["--wait", "60s", "--spill", folder / "away"]
    command = [sys.executable, FAULTY, place, report, "run", *flags, *job(SOURCE, other / "older")]
    run = Job(command, folder / "job", cwd=disk, env={"HOME": folder})
    try:
        run.expect(f"Holding {other}/older", timeout=50)
        filler.unlink()
        assert run.wait(50).returncode == 0, (place, run)
    except AssertionError as error:
        raise AssertionError(f"with an error at {place}: {error}") from None
    finally:
        run.process.kill()
    assert is_whole(disk / "large", 3, 3 * SAVE) and is_whole(other / "older", 4), place
    assert all(is_whole(disk / f"model.{n}.pth", n) for n in (1, 2)), place
    for path in (*disk.iterdir(), *other.iterdir(), *folder.glob("away/*/*/*")):
        path.unlink()
    return report.exists()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_job_is_neither_stranded_nor_dropped(mounts, tmp_path_factory):
    def prepare(place):
        return place, tmp_path_factory.mktemp("fault"), mounts.tmpfs("5m"), mounts.tmpfs("3m")

    listing = prepare("list")
    attempt(*listing)
    places = (listing[1] / "report").read_text().split()
    assert {"statvfs", "sendfile", "symlink", "fsync", "send"} <= {place.rpartition(":")[2] for place in places}
    with ThreadPoolExecutor(4) as pool:
        injected = list(pool.map(lambda arguments: attempt(*arguments), map(prepare, places)))
    assert sum(injected) > 0.8 * len(places)  # the others belong to periodic work, which a short run may not reach


def test_a_later_guard_call_does_not_switch_holding_back_on(elbowroom, mounts):
    disk = mounts.tmpfs("1m")
    fill(disk)
    inner = """
import contextlib, elbowroom, sys
with contextlib.suppress(OSError):
    open(sys.argv[1], "wb", 0).write(b"x")
elbowroom.guard(wait="1h")
open(sys.argv[1], "wb", 0).write(b"x")
"""
    source = f"""
        import sys
        from elbowroom.cli import main
        from elbowroom.supervisor.holds.holds import Holds
        assert Holds.tick
        Holds.tick = lambda *arguments: 1 / 0
        main(["run", "--wait", "1s", "--", sys.executable, "-c", {inner!r}, {str(disk / "f")!r}])
    """
    run = elbowroom.spawn(python(source))
    assert run.process.wait(60) == 1 and "Holds is switched off" in run.stderr and HELD not in run.stderr, run
