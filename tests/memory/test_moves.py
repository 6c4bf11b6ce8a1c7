"""Moved memory behaves as the job's own did. Moves are forced here, so no limit is needed."""

import os
import signal
import time
from pathlib import Path

import pytest

from support.jobs import wait_until
from support.moving import FORCED, build_stress, mover_of, start_moving

WAYS = {
    "libc": "madvise, mremap = (lambda *a, f=f: call(f, *a) for f in (libc.madvise, libc.mremap))",
    "raw": "madvise, mremap = (lambda *a, n=n: call(libc.syscall, n, *a) for n in (MADVISE, MREMAP))",
    "deepbind": """
own = ctypes.CDLL("libc.so.6", os.RTLD_DEEPBIND); own.mremap.restype = ctypes.c_long
madvise, mremap = (lambda *a, f=f: call(f, *a) for f in (own.madvise, own.mremap))""",
}


def succeeds(elbowroom, source, *arguments, **options):
    job = start_moving(elbowroom, source, *arguments, **options).wait()
    assert job.returncode == 0, job
    return job


@pytest.mark.parametrize("way", WAYS)
def test_dropped_and_added_pages_are_zeros(elbowroom, way):
    source = """
start = filled(12 * MIB)
await_move(start + MIB, start + 5 * MIB, start + 11 * MIB)
assert madvise(start + MIB, 3 * MIB, mmap.MADV_DONTNEED) == 0 and holds(start + MIB, 3 * MIB, 0)
assert madvise(start + 5 * MIB, 4096, mmap.MADV_DONTNEED) == 0 and holds(start + 5 * MIB, 4096, 0)
assert madvise(start + 6 * MIB, MIB, 8) == 0  # MADV_FREE
ctypes.memset(start + 6 * MIB, 7, MIB)
assert mremap(start, 12 * MIB, 9 * MIB, 0) == start
assert mremap(start, 9 * MIB, 10 * MIB, 0) == start and holds(start + 9 * MIB, MIB, 0)
start = mremap(start, 10 * MIB, 900 * MIB, 1)
assert holds(start, MIB, 7) and holds(start + MIB, 3 * MIB, 0) and holds(start + 6 * MIB, 3 * MIB, 7)
assert holds(start + 9 * MIB, 8 * MIB, 0) and file_at(start + 8 * MIB)
assert madvise(start + 8 * MIB, MIB, mmap.MADV_DONTNEED) == 0 and holds(start + 8 * MIB, MIB, 0)
"""
    succeeds(elbowroom, WAYS[way] + source)


def test_dropped_pages_are_zeros_also_with_no_descriptor_to_spare(elbowroom):
    source = """
        import resource
        start = filled(8 * MIB)
        await_move(start + 4 * MIB)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        assert call(libc.madvise, start, 8 * MIB, mmap.MADV_DONTNEED) == 0 and holds(start, 8 * MIB, 0)
    """
    succeeds(elbowroom, source)


def test_memory_that_is_kept_from_forks_still_is(elbowroom):
    source = """
        start = call(libc.mmap, 0, 8 * MIB, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        assert call(libc.madvise, start, 8 * MIB, mmap.MADV_DONTFORK) == 0
        ctypes.memset(start, 7, 8 * MIB)
        await_move(start + 4 * MIB)
        if not os.fork():
            os._exit(call(libc.msync, start + 4 * MIB, 4096, 1) == 0)
        assert os.wait()[1] == 0 and holds(start, 8 * MIB, 7)
    """
    succeeds(elbowroom, source)


def test_memory_that_is_given_back_behind_a_guard_comes_back_as_zeros(elbowroom):
    source = """
        start = filled(4 * MIB)
        assert call(libc.mprotect, start, 4 * MIB, mmap.PROT_READ) == 0
        await_move(start + 2 * MIB)
        assert holds(start, 4 * MIB, 7) and call(libc.read, os.open("/dev/zero", 0), start + 2 * MIB, 1) == -1
        assert call(libc.mprotect, start, 4 * MIB, 0) == call(libc.madvise, start, 4 * MIB, mmap.MADV_DONTNEED) == 0
        assert call(libc.mprotect, start, 4 * MIB, 3) == 0 and holds(start, 4 * MIB, 0)
    """
    succeeds(elbowroom, source)


@pytest.mark.parametrize("way", ["libc", "raw"])
def test_written_pages_of_a_mapped_file_are_moved_and_show_the_file_once_dropped(elbowroom, tmp_path, way):
    weights = tmp_path / "weights"
    weights.write_bytes(content := b"".join(bytes([number]) * (1 << 20) for number in range(10)))
    source = """
start = call(libc.mmap, 0, 8 * MIB, 3, mmap.MAP_PRIVATE, os.open("weights", os.O_RDONLY), 2 * MIB)
ctypes.memset(start, 99, 7 * MIB)
await_move(start + MIB, start + 4 * MIB)
assert holds(start, 7 * MIB, 99) and holds(start + 7 * MIB, MIB, 9)
assert madvise(start + 3 * MIB, 2 * MIB, mmap.MADV_DONTNEED) == 0
assert holds(start + 3 * MIB, MIB, 5) and holds(start + 4 * MIB, MIB, 6) and holds(start + 5 * MIB, MIB, 99)
"""
    succeeds(elbowroom, WAYS[way] + source)
    assert weights.read_bytes() == content


@pytest.mark.parametrize("fork", ["os.fork()", "ctypes.PyDLL(None)._Fork()"])
def test_forks_share_a_file_and_see_only_their_own_writes(elbowroom, fork):
    source = f"""
        start = filled(8 * MIB)
        middle = start + 4 * MIB
        await_move(middle)
        first_file, (from_child, to_parent), (from_parent, to_child) = file_at(middle), os.pipe(), os.pipe()
        child = {fork}
        def rewrite_until_shared():
            while True:
                before = file_at(middle)
                ctypes.memset(start, 8, 8 * MIB)
                ctypes.memset(middle, 9 if child else 10, 1)
                while file_at(middle) == before:
                    time.sleep(0.005)
                os.write(to_child if child else to_parent, file_at(middle).encode())
                if os.read(from_child if child else from_parent, 99).decode() == file_at(middle):
                    return
        rewrite_until_shared()
        assert holds(start, 4 * MIB, 8) and holds(middle, 1, 9 if child else 10) and holds(middle + 1, MIB, 8)
        sys.exit(os.wait()[1]) if child else os._exit(0)
    """
    succeeds(elbowroom, source, env={"MOVE_EVERY_MS": 100})


RING = """
import struct
settings = ctypes.create_string_buffer(120)
ring = call(libc.syscall, 425, 4, ctypes.addressof(settings))
queue, entries = mmap.mmap(ring, 4096), mmap.mmap(ring, 256, offset=0x10000000)
tail_at, array_at = struct.unpack_from("=I", settings, 44)[0], struct.unpack_from("=I", settings, 64)[0]
def submit(operation, fd, address, wait):
    entries[:64] = struct.pack("=BxxxiQQI36x", operation, fd, 0, address, 4096)
    tail, = struct.unpack_from("=I", queue, tail_at)
    struct.pack_into("=I", queue, array_at + 4 * (tail % 4), 0)
    struct.pack_into("=I", queue, tail_at, tail + 1)
    assert call(libc.syscall, 426, ring, 1, wait, 1, 0, 0) == 1
def pin(address):
    call(libc.syscall, 427, ring, 1, 0, 0)
    vector = (ctypes.c_size_t * 2)(address, MIB)
    assert call(libc.syscall, 427, ring, 0, ctypes.addressof(vector), 1) == 0
def gets_the_devices_data(address):
    reader, writer = os.pipe()
    os.write(writer, b"d" * 4096)
    submit(4, reader, address, 1)
    return holds(address, 4096, ord("d"))
"""


def test_pinned_pages_stay_and_moved_ones_can_be_pinned(elbowroom):
    """io_uring's fixed buffers stand in for a GPU's."""
    source = """
start = call(libc.mmap, 0, 32 * MIB, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
early, late = start + 8 * MIB, start + 20 * MIB
pin(early)
ctypes.memset(start, 7, 32 * MIB)
await_move(late)
await_moves()
assert not file_at(early) and gets_the_devices_data(early)
pin(late)
await_moves()
assert gets_the_devices_data(late)
"""
    succeeds(elbowroom, RING + source)


def test_a_process_with_a_read_under_way_is_left_alone(elbowroom):
    source = """
reader, writer = os.pipe()
start = call(libc.mmap, 0, 8 * MIB, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
submit(22, reader, start + 4 * MIB, 0)
ctypes.memset(start, 7, 8 * MIB)
time.sleep(0.5)
assert not file_at(start + 4 * MIB)
os.write(writer, b"d" * 4096)
await_move(start + 4 * MIB)
assert holds(start + 4 * MIB, 4096, ord("d"))
"""
    succeeds(elbowroom, RING + source)


@pytest.mark.parametrize("mark", ["libc.mlock, start, MIB", "libc.madvise, start, MIB, 18"])
def test_locked_memory_and_memory_that_a_fork_wipes_stay(elbowroom, mark):
    source = f"""
        start = call(libc.mmap, 0, MIB, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        assert call({mark}) == 0
        ctypes.memset(start, 7, MIB)
        await_moves()
        assert not file_at(start)
    """
    succeeds(elbowroom, source)


def test_threads_that_end_do_not_pile_up(elbowroom):
    source = """
        import threading
        await_moves(1)
        for _ in range(1500):
            thread = threading.Thread(target=int)
            thread.start()
            thread.join()
        assert len(os.listdir("/proc/self/task")) < 500
    """
    succeeds(elbowroom, source, env={"MOVE_EVERY_MS": 500})


def test_timeouts_come_although_each_stop_begins_them_again(elbowroom):
    source = """
        import asyncio, socket, struct, threading
        def rewrite():
            while True:
                ctypes.memset(start, 1, 4 * MIB)
                time.sleep(0.005)
        start = filled(4 * MIB)
        threading.Thread(target=rewrite, daemon=True).start()
        await_moves(1)
        began, (end, other_end) = time.monotonic(), socket.socketpair()
        asyncio.run(asyncio.sleep(0.3))
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("=qq", 0, 300_000))
        assert call(libc.recv, end.fileno(), start, 1, 0) == -1 and ctypes.get_errno() == 11
        assert 0.6 <= time.monotonic() - began < 20
    """
    succeeds(elbowroom, source)


def test_past_its_share_of_mappings_a_dropped_piece_is_cleared_in_place(elbowroom):
    source = """
        for number in range(int(open("/proc/sys/vm/max_map_count").read()) * 45 // 100):
            call(libc.mmap, 0, 4096, number % 2, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        piece = (filled(8 * MIB) + 4 * MIB) // MIB * MIB + (1 << 16)
        await_move(piece)
        await_moves(1)
        assert call(libc.madvise, piece, 1 << 16, mmap.MADV_DONTNEED) == 0
        assert holds(piece, 1 << 16, 0) and file_at(piece)
    """
    succeeds(elbowroom, source, env={"MOVE_EVERY_MS": 300})


def test_long_calls_are_not_cut_short(elbowroom):
    source = """
        import subprocess
        await_moves(1)
        size = 100 * MIB
        start = call(libc.mmap, 0, size, 3, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, 0)
        assert call(libc.getrandom, start, size, 0) == call(libc.read, os.open("/dev/urandom", 0), start, size) == size
        reader = subprocess.Popen("sleep 0.5; wc -c", shell=True, stdin=subprocess.PIPE)
        assert os.write(reader.stdin.fileno(), bytes(MIB)) == MIB
        reader.communicate()
    """
    assert succeeds(elbowroom, source).stdout == f"{1 << 20}\n"


def test_a_signal_that_comes_during_a_move_still_interrupts_a_call(elbowroom):
    source = """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        start, no_signals = filled(16 * MIB), ctypes.create_string_buffer(128)
        for number in range(12):
            ctypes.memset(start, number, 16 * MIB)  # so that the next stop is a long one
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            assert libc.ppoll(None, 0, (ctypes.c_long * 2)(20, 0), no_signals) == -1
            assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == {signal.SIGALRM}
    """
    succeeds(elbowroom, source)


def test_a_job_that_is_stopped_stays_so_until_it_is_continued(elbowroom):
    source = """
        start = filled(8 * MIB)
        print(os.getpid(), "stopping", flush=True)
        os.kill(os.getpid(), 19)
        print("continued", holds(start, 8 * MIB, 7), bool(file_at(start + 4 * MIB)))
    """
    job = start_moving(elbowroom, source, env={"MOVE_EVERY_MS": 100}).expect("stopping")
    pid = int(job.stdout.split()[0])
    wait_until(lambda: "elbowroom-memory" in Path(f"/proc/{pid}/maps").read_text())
    time.sleep(0.5)
    assert "continued" not in job.stdout
    os.kill(pid, signal.SIGCONT)
    assert "continued True True" in job.wait().stdout, job


def test_the_disk_comes_back_and_holds_no_names(elbowroom, mounts):
    disk = mounts.ext4("200m")
    free_blocks = os.statvfs(disk).f_bfree
    source = """
        for _ in range(12):  # three times what the disk has to spare
            start = filled(24 * MIB)
            await_move(start + MIB, start + 23 * MIB)
            call(libc.munmap, start, 24 * MIB)
    """
    succeeds(elbowroom, source, flags=["--overflow", disk])
    wait_until(lambda: os.statvfs(disk).f_bfree == free_blocks)
    assert set(os.listdir(disk)) <= {"lost+found"}


def test_a_disk_that_moved_memory_has_helped_to_fill_is_said_to_be_so(elbowroom, mounts):
    disk = mounts.ext4("200m")
    source = """
        start = filled(40 * MIB)
        await_move(start + MIB, start + 39 * MIB)
        time.sleep(1.5)
        open(sys.argv[1] + "/out", "wb").writelines(bytes(MIB) for _ in range(200))
    """
    job = start_moving(elbowroom, source, disk, flags=["--overflow", disk, "--wait", "2"]).wait()
    assert "there is the job's memory, which has overflowed" in job.stderr, job
    verdict = elbowroom.verdict()
    assert verdict["cause"] == "disk" and "--overflow DIR" in verdict["fixes"][0], verdict


@pytest.mark.parametrize("flags", [["--observe"], ["--overflow", "off"]])
def test_it_can_be_left_out(elbowroom, flags):
    job = succeeds(
        elbowroom, "start = filled(8 * MIB); time.sleep(0.4); print(bool(file_at(start + MIB)))", flags=flags
    )
    assert (job.stdout, job.stderr) == ("False\n", "")


def test_without_root(elbowroom, stranger, mounts):
    disk = mounts.ext4("100m")
    disk.chmod(0o777)
    source = "start = filled(8 * MIB); await_move(start + 4 * MIB)\n"
    source += "assert madvise(start, 8 * MIB, mmap.MADV_DONTNEED) == 0 and holds(start, 8 * MIB, 0)"
    succeeds(elbowroom, f"{WAYS['raw']}\n{source}", flags=["--overflow", disk], prefix=stranger.prefix)


def test_a_program_that_the_job_leaves_behind_still_gets_its_answers(elbowroom, tmp_path):
    source = """
start = filled(8 * MIB)
await_move(start + 4 * MIB)
if not os.fork():
    while not os.path.exists("ended"):
        time.sleep(0.01)
    print("zeros", madvise(start, 8 * MIB, mmap.MADV_DONTNEED) == 0 and holds(start, 8 * MIB, 0), flush=True)
    os._exit(0)
print("mover", open(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read().split()[0], flush=True)
"""
    job = succeeds(elbowroom, WAYS["raw"] + source)
    (tmp_path / "ended").touch()
    assert "zeros True" in wait_until(lambda: "zeros" in job.stdout and job.stdout)
    mover = Path("/proc", job.stdout.split()[1], "cmdline")
    wait_until(lambda: not mover.exists() or not mover.read_bytes())


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    return build_stress(tmp_path_factory.mktemp("stress"))


def stops_so_far(elbowroom):
    record = elbowroom.journal().last("overflow")
    return record["stops"] if record else 0


def test_threads_signals_and_forks_come_through_many_moves(elbowroom, stress, tmp_path):
    """scripts/move_trials.py runs this and the next for far longer."""
    job = elbowroom.spawn([*FORCED, "run", "--", stress, "over"]).expect("go to disk")
    wait_until(lambda: time.sleep(0.3) or job.returncode is not None or stops_so_far(elbowroom) > 40)
    (tmp_path / "over").touch()
    assert job.wait().stdout == "started\nwhole\n", job


@pytest.mark.parametrize("victim", ["supervisor", "mover"])
@pytest.mark.parametrize("delay_s", [0.0, 0.03, 0.17])
def test_a_kill_of_elbowroom_leaves_the_job_whole(elbowroom, stress, tmp_path, victim, delay_s):
    environment = {"MOVE_EVERY_MS": 3} | ({"MOVER_MAY_DIE": 1} if victim == "mover" else {})
    job = elbowroom.spawn([*FORCED, "run", "--", stress, "over"], env=environment).expect("go to disk")
    time.sleep(delay_s)
    os.kill(job.pid if victim == "supervisor" else mover_of(job.pid), signal.SIGKILL)
    time.sleep(0.3)
    (tmp_path / "over").touch()
    wait_until(lambda: job.stdout != "started\n", describe=job.__repr__)
    assert job.stdout == "started\nwhole\n", job
