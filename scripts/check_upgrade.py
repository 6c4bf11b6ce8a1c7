"""Runs earlier releases for real, then opens and restores what they stored with today's code.

    python scripts/check_upgrade.py [COMMIT...]

It needs the git history. tests/samples has a fixed sample of each format; this makes fresh ones.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from support.cramped import Mounts, enter_private_namespace  # noqa: E402
from support.jobs import Elbowroom, wait_until  # noqa: E402
from support.spilling import is_whole, job, names  # noqa: E402

RELEASES = ["181c2c8", "0368f73"]


class Trial:
    """One release, with a home and disks of its own."""

    def __init__(self, commit: str, folder: Path) -> None:
        self.folder, self.today, self.mounts = folder, Elbowroom(folder), Mounts(folder)
        self.source = folder / "source"
        self.source.mkdir()
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x"], cwd=self.source, input=archive, check=True)
        subprocess.run([sys.executable, self.source / "native" / "build.py"], check=True)
        os.environ["ELBOWROOM_HOME"] = str(folder / "home")

    def start_release(self, *arguments, **options):
        return self.today.start("run", *arguments, env={"PYTHONPATH": self.source / "src"}, **options)

    def has(self, text: str) -> bool:
        return any(text in path.read_text() for path in self.source.glob("src/**/*.py"))

    def check_run_opens(self) -> None:
        """Every command reads the latest run, and no record of it is skipped."""
        journal = self.today.journal()
        assert journal.start["version"] not in self.today("--version").stdout, "today's code made this run"
        for command in (["status", journal.start["run"]], ["explain"], ["report", "-o", "-"], ["status"]):
            done = self.today(*command)
            assert done.returncode == 0 and done.stdout, done

    def close(self) -> None:
        self.today.close()
        self.mounts.close()


def spill(trial: Trial, is_killed: bool) -> None:
    disk, archive = trial.mounts.tmpfs("9m"), trial.mounts.tmpfs("64m")
    source = f"saves(range(10)); print('saved', flush=True); time.sleep({600 * is_killed})"
    run = trial.start_release("--spill", archive, *job(source), cwd=disk).expect("saved")
    if is_killed:
        os.killpg(run.pid, signal.SIGKILL)
    run.wait()
    assert any(path.is_symlink() for path in disk.iterdir()), run
    trial.check_run_opens()
    subprocess.run(["mount", "-o", "remount,size=64m", disk], check=True)
    restored = trial.today("restore")
    assert restored.returncode == 0, restored
    assert not any(path.is_symlink() for path in disk.iterdir()), restored
    assert all(is_whole(disk / f"model.{number}.pth", number) for number in range(10))
    assert not list(archive.rglob("*.pth"))


def kept_from_shm(trial: Trial) -> None:
    shm = trial.mounts.shm("1m")
    run = trial.start_release(*job("save('/dev/shm/set/a.bin', 1); save('/dev/shm/b.bin', 2)")).wait()
    assert "left-in-shm" in run.stderr, run
    trial.check_run_opens()
    subprocess.run(["mount", "-o", "remount,size=64m", shm], check=True)
    restored = trial.today("restore")
    assert restored.returncode == 0, restored
    assert is_whole(shm / "set/a.bin", 1) and is_whole(shm / "b.bin", 2)


def previous_copy(trial: Trial) -> None:
    disk = trial.mounts.tmpfs("64m")
    source = "save('last.pt', 1); time.sleep(1); file = open('last.pt', 'wb'); os.kill(os.getpid(), 9)"
    trial.start_release(*job(source), cwd=disk).wait()
    copy = disk / ".last.pt.elbowroom-previous"
    wait_until(copy.exists, 5, lambda: names(disk))
    trial.check_run_opens()
    assert copy.name in json.dumps(trial.today.verdict())
    assert copy.name in trial.today("checkpoints", disk).stdout
    assert is_whole(copy, 1)


def check(commit: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Trial(commit, Path(scratch))) as trial:
        spill(trial, is_killed=False)
        spill(trial, is_killed=True)
        print(f"{commit}: its runs open, and its spills come back whole, also after a kill")
        if trial.has("left-in-shm"):
            kept_from_shm(trial)
            print(f"{commit}: what it kept from /dev/shm comes back whole")
        if trial.has(".elbowroom-previous"):
            previous_copy(trial)
            print(f"{commit}: its copy of an overwritten checkpoint is named, and stays")


if __name__ == "__main__":
    if reason := enter_private_namespace():
        sys.exit(reason)
    for release in sys.argv[1:] or RELEASES:
        check(release)
