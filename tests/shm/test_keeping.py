"""What would have outlived a roomy run is kept, however it was written, or else the job gets its error."""

import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support.holding import HELD
from support.jobs import python, wait_until
from support.segments import go_on, names, script
from support.spilling import links, targets

SAMPLE = Path(__file__).parent.parent / "samples" / "left-in-shm-1"
HOLE, DATA = 3 << 20, random.Random(0).randbytes(3 << 20)
CONTENT = bytes(HOLE) + DATA
SIZED_FIRST = """
    import mmap, os
    content = open("data", "rb").read()
    fd = os.open("/dev/shm/.part", os.O_RDWR | os.O_CREAT)
    os.posix_fallocate(fd, 0, len(content))
    mmap.mmap(fd, 0)[:] = content
    os.rename("/dev/shm/.part", "/dev/shm/data")
    os.unlink("data")
"""
MOVERS = {
    "mv": ["mv", "data", "/dev/shm/"],
    "rsync": ["rsync", "--preallocate", "--remove-source-files", "data", "/dev/shm/"],
    "shutil": python("import shutil; shutil.move('data', '/dev/shm/')"),
    "sized first": python(SIZED_FIRST),
}


@pytest.fixture
def source(tmp_path):
    with open(tmp_path / "data", "wb") as file:
        file.seek(HOLE)
        file.write(DATA)
    return tmp_path / "data"


def spilled(shm):
    """What the links in /dev/shm read as, outside elbowroom."""
    return {name: (shm / name).read_bytes() for name in links(shm)}


def enlarge(shm):
    subprocess.run(["mount", "-o", "remount,size=32m", shm], check=True)


@pytest.mark.parametrize("mover", MOVERS)
def test_an_only_copy_keeps_its_name_and_can_be_put_back(elbowroom, mounts, home, overflow, source, needs, mover):
    needs(MOVERS[mover][0])
    shm = mounts.shm("1m")
    job = elbowroom("run", "--", *MOVERS[mover])
    assert job.returncode == 0 and not source.exists() and names(shm) == ["data"] and names(home) == ["runs"], job
    assert spilled(shm) == {"data": CONTENT} and f"of /dev/shm now lives in {overflow}/elbowroom-" in job.stderr
    refused = elbowroom("restore")
    assert refused.returncode == 1 and "is needed" in refused.stderr and spilled(shm) == {"data": CONTENT}
    enlarge(shm)
    assert elbowroom("restore").returncode == 0
    assert (shm / "data").read_bytes() == CONTENT and links(shm) == names(overflow) == []


def test_a_later_step_sees_all_of_a_staged_data_set(elbowroom, mounts, tmp_path, overflow):
    shm = mounts.shm("1m")
    files = {f"{'é' * 100}{number}.npy": random.Random(number).randbytes(100_000) for number in range(40)}
    (folder := tmp_path / ("long" * 50)).mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    job = elbowroom("run", "--", "cp", "-r", folder, shm)
    assert job.returncode == 0 and len(job.stderr.splitlines()) < 10, job
    assert {path.name: path.read_bytes() for path in (shm / folder.name).iterdir()} == files
    assert elbowroom("run", "--", "find", shm, "-type", "f").stdout.count("\n") == 40
    assert all(name.endswith(".npy") for name in targets(overflow))


def test_it_goes_neither_to_the_home_nor_to_the_working_folder(elbowroom, mounts, source, tmp_path, monkeypatch):
    shm = mounts.shm("1m")
    (tmp_path / "tmp").mkdir()
    monkeypatch.delenv("ELBOWROOM_OVERFLOW")
    job = elbowroom("run", "--", *MOVERS["mv"], env={"HOME": tmp_path, "TMPDIR": tmp_path / "tmp"})
    store = (shm / "data").resolve().parents[1]
    enlarge(shm)
    assert elbowroom("restore").returncode == 0 and store.parent in (Path("/var/tmp"), Path("/tmp")), job


def test_with_the_overflow_off_the_job_gets_its_error(elbowroom, mounts, source):
    mounts.shm("1m")
    job = elbowroom("run", "--overflow", "off", "--", *MOVERS["mv"])
    assert job.returncode != 0 and "--spill DIR" in job.stderr and source.read_bytes() == CONTENT, job


def test_a_database_is_not_spilled(elbowroom, mounts, tmp_path):
    shm = mounts.shm("1m")
    (tmp_path / "study").write_bytes(b"SQLite format 3\0" + DATA)
    job = elbowroom("run", "--", "cp", "study", shm)
    assert job.returncode != 0 and "it is a database" in job.stderr and links(shm) == [], job


def test_what_emptying_shm_leaves_on_disk_is_named_by_the_next_run(elbowroom, mounts, source, overflow):
    shm = mounts.shm("1m")
    assert "an earlier run" not in elbowroom("run", "--", "cp", "data", shm).stderr
    (shm / "data").unlink()
    (store,) = overflow.iterdir()
    job = elbowroom("run", "--", "cp", "data", shm)
    assert "an earlier run left 6.3 MB" in job.stderr and f"elbowroom restore {store}" in job.stderr, job


@pytest.mark.parametrize("by", ["run", "folder"])
def test_what_release_0_2_0_kept_is_put_back(elbowroom, mounts, home, by):
    shm = mounts.shm("1m")
    shutil.copytree(SAMPLE, home, dirs_exist_ok=True)
    (journal,) = home.glob("runs/*/*.jsonl")
    journal.write_text(journal.read_text().replace("/mnt/home0", str(home)))
    page = elbowroom("report", "-o", "-").stdout
    assert "for lack of room in /dev/shm: 2 files" in page and f"Kept in {home}/left-in-shm/6b7de5-removed" in page
    arguments = ["restore", "6b7de5" if by == "run" else home / "left-in-shm/6b7de5"]
    (shm / "b.txt").write_text("newer")
    assert elbowroom(*arguments).returncode == 1 and (shm / "b.txt").read_text() == "newer"
    (shm / "b.txt").unlink()
    assert elbowroom(*arguments).returncode == 0 and names(home / "left-in-shm") == ["6b7de5-removed"]
    assert [(shm / name).read_text() for name in ("set/a.txt", "b.txt")] == ["first\n", "second\n"]


@pytest.mark.parametrize("mover", MOVERS)
@pytest.mark.parametrize("disk_size", ["512k", "2m"])
def test_without_a_disk_for_it_the_job_gets_its_error(elbowroom, mounts, overflow, source, needs, mover, disk_size):
    needs(MOVERS[mover][0])
    mounts.shm("1m")
    job = elbowroom("run", "--overflow", "off", "--spill", mounts.tmpfs(disk_size, at=overflow), "--", *MOVERS[mover])
    assert job.returncode != 0 and HELD not in job.stderr and source.read_bytes() == CONTENT, job


@pytest.mark.parametrize("opening", ["", "file = open(file.name, 'ab', 0)"])
def test_a_lifted_file_that_outgrows_its_disk_gets_its_error_at_once(elbowroom, mounts, overflow, opening):
    shm, disk = mounts.shm("1m"), mounts.tmpfs("16m", at=overflow)
    source = f"""
        file = open("/dev/shm/f", "wb", 0)
        file.write(bytes(2 << 20))
        {opening}
        print(error_of(lambda: [file.write(bytes(1 << 18)) for _ in range(99)]), os.path.getsize(file.name))
    """
    job = elbowroom("run", "--overflow", "off", "--spill", disk, "--", *script(source))
    assert job.stdout == f"ENOSPC {len(spilled(shm)['f'])}\n" and HELD not in job.stderr, job
    assert opening or os.statvfs(disk).f_bavail > 0


@pytest.mark.parametrize("name, is_taken", [("spill", True), ("long" * 30, False)])
def test_a_spill_folder_comes_first_if_a_link_to_it_fits(elbowroom, mounts, overflow, source, name, is_taken):
    shm = mounts.shm("full")
    job = elbowroom("run", "--spill", overflow / name, "--", *MOVERS["mv"])
    assert job.returncode == 0 and spilled(shm) == {"data": CONTENT}, job
    assert (targets(overflow / name), targets(overflow)) == ((["data"], []) if is_taken else ([], ["data"]))


def test_segments_and_private_names_need_no_disk(elbowroom, mounts):
    mounts.shm("1m")
    source = """
        make("/segment", 8 << 20)
        nccl = ctypes.CDLL(None).mkstemp(ctypes.create_string_buffer(b"/dev/shm/nccl-XXXXXX"))
        print(error_of(os.posix_fallocate, nccl, 0, 8 << 20))
        for name in ("nccl-tests.log", "torch_2024_model.pt"):
            print(error_of(os.posix_fallocate, os.open(f"/dev/shm/{name}", os.O_RDWR | os.O_CREAT), 0, 8 << 20))
    """
    job = elbowroom("run", "--overflow", "off", "--", *script(source))
    assert job.stdout == "None\nENOSPC\nENOSPC\n" and "/dev/shm/segment did not fit" in job.stderr, job


@pytest.mark.parametrize("size, code", [("1m", 0), ("32m", 0), ("32m", 1)])
def test_a_name_like_a_librarys_does_not_make_a_file_disposable(elbowroom, mounts, source, size, code):
    shm = mounts.shm(size)
    files = ["nccl-report", "torch_2_1_0", "torch_2_1/weights", "pymp-examples/notes"]
    copies = "".join(f"install -D data /dev/shm/{name}; " for name in files)
    elbowroom("run", "--", "sh", "-c", f"{copies} exit {code}")
    assert all((shm / name).read_bytes() == CONTENT for name in files)


@pytest.mark.parametrize("carry", ["env -i mv /dev/shm/data out", "env -i tar cf out /dev/shm/data; rm /dev/shm/data"])
def test_data_is_kept_when_an_unseen_program_carries_off_the_link(elbowroom, mounts, overflow, source, carry):
    shm = mounts.shm("1m")
    job = elbowroom("run", "--", "sh", "-c", f"mv data /dev/shm; {carry}; yes | head -c 2M > /dev/shm/data")
    enlarge(shm)
    assert elbowroom("restore").returncode == 0 and (shm / "data").read_bytes() == b"y\n" * (1 << 20)
    (kept,) = overflow.glob("*/*/data")
    assert kept.read_bytes() == CONTENT and f"{kept} (was /dev/shm/data)" in job.stderr, job


def test_an_unseen_program_from_before_the_first_spill_counts_too(elbowroom, mounts, source, tmp_path):
    mounts.shm("1m")
    unseen = "env -i sh -c 'echo > ready; read x < go; mkdir out; cp -a /dev/shm/data out' &"
    steps = "read x < ready; mv data /dev/shm; echo > go; wait; rm /dev/shm/data"
    job = elbowroom("run", "--", "sh", "-c", f"mkfifo ready go; {unseen} {steps}")
    assert job.returncode == 0 and (tmp_path / "out/data").read_bytes() == CONTENT, job


def test_data_is_kept_when_the_link_is_moved_from_another_terminal(elbowroom, mounts, source, tmp_path):
    shm = mounts.shm("1m")
    job = elbowroom.start("run", "--", "sh", "-c", "mv data /dev/shm && echo moved && read x", stdin=subprocess.PIPE)
    job.expect("moved")
    subprocess.run(["mv", shm / "data", tmp_path / "out"], check=True)
    go_on(job)
    assert "kept 1 spilled file" in job.wait().stderr and (tmp_path / "out").read_bytes() == CONTENT


@pytest.mark.parametrize("end", ["rm big", "echo > small; mv small big", "cp big next; mv next big; rm big"])
def test_what_the_job_itself_deletes_or_replaces_is_not_kept(elbowroom, mounts, overflow, source, end):
    mounts.shm("1m")
    job = elbowroom("run", "--", "sh", "-c", f"mv data /dev/shm/big; cd /dev/shm; {end}")
    assert job.returncode == 0 and names(overflow) == [] and "spilled" not in job.stderr, job


def test_a_segment_that_was_left_on_purpose_keeps_its_name(elbowroom, mounts):
    shm = mounts.shm("1m")
    elbowroom("run", "--", *script("make('/model')"))
    assert spilled(shm) == {"model": b"x" * (2 << 20)}
    assert elbowroom("run", "--", *script("print(mmap.mmap(shm_open('/model', os.O_RDWR), 0)[-1])")).stdout == "120\n"


def test_a_segment_that_the_user_named_outlives_a_crash_and_a_librarys_does_not(elbowroom, mounts):
    shm = mounts.shm("16m")
    source = "for name in ('features', 'sem.labels', 'psm_0badcafe', 'torch_1_2_3'): make('/' + name)\nos.abort()"
    job = elbowroom("run", "--", *script(source))
    assert names(shm) == ["features", "sem.labels"] and (shm / "features").read_bytes() == b"x" * (2 << 20)
    assert "a process that failed left /dev/shm/features and 1 other; that takes 4.2 MB of RAM" in job.stderr


def test_a_lifted_segment_that_the_user_named_outlives_a_crash(elbowroom, mounts):
    shm = mounts.shm("1m")
    elbowroom("run", "--", *script("make('/features'), make('/psm_0badcafe'); os.abort()"))
    assert spilled(shm) == {"features": b"x" * (2 << 20)} and names(shm) == ["features"]
    enlarge(shm)
    assert elbowroom("restore").returncode == 0 and (shm / "features").read_bytes() == b"x" * (2 << 20)


def test_segments_of_a_worker_that_was_ended_by_force_outlive_a_job_that_succeeds(elbowroom, mounts):
    shm = mounts.shm("16m")
    source = "if not os.fork(): make('/part0'), make('/psm_0badcafe'), os.kill(os.getpid(), 15)\nos.wait()"
    job = elbowroom("run", "--", *script(source))
    assert (job.returncode, job.stderr, names(shm)) == (0, "", ["part0", "psm_0badcafe"])


@pytest.mark.parametrize("size", ["1m", "16m"])
def test_a_file_that_was_sized_first_survives_a_crash(elbowroom, mounts, source, size):
    shm = mounts.shm(size)
    elbowroom("run", "--", *python(SIZED_FIRST.replace(".part", "data") + "    os.abort()"))
    assert (shm / "data").read_bytes() == CONTENT


def test_a_file_survives_a_killed_supervisor(elbowroom, mounts, source):
    shm = mounts.shm("1m")
    job = elbowroom.start("run", "--", "sh", "-c", "mv data /dev/shm && echo moved && sleep 99").expect("moved")
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    assert spilled(shm) == {"data": CONTENT}
    enlarge(shm)
    wait_until(lambda: elbowroom("restore").returncode == 0, timeout=20)
    assert (shm / "data").read_bytes() == CONTENT


def test_kept_files_have_the_names_that_the_job_gave_them_last(elbowroom, mounts, overflow):
    shm = mounts.shm("1m")
    source = """
        os.chdir("/dev/shm")
        for name in "abcde":
            with open(name, "wb") as file:
                file.write(name.encode() * (2 << 20))
        os.rename("a", "swap"), os.rename("b", "a"), os.rename("swap", "b")
        os.rename("c", "d"), os.link("d", "twin"), os.unlink("e")
    """
    elbowroom("run", "--", *script(source))
    first_bytes = {name: content[:1] for name, content in spilled(shm).items()}
    assert first_bytes == {"a": b"b", "b": b"a", "d": b"c", "twin": b"c"} and len(targets(overflow)) == 3


@pytest.mark.slow
def test_safetensors(elbowroom, mounts, overflow):
    import safetensors.numpy

    shm = mounts.shm("1m")
    save = """
        import numpy, safetensors.numpy, time
        for step in (-2, -1, 1):
            time.sleep(0.5)  # its rename bypasses libc, and a link that is replaced unseen keeps its data
            safetensors.numpy.save_file({"w": numpy.arange(1 << 19) * step}, "/dev/shm/m.safetensors")
    """
    assert elbowroom("run", "--", *python(save)).returncode == 0
    assert len(targets(overflow)) == 1
    assert safetensors.numpy.load(spilled(shm)["m.safetensors"])["w"].tolist() == list(range(1 << 19))
