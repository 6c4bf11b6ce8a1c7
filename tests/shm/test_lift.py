"""A small or full /dev/shm stops nobody, and names in it behave as POSIX says."""

import os
import signal
import subprocess
import sys

import pytest

from elbowroom.limits.platform import shm_fix
from support.cramped import fill
from support.holding import DIGEST, HELD, writer
from support.jobs import JOBS, python, wait_until
from support.segments import LIFTED, go_on, names, script

METHODS = ["fork", "spawn", "forkserver"]


@pytest.mark.parametrize(
    ("arguments", "total"),
    [
        *((["primitives", method], 3009) for method in METHODS),
        *((["pool_and_block", method], 3072) for method in METHODS),
        (["like_nccl"], 9),
        pytest.param(["with_joblib"], 3 << 22, marks=pytest.mark.slow),
        pytest.param(["numpy_memmap"], 2 << 22, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_sharing_in_a_full_shm(elbowroom, mounts, arguments, total):
    shm = mounts.shm("full")
    job = elbowroom("run", "--", sys.executable, JOBS / "sharers.py", *arguments)
    assert (job.returncode, job.stdout, names(shm)) == (0, f"{total}\n", []), job
    assert job.stderr.count("\n") <= 2 and LIFTED in job.stderr


def test_the_advised_size_is_all_that_the_job_could_use(elbowroom, mounts, memory_cap):
    mounts.shm("full")
    source = "open('/dev/shm/x', 'wb').write(bytes(1 << 20))"
    job = elbowroom("run", "--", sys.executable, "-c", source, prefix=memory_cap("1500m").prefix)
    assert shm_fix(elbowroom.journal().platform, 2 << 30) in job.stderr
    assert "--shm-size=19g" in shm_fix("docker", 2 * 9.7e9)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_data_loader(elbowroom, mounts, method, strategy):
    shm = mounts.shm("full" if method == "spawn" else "4m")
    job = elbowroom("run", "--", sys.executable, JOBS / "sharers.py", "loader", method, strategy)
    assert (job.stdout, names(shm)) == (f"{12 * sum(range(1 << 19))}\n", []), job
    assert LIFTED in job.stderr


# torch's two ways of sharing a tensor: the name goes and the descriptor stays, or the other way round.
TENSORS = """
    def new_tensor(number):
        name = f"/torch_{os.getpid()}_7_{number}"
        fd = shm_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.ftruncate(fd, 8192)
        os.pwrite(fd, b"%03d" % number, 8189)
        return name, fd
    def by_descriptor(number):
        name, fd = new_tensor(number)
        shm_unlink(name)
        return fd
    def by_name(number):
        name, fd = new_tensor(number)
        os.close(fd)
        return name
"""


def test_tensors_that_lose_their_names_at_once_need_no_supervisor(elbowroom, mounts):
    shm = mounts.shm("full")
    source = """
    fds = [by_descriptor(number) for number in range(100)]
    print(sum(int(os.pread(fd, 3, 8189)) for fd in fds), any(map(os.get_inheritable, fds)))
    """
    job = elbowroom("run", "--", *script(TENSORS + source))
    assert (job.stdout, names(shm)) == ("4950 False\n", []) and LIFTED in job.stderr, job
    assert elbowroom.journal().last("shm")["lifts"] == 1


def test_a_tensor_that_keeps_its_name_after_all_outlives_its_maker(elbowroom, mounts):
    shm = mounts.shm("full")
    source = """
    if not os.fork():
        by_descriptor(1), by_descriptor(2), by_name(3)
        os._exit(0)
    name = f"/torch_{os.wait()[0]}_7_3"
    fd = shm_open(name, os.O_RDWR)
    print(os.pread(fd, 3, 8189), oct(os.fstat(fd).st_mode))
    shm_unlink(name)
    """
    job = elbowroom("run", "--", *script(TENSORS + source))
    assert (job.stdout, names(shm)) == ("b'003' 0o100600\n", []), job


def test_a_tensor_that_no_supervisor_takes_over_leaves_no_empty_file(elbowroom, mounts):
    shm = mounts.shm("full")
    source = """
    by_descriptor(1), pause("ready")
    print(error_of(shm_open, by_name(2), os.O_RDWR))
    """
    job = elbowroom.start("run", "--", *script(TENSORS + source), stdin=subprocess.PIPE).expect("ready")
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    go_on(job)
    wait_until(lambda: "ENOENT" in job.stdout, describe=lambda: job)
    assert names(shm) == []


@pytest.mark.slow
def test_torchrun_with_a_summary_writer(elbowroom, mounts):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", JOBS / "summary_writer.py", "--save-dir", "logs"]
    roomy = elbowroom.spawn(command).wait()
    mounts.shm("full")
    assert "digest" in roomy.stdout and elbowroom("run", "--", *command).stdout == roomy.stdout


@pytest.mark.parametrize("way", ["buffered", "stdio", "cp", "tee", "mapped", "writev", "mapped_and_deleted"])
def test_a_file_written_straight_into_shm_is_never_held(elbowroom, mounts, way):
    job = elbowroom("run", "--", *writer(way, mounts.shm("1m")))
    assert job.stdout == DIGEST and HELD not in job.stderr


POSIX = """
    os.umask(0o027)
    memory = make("/a", mode=0o666)
    print(error_of(make, "/a"), error_of(shm_open, "/none", os.O_RDWR), error_of(shm_unlink, "/none"))
    reader = shm_open("/a", os.O_RDONLY)
    status = os.fstat(reader)
    print(oct(status.st_mode), status.st_size, os.get_inheritable(reader), error_of(os.write, reader, b"y"))
    print(os.path.getsize("/dev/shm/a"), open("/dev/shm/a", "rb").read(2))
    print(os.read(os.open("/dev/shm/a", os.O_NOFOLLOW), 1))
    os.rename("/dev/shm/a", "/dev/shm/b")
    time.sleep(float(sys.argv[1]))
    print(error_of(shm_open, "/a", os.O_RDWR), os.read(shm_open("/b", os.O_RDWR | os.O_CREAT), 1))
    shm_unlink("/b")
    memory[0] = ord("z")
    print(error_of(shm_open, "/b", os.O_RDWR), os.read(reader, 2), make("/b")[:1])
    shm_unlink("/b")

    libc = ctypes.CDLL(None, use_errno=True)
    libc.sem_open.restype = ctypes.c_void_p
    def semaphore(flags):
        return libc.sem_open(b"/s", flags, 0o666, 2) or errno.errorcode[ctypes.get_errno()]
    print(semaphore(0))
    first = semaphore(os.O_CREAT)
    print(semaphore(os.O_CREAT | os.O_EXCL), semaphore(0) == first == semaphore(os.O_CREAT))
    first = ctypes.c_void_p(first)
    print(oct(os.stat("/dev/shm/sem.s").st_mode), libc.sem_close(first), libc.sem_unlink(b"/s"), semaphore(0))
    print([libc.sem_trywait(first) for _ in range(3)], libc.sem_close(first), libc.sem_close(first))
"""


def test_posix_behaviour_is_that_of_a_roomy_shm(elbowroom, mounts):
    mounts.shm("16m")
    roomy = elbowroom.spawn([*script(POSIX), 0]).wait()
    mounts.shm("full")
    job = elbowroom("run", "--", *script(POSIX), 2.5)  # long enough for the supervisor to miss the old name
    assert roomy.returncode == 0 and job.stdout == roomy.stdout, job


def test_only_what_does_not_fit_is_lifted(elbowroom, mounts):
    shm = mounts.shm("4m")
    (shm / "old").write_bytes(b"there before")
    source = """
        print(os.read(shm_open("/old", os.O_RDWR), 99))
        fd = shm_open("/early", os.O_RDWR | os.O_CREAT)
        os.ftruncate(fd, 2 << 20)
        early = mmap.mmap(fd, 0)
        pause("sized")
        early[:] = b"e" * len(early)  # its pages were taken when it was sized
        late = make("/late")
        pause("touched")
    """
    job = elbowroom.start("run", "--", *script(source), stdin=subprocess.PIPE).expect("sized")
    assert job.stderr == "" and "there before" in job.stdout
    fill(shm)
    go_on(job)
    job.expect("touched").expect(LIFTED)
    assert [(shm / name).is_symlink() for name in ("old", "early", "late")] == [False, False, True]
    assert (shm / "late").read_bytes()[:2] == b"xx"


def test_a_segment_that_another_process_has_open_is_not_split_in_two(elbowroom, mounts):
    mounts.shm("1m")
    source = """
        fd = shm_open("/a", os.O_RDWR | os.O_CREAT)
        peer = subprocess.Popen(["sleep", "60"], pass_fds=[fd])
        print(error_of(os.posix_fallocate, fd, 0, 2 << 20), os.path.islink("/dev/shm/a"))
        peer.kill(), peer.wait()
        twin = os.dup(fd)
        print(error_of(os.posix_fallocate, fd, 0, 2 << 20), os.fstat(twin).st_size)
    """
    assert elbowroom("run", "--", *script(source)).stdout == f"ENOSPC False\nNone {2 << 20}\n"


def test_a_file_from_before_the_run_stays_in_the_real_shm(elbowroom, mounts):
    shm = mounts.shm("1m")
    (shm / "notes").write_text("mine")
    job = elbowroom("run", "--", *python("open('/dev/shm/notes', 'ab').write(bytes(2 << 20))"))
    assert job.returncode == 1 and (shm / "notes").read_bytes().startswith(b"mine")
    assert (elbowroom.verdict()["cause"], elbowroom.verdict()["mount"]) == ("shm", "/dev/shm")


def test_a_name_resolves_for_another_guard_which_may_also_unlink_it(elbowroom, mounts):
    mounts.shm("full")
    first = elbowroom.start("run", "--", *script("m = make('/a'); pause('made'); print(m[:2])"), stdin=subprocess.PIPE)
    first.expect("made")
    wait_until(lambda: elbowroom.journal().last("shm")["lifted_bytes"] == 2 << 20)
    journal = elbowroom.journal().path
    elbowroom("run", "--", *script("mmap.mmap(shm_open('/a', os.O_RDWR), 0)[:2] = b'hi'; shm_unlink('/a')"))
    wait_until(lambda: '"lifted_bytes":0,"lifts":1' in journal.read_text())
    go_on(first)
    assert first.wait().stdout.endswith("b'hi'\n")


def test_after_the_supervisors_death(elbowroom, mounts):
    shm = mounts.shm("1m")
    source = "m = make('/a'); pause('made'); print(m[-1:], make('/a', 4096)[:1], os.path.islink('/dev/shm/a'))"
    job = elbowroom.start("run", "--", *script(source), stdin=subprocess.PIPE).expect("made")
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    go_on(job)
    wait_until(lambda: job.stdout == "made\nb'x' b'x' False\n", describe=lambda: job)
    assert names(shm) == ["a"]


def test_a_later_run_sweeps_up_after_a_killed_supervisor(elbowroom, mounts):
    shm = mounts.shm("full")
    job = elbowroom.start("run", "--", *script("make('/a'); pause('made')"), stdin=subprocess.PIPE).expect("made")
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    assert names(shm) == ["a"]
    elbowroom("run", "--", *script("make('/b'); shm_unlink('/b')"))
    assert names(shm) == []


def test_a_stuck_supervisor_does_not_make_the_job_wait_again_and_again(elbowroom, mounts):
    mounts.shm("full")
    source = """
        os.kill(os.getppid(), signal.SIGSTOP)
        threads = f"/proc/{os.getppid()}/task"  # which stop one by one, and not at once
        while any(") T " not in open(f"{threads}/{tid}/stat").read() for tid in os.listdir(threads)):
            os.sched_yield()
        print({error_of(os.posix_fallocate, shm_open(f"/{n}", os.O_RDWR | os.O_CREAT), 0, 9) for n in range(200)})
        os.kill(os.getppid(), signal.SIGCONT)
    """
    assert elbowroom("run", "--", *script(source)).stdout == "{'ENOSPC'}\n"


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "os.abort()", "raise ValueError"])
def test_nothing_of_a_librarys_is_left_after_a_crash(elbowroom, mounts, ending):
    shm = mounts.shm("3m")
    source = "make('/torch_1_1'), make('/psm_0badcafe'), [make(f'/psm_{n:08x}', 1) for n in range(99)]"
    elbowroom("run", "--", *script(f"{source}; {ending}"))
    assert names(shm) == []


def test_what_killed_workers_strand_goes_and_what_is_meant_to_stay_stays(elbowroom, mounts):
    shm = mounts.shm("8m")
    source = """
        make("/on-purpose")
        open("/dev/shm/data.txt", "w").write("a cache")
        if not os.fork():
            make("/torch_1_2_3")
            open("/dev/shm/results.txt", "wb", 0).write(b"never ours to delete")
            os.kill(os.getpid(), 9)
        os.wait()
    """
    assert elbowroom("run", "--", *script(source)).returncode == 0
    assert names(shm) == ["data.txt", "on-purpose", "results.txt"]


def test_endless_writing_gets_its_error_rather_than_the_oom_killer(elbowroom, mounts, memory_cap):
    mounts.shm("1m")
    source = """
        file = open("/dev/shm/f", "wb", 0)
        os.unlink(file.name)
        print(error_of(lambda: [file.write(bytes(1 << 20)) for _ in range(999)]))
    """
    assert elbowroom("run", "--", *script(source), prefix=memory_cap("200m").prefix).stdout == "ENOSPC\n"


@pytest.mark.slow
def test_ten_thousand_segments_under_the_usual_descriptor_limit(elbowroom, mounts):
    shm = mounts.shm("full")
    source = """
        for n in range(10_000):
            make(f"/{n}", 4096).close()
        print(sum(len(open(f"/dev/shm/{n}", "rb").read()) for n in range(10_000)))
        for n in range(10_000):
            shm_unlink(f"/{n}")
    """
    job = elbowroom("run", "--", *script(source), prefix=["prlimit", "--nofile=1024:"])
    assert (job.stdout, names(shm)) == (f"{4096 * 10_000}\n", []), job


def test_as_an_ordinary_user(elbowroom, mounts, stranger):
    mounts.shm("full")
    command = [sys.executable, JOBS / "sharers.py", "pool_and_block", "spawn"]
    assert elbowroom("run", "--", *command, prefix=stranger.prefix, cwd="/").stdout == "3072\n"


def test_observing_changes_nothing_and_names_shm(elbowroom, mounts):
    mounts.shm("1m")
    job = elbowroom("run", "--observe", "--", *script("make('/a')"))
    assert job.returncode == -signal.SIGBUS and elbowroom.verdict()["cause"] == "shm"
