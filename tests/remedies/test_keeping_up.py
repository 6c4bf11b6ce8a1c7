"""`--spill` under pressure: many writers, many files, a lost reserve, a purged spill folder, and the next save."""

import os
import shutil
import time

import pytest

from support.jobs import wait_until
from support.spilling import is_whole, job, links, names, targets


def overlay(mounts):
    lower, base = mounts.tmpfs("1m"), mounts.ext4("16m", options=["-b", "4096"])
    for name in ("upper", "work"):
        (base / name).mkdir()
    return mounts.mount(["-t", "overlay", "-o", f"lowerdir={lower},upperdir={base}/upper,workdir={base}/work", "none"])


@pytest.mark.parametrize("kind", ["overlay", "ext4"])
def test_busy_writers_leave_the_reserve_alone(elbowroom, mounts, away, kind):
    disk = overlay(mounts) if kind == "overlay" else mounts.ext4("16m", options=["-b", "4096"])
    source = """
        for rank in range(4):
            if not os.fork():
                for number in range(rank, 80, 4):
                    save(f"item{number}.npy", number, 300_000)
                    time.sleep(random.random() / 250)
                os._exit(0)
        assert [os.wait()[1] for _ in range(4)] == [0] * 4
    """
    run = elbowroom("run", "--wait", "0", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0 and "no room even" not in run.stderr, run
    assert links(disk) and all(is_whole(disk / f"item{n}.npy", n, 300_000) for n in range(80))


def test_a_closed_file_is_spilled_with_no_reserve_and_no_room_for_its_link(elbowroom, mounts, away):
    """A network mount has no reserve without a flag, and the folder's long name makes each link take a block."""
    disk = mounts.fuse(mounts.tmpfs("3m"), late=False)
    run = elbowroom.start("run", *job("saves(range(4), 'part{}.npy')"), cwd=disk).expect("Holding")
    assert elbowroom("room", "--spill", away / ("long" * 40)).returncode == 0 and run.wait().returncode == 0, run
    assert links(disk) and all(os.readlink(disk / name).startswith(str(away)) for name in links(disk))
    assert all(is_whole(disk / f"part{number}.npy", number) for number in range(4))


def test_small_files_go_in_batches_with_few_lines(elbowroom, mounts, away):
    disk = mounts.tmpfs("12m")
    source = "[save(f'frames/{number}.jpg', number, 20_000) for number in range(1200)]"
    run = elbowroom("run", "--wait", "0", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0 and len(run.stderr.splitlines()) < 15, run
    batches = elbowroom.journal().all("remedy", action="spill")
    assert len(batches) < 40 and sum(batch["count"] for batch in batches) >= len(links(disk)) > 600
    assert all(is_whole(disk / f"frames/{n}.jpg", n, 20_000) for n in range(1200))


def test_two_hundred_threads_all_get_room(elbowroom, mounts, away):
    disk = mounts.tmpfs("12m")
    source = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(200) as pool:
            list(pool.map(lambda number: save(f"{number}.bin", number, 50_000), range(600)))
    """
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0, run
    assert all(is_whole(disk / f"{n}.bin", n, 50_000) for n in range(600))


@pytest.mark.parametrize("purge", ["its contents", "the folder too"])
def test_a_purged_spill_folder_is_used_again_and_the_loss_is_named(elbowroom, disk, away, tmp_path, purge):
    source = "saves(range(4)); print('saved', flush=True); wait_for(sys.argv[1]); saves([4])"
    run = elbowroom.start("run", "--wait", "0", "--spill", away, *job(source, tmp_path / "go"), cwd=disk)
    run.expect("saved")
    shutil.rmtree(next(away.iterdir()) if purge == "its contents" else away)
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and targets(away) == ["model.1.pth"], run
    assert "lost: model.0.pth" in run.stderr and "1 file (2.0 MB) of this run now lives" in run.stderr
    assert all(is_whole(disk / f"model.{n}.pth", n) for n in range(1, 5))


def paced(count):
    return f"for number in range({count}): saves([number]); time.sleep(1.2)\nwait_for(sys.argv[1])\n"


def test_after_the_first_shortage_room_is_made_between_saves(elbowroom, disk, away, tmp_path):
    run = elbowroom.start("run", "--spill", away, *job(paced(4) + "saves([4])", tmp_path / "go"), cwd=disk)
    wait_until(lambda: links(disk) == ["model.0.pth", "model.1.pth"], describe=run.__repr__)
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and all(is_whole(disk / f"model.{n}.pth", n) for n in range(5)), run
    assert all(hold["path"].endswith("model.3.pth") for hold in elbowroom.journal().all("hold"))


def test_a_forecast_alone_moves_nothing(elbowroom, disk, away, tmp_path):
    run = elbowroom.start("run", "--spill", away, *job(paced(3), tmp_path / "go"), cwd=disk).expect("--spill moves")
    wait_until((disk / "model.2.pth").exists)
    wait_until(lambda: time.time() > (disk / "model.2.pth").stat().st_mtime + 1.2)  # when the next save would begin
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and "moved" not in run.stderr and links(disk) == names(away) == [], run


def test_the_outputs_own_filesystem_is_pointed_out_and_not_promised(elbowroom, disk, tmp_path):
    source = "saves(range(3)); wait_for(sys.argv[1])"
    run = elbowroom.start("run", "--spill", disk / "spill", *job(source, tmp_path / "go"), cwd=disk)
    run.expect("same filesystem").expect("make room before then")
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and "--spill moves" not in run.stderr, run


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["run", "--spill", "s3://key:secret@bucket", "--", "echo", "started"], {}),
        (["run", "--", "echo", "started"], {"ELBOWROOM_SPILL": "/archive:gs://bucket"}),
        (["room", "--spill", "https://bucket"], {}),
        (["room", ".", "--spill", "s3://bucket", "--yes"], {}),
    ],
)
def test_a_url_is_no_spill_folder(elbowroom, tmp_path, arguments, variables):
    run = elbowroom(*arguments, env=variables)
    assert (run.returncode, run.stdout) == (2, "") and "not a URL" in run.stderr and "secret" not in run.stderr
    assert not list(tmp_path.rglob("*bucket"))
