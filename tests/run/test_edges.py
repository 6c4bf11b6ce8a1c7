"""Jobs that do unusual things with descriptors, stacks and mappings are no worse off under the guard."""

import ctypes
import os
import signal
import subprocess

import pytest

from support.cramped import fill
from support.holding import DIGEST, HELD, rescue, writer
from support.jobs import python

IN_CLOSE_WRITE = 8
ON_A_SMALL_STACK = r"""
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static char stack[1 << 16];
static void handler(int number) {
    int fd = open("report.tmp", O_WRONLY | O_CREAT, 0600);
    write(fd, "x", 1);
    close(fd);
    rename("report.tmp", "report");
    close(open("report", O_RDONLY));
    unlink("report");
}
int main(void) {
    memset(stack, 1, sizeof stack);
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1);
    printf("%zu\n", sizeof stack - strspn(stack, "\1"));
}
"""


def test_a_handler_needs_little_more_stack_than_it_does_unguarded(elbowroom, mounts, needs, tmp_path):
    needs("cc")
    program, disk = tmp_path / "program", mounts.tmpfs("1m")
    subprocess.run(["cc", "-w", "-Wl,-z,now", "-xc", "-", "-o", program], input=ON_A_SMALL_STACK.encode(), check=True)
    bare = int(elbowroom.spawn([program], cwd=disk).wait().stdout)
    filler = fill(disk)
    assert int(rescue(elbowroom.start("run", "--wait", "10m", "--", program, cwd=disk), filler).stdout) - bare < 2048


def test_a_held_write_does_not_land_in_the_next_file_with_its_descriptor(elbowroom, mounts, tmp_path):
    disk = mounts.tmpfs("1m")
    fill(disk)
    source = """
        import os, sys, threading
        fd = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
        thread = threading.Thread(target=os.write, args=(fd, b"a line for the log"))
        thread.start()
        sys.stdin.read()
        os.dup2(os.open("model", os.O_WRONLY | os.O_CREAT), fd)
        thread.join()
    """
    job = elbowroom.start("run", "--wait", "10m", "--", *python(source, disk / "log"), stdin=subprocess.PIPE).expect(
        HELD
    )
    job.process.stdin.close()
    assert "No space left" in job.wait().stderr and (tmp_path / "model").read_bytes() == b""


def test_a_short_count_that_stands_for_lost_data_is_not_believed(elbowroom, mounts):
    """The mount loses the first part of a write and says so at the second, which the kernel makes a short count."""
    backing = mounts.tmpfs("4m")
    filler = fill(backing)
    job = elbowroom.start("run", "--", *writer("unchecked_write", mounts.fuse(backing, claims_room=True)))
    assert rescue(job, filler).stdout == DIGEST


def test_such_a_count_reaches_the_job_when_the_write_cannot_be_repeated(elbowroom, mounts):
    backing = mounts.tmpfs("4m")
    fill(backing)
    source = "import sys; print(open(sys.argv[1], 'ab', buffering=0).write(bytes(3 << 20)))"
    command = python(source, mounts.fuse(backing, claims_room=True) / "f")
    bare = elbowroom.spawn(command).wait()
    assert int(bare.stdout) < 3 << 20 and elbowroom("run", "--", *command).stdout == bare.stdout


@pytest.mark.parametrize("offset", [0, 3 << 20])
def test_a_file_that_has_lost_a_write_to_a_cap_is_not_moved_as_if_whole(elbowroom, mounts, offset):
    source = """
        import os, sys
        fd = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
        os.pwrite(fd, b"header", 0)
        os.pwrite(fd, b"lost", 2 << 20)
        os.fstat(fd)
        os.pwrite(fd, b"next", int(sys.argv[2]))
        os.close(fd)
    """
    folder = mounts.fuse(mounts.tmpfs("8m"), cap=1 << 20, claims_room=True)
    job = elbowroom("run", "--spill", mounts.tmpfs("512m"), "--", *python(source, folder / "model.h5", offset))
    assert job.returncode == 1 and "File too large" in job.stderr, job


def test_starting_a_program_does_not_end_the_holds_of_its_parents_output(elbowroom, mounts):
    backing = mounts.tmpfs("1m")
    filler = fill(backing)
    source = """
        import os, subprocess, sys
        os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), 1)
        with open(os.devnull, "w") as null:
            subprocess.run(["true"], stdout=null)
        os.write(1, b"one")
        os.write(1, b"two")
    """
    rescue(elbowroom.start("run", "--wait", "10m", "--", *python(source, mounts.fuse(backing) / "log")), filler)
    assert (backing / "log").read_bytes() == b"onetwo"


def test_a_fault_in_a_file_that_is_only_read_does_not_open_it_for_writing(elbowroom, mounts):
    """To an object store behind FUSE, that can be the start of a new upload."""
    data = mounts.ext4("8m") / "data"
    data.write_bytes(bytes(8192))
    source = """
        import mmap, sys
        with open(sys.argv[1], "rb") as file:
            memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        print("mapped", flush=True)
        sys.stdin.read()
        memory[5000]
    """
    job = elbowroom.start("run", "--", *python(source, data), stdin=subprocess.PIPE).expect("mapped")
    os.truncate(data, 0)
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(data), IN_CLOSE_WRITE) > 0
        job.process.stdin.close()
        assert job.wait().returncode == -signal.SIGBUS and events.read(4096) is None


def test_reading_a_hole_in_a_full_tmpfs_is_held(elbowroom, mounts):
    disk = mounts.tmpfs("1m")
    source = """
        import mmap, os, sys
        os.truncate(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), 8192)
        print(mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, prot=mmap.PROT_READ)[5000])
    """
    filler = fill(disk)
    assert rescue(elbowroom.start("run", "--", *python(source, disk / "sparse")), filler).stdout == "0\n"


def test_a_program_built_with_the_address_sanitizer_starts_and_is_held(elbowroom, mounts, needs, tmp_path):
    needs("cc")
    source = b'#include <stdio.h>\nint main(void) { FILE *f = fopen("out", "w"); fputs("x", f); return fclose(f); }'
    subprocess.run(["cc", "-fsanitize=address", "-xc", "-", "-o", tmp_path / "program"], input=source, check=True)
    disk = mounts.tmpfs("1m")
    filler = fill(disk)
    rescue(elbowroom.start("run", "--wait", "10m", "--", tmp_path / "program", cwd=disk), filler)
    assert (disk / "out").read_text() == "x"


def test_pythons_search_for_a_temporary_folder_is_held_only_when_all_are_full(elbowroom, mounts):
    disk = mounts.tmpfs("1m")
    filler = fill(disk)
    command = python("import tempfile; print(tempfile.gettempdir())")
    job = elbowroom("run", "--wait", "1s", "--", *command, env={"TMPDIR": disk})
    assert (job.stdout, job.stderr) == (elbowroom.spawn(command, env={"TMPDIR": disk}).wait().stdout, "")

    # The mounts come after the imports, since this Python may live in /tmp.
    source = """
        import os, tempfile
        assert os.system("mount --bind . /var/tmp && mount --bind /var/tmp /tmp") == 0
        tempfile.gettempdir()
    """
    rescue(
        elbowroom.start(
            "run", "--wait", "10m", "--", "unshare", "--mount", *python(source), cwd=disk, env={"TMPDIR": disk}
        ),
        filler,
    )
