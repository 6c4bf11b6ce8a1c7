"""A soft limit on open files or processes is raised when the job meets it, and only then."""

import json
import sys
from pathlib import Path

import pytest

from support.jobs import python

AT_THE_LIMIT = [sys.executable, Path(__file__).with_name("at_the_limit.py")]
RAISED = "so the limit was raised"
LIMITS = "import resource; limits = lambda name: resource.getrlimit(getattr(resource, 'RLIMIT_' + name))\n"


def under(elbowroom, limit, source, *flags, prefix=()):
    return elbowroom("run", *flags, "--", *python(f"\n        {LIMITS}{source}"), prefix=[*prefix, "prlimit", limit])


@pytest.mark.parametrize(("limit", "flag"), [("files", "ulimit -n"), ("processes", "ulimit -u")])
def test_every_call_goes_on_and_one_line_says_so(elbowroom, request, limit, flag):
    prefix = request.getfixturevalue("stranger").prefix if limit == "processes" else ()  # root has no such limit
    guarded = elbowroom("run", "--", *AT_THE_LIMIT, limit, prefix=prefix)
    assert [name for name, went_on in json.loads(guarded.stdout).items() if not went_on] == [], guarded
    assert guarded.stderr.count(RAISED) == 1 and flag in guarded.stderr, guarded

    observed = elbowroom("run", "--observe", "--", *AT_THE_LIMIT, limit, prefix=prefix)
    assert [name for name, went_on in json.loads(observed.stdout).items() if went_on] == [], observed
    assert RAISED not in observed.stderr


def test_a_job_that_stays_below_sees_its_own_limits(elbowroom):
    source = """
        import os, socket, subprocess, threading
        subprocess.run(["true"]); threading.Thread().start()
        sender, receiver = socket.socketpair()
        while os.dup(0) < 62:
            pass
        socket.send_fds(sender, [b"x"], [0])
        print(socket.recv_fds(receiver, 1, 200)[1], limits("NOFILE"))
    """
    job = under(elbowroom, "--nofile=64:4096", source)
    assert (job.stdout, job.stderr) == ("[63] (64, 4096)\n", "")


def test_the_limit_rises_in_steps_and_the_verdict_knows_where_it_ended(elbowroom):
    source = """
        print([open("/dev/null") for _ in range(150)] and limits("NOFILE"))
        [open("/dev/null") for _ in range(999)]
    """
    job = under(elbowroom, "--nofile=100:500", source)
    assert (job.returncode, job.stdout) == (1, "(200, 500)\n"), job
    verdict = elbowroom.verdict()
    assert verdict["cause"] == "open-files" and "ulimit -n was at its hard limit, 500" in verdict["evidence"]
    assert not any("ulimit -H" in fix for fix in verdict["fixes"])


PERL_OPENS = [
    "perl",
    "-e",
    'my @all; while (open(my $file, "<", "/dev/null")) { push @all, $file } print fileno $all[-1]',
]


@pytest.mark.parametrize("soft", [100, 1024])
def test_other_programs_get_no_descriptor_that_select_cannot_watch(elbowroom, soft):
    assert elbowroom("run", "--", *PERL_OPENS, prefix=["prlimit", f"--nofile={soft}:4096"]).stdout == "1023"


@pytest.mark.parametrize("count", [1500, 3000])
def test_pythons_raised_limit_is_not_inherited_but_a_chosen_one_is(elbowroom, count):
    source = f"""
        import os, subprocess
        kept = [open("/dev/null") for _ in range({count})]
        os.system("ulimit -n")
        subprocess.run("ulimit -n", shell=True)
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", "ulimit -n"], os.environ), 0)
        for chosen in (2048, 4096):
            os.system(f"ulimit -Sn {{chosen}}; sh -c 'ulimit -n'")
    """
    assert under(elbowroom, "--nofile=1024:4096", source).stdout.split() == ["1024"] * 3 + ["2048", "4096"]


def test_a_child_that_inherits_the_descriptors_can_still_open_files(elbowroom):
    source = """
        import os
        for _ in range(1500):
            os.set_inheritable(os.open("/dev/null", os.O_RDONLY), True)
        print(os.system("cat /dev/null"))
        [open("/dev/null") for _ in range(3000)]
    """
    assert under(elbowroom, "--nofile=1024:4096", source).stdout == "0\n"
    assert "ulimit -n was at its hard limit, 4,096" in elbowroom.verdict()["evidence"]


def test_threads_that_meet_the_limit_together_all_go_on(elbowroom):
    source = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(16) as pool:
            print(len(set(pool.map(lambda _: os.open("/dev/null", os.O_RDONLY), range(1000)))))
    """
    assert under(elbowroom, "--nofile=32:1024", source).stdout == "1000\n"


def test_a_thread_that_fails_for_another_reason_leaves_the_limit_alone(elbowroom):
    source = """
        import threading
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        threading.stack_size(2 << 30)
        try:
            threading.Thread().start()
        except RuntimeError:
            print(limits("NPROC"))
    """
    job = under(elbowroom, "--nproc=3000:4000", source)
    assert (job.stdout, job.stderr) == ("(3000, 4000)\n", "")


def test_segments_are_lifted_at_the_limit_too(elbowroom, mounts):
    mounts.shm("full")
    source = """
        import _posixshmem, mmap, os
        for number in range(150):
            fd = _posixshmem.shm_open(f"/kept{number}", os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
            os.ftruncate(fd, 8192)
            with mmap.mmap(fd, 8192) as memory:
                memory[5000] = number
            _posixshmem.shm_unlink(f"/kept{number}")
        print(os.pread(fd, 1, 5000)[0])
    """
    job = under(elbowroom, "--nofile=64:4096", source)
    assert (job.returncode, job.stdout) == (0, "149\n"), job


def test_under_guard(elbowroom):
    source = """
        import elbowroom, os
        with elbowroom.guard():
            print(len([os.pipe() for _ in range(100)]))
    """
    job = elbowroom.spawn(["prlimit", "--nofile=64:4096", *python(source)]).wait()
    assert job.stdout == "100\n" and RAISED in job.stderr, job


@pytest.mark.slow
def test_tensors_kept_from_a_loader(elbowroom):
    source = """
        import torch
        print(int(sum(list(torch.utils.data.DataLoader(range(150), num_workers=1)))))
    """
    job = under(elbowroom, "--nofile=100:4096", source)
    assert (job.returncode, job.stdout) == (0, f"{sum(range(150))}\n") and RAISED in job.stderr, job


def test_check_says_that_a_run_raises_it(elbowroom):
    def fix(limit):
        traps = json.loads(elbowroom("check", "--json", prefix=["prlimit", limit]).stdout)["traps"]
        return next(trap["fix"] for trap in traps if trap["text"].startswith("ulimit -n"))

    assert "elbowroom run raises it when the job needs more, up to 4,096" in fix("--nofile=256:4096")
    assert "elbowroom run" not in fix("--nofile=256")
