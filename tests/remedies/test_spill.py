"""`--spill`, through the real command on real small filesystems."""

import os
import stat

import pytest

from support.cramped import fill
from support.jobs import wait_until
from support.spilling import SAVE, contents, is_whole, job, links, names, targets


@pytest.mark.quick
def test_moves_the_oldest_and_no_more_than_needed(elbowroom, disk, away):
    run = elbowroom("run", "--spill", away, *job("saves(range(5))"), cwd=disk)
    assert run.returncode == 0, run
    assert links(disk) == targets(away) == ["model.0.pth", "model.1.pth"]
    assert names(disk) == [f"model.{n}.pth" for n in range(5)]
    assert all(is_whole(disk / f"model.{n}.pth", n) for n in range(5))
    assert run.stderr.count("elbowroom: moved model.") == 2 and "Holding" not in run.stderr
    assert "2 files (4.0 MB) of this run now live in" in run.stderr and "elbowroom restore" in run.stderr
    records = elbowroom.journal().all("remedy")
    assert [(r["action"], r["path"], r["bytes"]) for r in records] == [
        ("spill", str(disk / f"model.{n}.pth"), SAVE) for n in (0, 1)
    ]


def test_a_roomy_run_is_left_alone(elbowroom, disk, away):
    run = elbowroom("run", "--spill", away, *job("saves(range(2))"), cwd=disk)
    assert (run.returncode, run.stderr, names(away), links(disk)) == (0, "", [], [])


def test_observe_moves_nothing(elbowroom, disk, away):
    run = elbowroom("run", "--observe", "--spill", away, "--keep", "1", *job("saves(range(5))"), cwd=disk)
    assert run.returncode == 1 and names(away) == [] and (disk / "model.0.pth").exists()


@pytest.mark.parametrize("kind", ["ext4", "xfs", "no inodes"])
def test_works_with_nothing_free(elbowroom, mounts, away, tmp_path, kind):
    disk = {"ext4": lambda: mounts.ext4("32m"), "xfs": mounts.xfs, "no inodes": lambda: mounts.tmpfs("9m", 20)}[kind]()
    source = """
        saves(range(3))
        with open("model.3.pth", "wb") as file:
            print("ready", flush=True)
            wait_for(sys.argv[1])
            file.write(contents(3))
    """
    run = elbowroom.start("run", "--wait", "0", "--spill", away, *job(source, tmp_path / "go"), cwd=disk).expect(
        "ready"
    )
    fill(disk)
    if kind == "no inodes":
        for number in range(os.statvfs(disk).f_favail):
            (disk / f"empty{number}").touch()
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0, run
    assert "model.0.pth" in links(disk)
    assert all(is_whole(disk / f"model.{n}.pth", n) for n in range(4))


def test_says_that_links_cannot_cure_a_lack_of_inodes(elbowroom, mounts, away):
    run = elbowroom("run", "--wait", "0", "--spill", away, *job("saves(range(9))"), cwd=mounts.tmpfs("64m", 6))
    assert run.returncode == 1 and "a symlink takes one too" in run.stderr and targets(away) == []


def test_odd_names_and_attributes_survive_the_round_trip(elbowroom, disk, away, mounts):
    odd = ["with space", "new\nline", os.fsdecode(b"caf\xe9 \xff"), "x" * 255, "[red]$(touch pwned)"]
    source = """
        for seed, name in enumerate(sys.argv[1:]):
            save(f"{name}/{name}", seed)
            os.chmod(f"{name}/{name}", 0o640)
            os.utime(f"{name}/{name}", (1000 + seed, 1000 + seed))
        saves(range(3))
    """
    run = elbowroom("run", "--spill", away, *job(source, *odd), cwd=disk)
    assert run.returncode == 0 and len(links(disk)) == 5, run
    assert all(line.startswith("elbowroom: ") for line in run.stderr.splitlines())
    assert [os.lstat(disk / name / name).st_mtime for name in odd] == list(range(1000, 1005))  # for `ls -t`
    mounts.mount(["-o", "remount,size=32m"], at=disk)
    assert elbowroom("restore").returncode == 0
    for seed, name in enumerate(odd):
        status = os.lstat(disk / name / name)
        assert (status.st_mode, status.st_mtime) == (stat.S_IFREG | 0o640, 1000 + seed)
        assert is_whole(disk / name / name, seed)
    assert names(away) == []


def test_touches_only_closed_files_of_its_own(elbowroom, mounts, away):
    disk = mounts.tmpfs("24m")
    (disk / "stranger").write_bytes(contents(0))
    (disk / "rewritten").write_bytes(b"old")
    source = """
        import mmap
        save("rewritten", 0)
        save("linked", 0); os.link("linked", "twin")
        save("open", 0); held = open("open", "rb")
        save("mapped", 0)
        with open("mapped", "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 0)
        save("env/pyvenv.cfg", 0, 10); save("env/lib/big.so", 0)
        save("hf/hub/blob", 0)
        save("study.db", 0); save("study.db-wal", 0)
        saves(range(5))
    """
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk, env={"HF_HOME": disk / "hf"})
    assert run.returncode == 0, run
    assert links(disk) == ["hf/hub/blob", "model.0.pth"]


@pytest.mark.quick
def test_the_job_can_read_overwrite_rename_and_delete(elbowroom, mounts, away):
    disk = mounts.tmpfs("7m")
    source = """
        saves(range(8), "out/model.{}.pth")
        assert all(is_spilled(f"out/model.{n}.pth") for n in range(5))
        assert load("out/model.0.pth") == contents(0)
        save("out/model.0.pth", 100)
        os.rename("out/model.1.pth", "out/renamed")
        os.rename("out/model.2.pth", "out/doomed")
        os.rename("out", "moved")
        os.remove("moved/doomed")
        os.replace("moved/model.7.pth", "moved/model.3.pth")
        os.remove("moved/model.4.pth")
    """
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0, run
    assert targets(away) == ["model.0.pth", "model.1.pth"] and "kept" not in run.stderr
    mounts.mount(["-o", "remount,size=32m"], at=disk)
    assert elbowroom("restore").returncode == 0
    assert links(disk) == [] and names(away) == []
    assert is_whole(disk / "moved/model.0.pth", 100) and is_whole(disk / "moved/renamed", 1)


@pytest.mark.parametrize(
    "carry",
    [
        "shutil.move('model.0.pth', there + '/model.0.pth')",
        "assert not os.system(f'mv model.0.pth {there}/')",
        "assert not os.system(f'cp -a model.0.pth {there}/ && rm model.0.pth')",
        "assert not os.system(f'tar cf {there}/all.tar model.0.pth && rm model.0.pth')",
        "assert not os.system(f'ln -P model.0.pth twin && rm model.0.pth && mv twin {there}/model.0.pth')",
    ],
    ids=["shutil.move", "mv", "cp -a", "tar", "hard link"],
)
def test_what_the_job_carries_away_is_the_data(elbowroom, disk, away, tmp_path, carry):
    there = tmp_path / "there"
    there.mkdir()
    run = elbowroom("run", "--spill", away, *job(f"there = sys.argv[1]; saves(range(4)); {carry}", there), cwd=disk)
    assert run.returncode == 0 and not os.path.lexists(disk / "model.0.pth"), run
    if "tar" in carry:
        assert os.system(f"tar xf {there}/all.tar -C {there}") == 0
    assert targets(away) == []
    assert links(there) == [] and is_whole(there / "model.0.pth", 0)


def test_a_link_renamed_unseen_keeps_its_target(elbowroom, disk, away):
    source = """
        import ctypes
        saves(range(4))
        renameat = {"x86_64": 264, "aarch64": 38}[os.uname().machine]
        os.mkdir("sub")
        assert ctypes.CDLL(None).syscall(renameat, -100, b"model.0.pth", -100, b"sub/hidden") == 0
        save("model.0.pth", 9, 10)
        os.remove("model.0.pth")
    """
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0 and is_whole(disk / "sub/hidden", 0), run


def test_follows_a_rename_that_bypasses_libc_after_a_mid_write_move(elbowroom, disk, away):
    source = """
        import numpy, safetensors.numpy as st
        for name in ("one", "two"):
            st.save_file({"x": numpy.arange(2_000_000)}, name)
            assert is_spilled(name) and st.load_file(name)["x"][-1] == 1_999_999
        time.sleep(1.5)
        os.remove("one")
    """
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0 and names(disk) == ["two"] and "1 file (16 MB) of this run now lives" in run.stderr, run


def test_deleting_the_resolved_path_deletes_the_file(elbowroom, disk, away):
    run = elbowroom(
        "run", "--spill", away, *job("saves(range(4)); os.remove(os.path.realpath('model.0.pth'))"), cwd=disk
    )
    assert run.returncode == 0 and links(disk) == [] and names(away) == [], run


def test_a_job_that_keeps_touching_its_files_loses_nothing(elbowroom, mounts, away):
    disk = mounts.tmpfs("12m")
    source = """
        import threading
        expected, done, rng = {}, threading.Event(), random.Random(1)

        def meddle():
            while not done.is_set():
                time.sleep(rng.random() / 100)
                for name in rng.sample(sorted(expected), min(1, len(expected))):
                    data, choice = expected[name], rng.randrange(3)
                    if choice == 0:
                        with open(name, "r+b") as file:
                            data[:8] = rng.randbytes(8)
                            file.write(data[:8])
                    elif choice == 1:
                        os.rename(name, name + "~"); os.rename(name + "~", name)
                    else:
                        os.close(os.open(name, os.O_RDONLY | os.O_NONBLOCK))

        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as pool:
            meddler = pool.submit(meddle)
            for number in range(20):
                save(f"f{number}", number)
                expected[f"f{number}"] = bytearray(contents(number))
            done.set()
            meddler.result()
        assert sorted(os.listdir()) == sorted(expected)
        assert all(load(name) == data for name, data in expected.items())
    """
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0 and len(links(disk)) >= 14, run


def test_a_file_that_can_never_fit_moves_in_mid_write(elbowroom, disk, away):
    run = elbowroom(
        "run",
        "--spill",
        away,
        *job("save('big', 1, 20_000_000); save('gone', 2, 9_000_000); os.remove('gone')"),
        cwd=disk,
    )
    assert run.returncode == 0 and "in mid-write" in run.stderr, run
    assert names(disk) == links(disk) == targets(away) == ["big"] and is_whole(disk / "big", 1, 20_000_000)


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("import mmap; file.write(bytes(4096)); mapping = mmap.mmap(file.fileno(), 0)", "it is mapped into memory"),
        ("import subprocess; child = subprocess.Popen(['sleep', '99'], stdout=file)", "shared between processes"),
    ],
    ids=["mapped", "shared"],
)
def test_an_unsafe_move_is_held_and_explained(elbowroom, disk, away, mounts, setup, reason):
    source = f"file = open('big', 'w+b', buffering=0); {setup}\n"
    source += "file.write(contents(1, 5_000_000)); file.write(contents(2, 5_000_000))"
    run = elbowroom.start("run", "--spill", away, *job(source), cwd=disk).expect("Holding")
    assert reason in run.stderr and links(disk) == []
    mounts.mount(["-o", "remount,size=32m"], at=disk)
    assert run.wait().returncode == 0
    assert (disk / "big").read_bytes().endswith(contents(1, 5_000_000) + contents(2, 5_000_000))


def test_a_users_own_file_size_limit_is_not_evaded(elbowroom, disk, away):
    source = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)); saves([1])"
    run = elbowroom("run", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 1 and "ulimit -f" in run.stderr and names(away) == [], run


def test_a_full_spill_folder_gives_way_to_the_next_and_then_to_a_hold(elbowroom, mounts, disk):
    first, second = mounts.ext4("8m", options=["-O", "^has_journal"]), mounts.ext4("8m", options=["-O", "^has_journal"])
    run = elbowroom.start("run", "--spill", first, "--spill", second, *job("saves(range(12))"), cwd=disk)
    run.expect("Holding")
    assert targets(first)[0] == "model.0.pth" and targets(second)
    assert f"{first} is full" in run.stderr and f"{second} is full" in run.stderr
    mounts.mount(["-o", "remount,size=32m"], at=disk)
    assert run.wait().returncode == 0
    assert all(is_whole(disk / f"model.{n}.pth", n) for n in range(12))


def test_a_file_that_outgrows_its_spill_folder_moves_on(elbowroom, mounts, disk, away):
    small = mounts.tmpfs("10m")
    run = elbowroom("run", "--spill", small, "--spill", away, *job("save('big', 1, 20_000_000)"), cwd=disk)
    assert run.returncode == 0 and is_whole(disk / "big", 1, 20_000_000), run
    assert os.readlink(disk / "big").startswith(str(away)) and names(small) == []


def test_an_unwritable_spill_folder_is_refused_before_the_job_starts(elbowroom, mounts, tmp_path):
    read_only = mounts.mount(["-t", "tmpfs", "-o", "ro", "none"])
    (tmp_path / "file").touch()
    for folder, reason in ((read_only, "Read-only"), (tmp_path / "file", "not a folder")):
        run = elbowroom("run", "--spill", folder, "--", "echo", "started")
        assert (run.returncode, run.stdout) == (2, "") and reason in run.stderr and "Traceback" not in run.stderr


def test_the_same_filesystem_is_no_place_to_spill(elbowroom, disk):
    run = elbowroom("run", "--wait", "0", "--spill", disk / "spill", *job("saves(range(5))"), cwd=disk)
    assert run.returncode == 1 and "same filesystem" in run.stderr and "another output folder" in run.stderr
    assert links(disk) == []


def test_symlinks_that_do_not_resolve_stop_the_move(elbowroom, mounts, away):
    disk = mounts.mount(["-t", "tmpfs", "-o", "size=7m,nosymfollow", "none"])
    run = elbowroom("run", "--wait", "0", "--spill", away, *job("saves(range(5))"), cwd=disk)
    assert run.returncode == 1 and "does not work" in run.stderr and "another output folder" in run.stderr
    assert links(disk) == [] and names(away) == [] and is_whole(disk / "model.0.pth", 0)


def test_short_lived_storage_is_emptied_as_far_as_it_fits(elbowroom, mounts, disk):
    memory = mounts.tmpfs("32m")
    run = elbowroom("run", "--spill", memory, *job("saves(range(6)); os.remove('model.5.pth')"), cwd=disk)
    assert run.returncode == 0 and "may not last: it is kept in RAM" in run.stderr, run
    assert links(disk) == targets(memory) == ["model.0.pth", "model.1.pth"]
    assert "brought model.2.pth" in run.stderr
    assert "at risk: model.0.pth" in run.stderr and "at risk: model.1.pth" in run.stderr
    assert all(is_whole(disk / f"model.{n}.pth", n) for n in range(5))


def test_several_writers_share_the_remedy(elbowroom, mounts, away):
    disk = mounts.tmpfs("12m")
    source = """
        for rank in range(3):
            if not os.fork():
                saves(range(rank * 10, rank * 10 + 5))
                os._exit(0)
        assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
    """
    run = elbowroom("run", "--wait", "0", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 0, run
    assert all(is_whole(disk / f"model.{rank + n}.pth", rank + n) for rank in (0, 10, 20) for n in range(5))


def test_a_requeued_job_owns_the_files_of_its_earlier_attempt(elbowroom, disk, away):
    slurm = {"SLURM_JOB_ID": "77"}
    assert elbowroom("run", "--spill", away, *job("saves(range(4))"), cwd=disk, env=slurm).returncode == 0
    second = job("os.remove('model.0.pth'); saves([4, 5])")
    run = elbowroom("run", "--spill", away, *second, cwd=disk, env=slurm | {"SLURM_RESTART_COUNT": 1})
    assert run.returncode == 0, run
    assert links(disk) == targets(away) == ["model.1.pth", "model.2.pth"]


@pytest.mark.parametrize("job_id", ["77", "78"])
def test_another_command_or_job_does_not(elbowroom, disk, away, job_id):
    elbowroom("run", *job("saves(range(3))"), cwd=disk, env={"SLURM_JOB_ID": "77"})
    run = elbowroom("run", "--spill", away, *job("saves([3])"), cwd=disk, env={"SLURM_JOB_ID": job_id})
    assert run.returncode == 0 and links(disk) == ["model.3.pth"], run


def test_targets_go_while_the_job_runs(elbowroom, disk, away, tmp_path):
    source = "saves(range(4)); os.remove('model.0.pth'); print('removed', flush=True); wait_for(sys.argv[1])"
    run = elbowroom.start("run", "--spill", away, *job(source, tmp_path / "go"), cwd=disk).expect("removed")
    wait_until(lambda: targets(away) == [])
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and elbowroom.journal().last("remedy")["action"] == "discard"
