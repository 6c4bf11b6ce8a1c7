"""Bad arguments fail as they do without the guard, and an error that passes does not end the lift."""

import pytest

from support.jobs import python
from support.segments import script

NULL_CALLS = """
    import ctypes, os, signal
    libc, status = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(256)
    link = os.open("/proc/self", os.O_PATH | os.O_NOFOLLOW)
    for name, *arguments in [
        ("truncate", None, 0), ("truncate64", None, 0), ("lstat", None, status), ("lstat", b"/dev/shm", None),
        ("fstatat", -100, None, status, 0), ("fstatat", link, None, status, 0x1000),
        ("statx", -100, None, 0, 0, status), ("statx", -100, b"/dev/shm", 0, 0, None),
        ("sigaction", signal.SIGBUS, None, None), ("sem_close", None),
        ("shm_open", None, 0, 0), ("shm_unlink", None), ("sem_open", None, 0), ("sem_unlink", None), ("readdir", None),
    ]:
        if not os.fork():
            os._exit(ctypes.get_errno() if hasattr(libc, name) and getattr(libc, name)(*arguments) < 0 else 0)
        print(name, os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
# The real command, in which every call of one function on /dev/shm fails while a file named `failing` exists.
FLAKY_SUPERVISOR = """
    import errno, os, runpy, sys
    name = sys.argv.pop(1)
    real = getattr(os, name)
    def flaky(path=".", *arguments, **keywords):
        if str(path).startswith("/dev/shm") and os.access("failing", os.F_OK):
            open("failed", "w").close()
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(path, *arguments, **keywords)
    setattr(os, name, flaky)
    runpy.run_module("elbowroom", run_name="__main__")
"""


def test_null_pointers_fail_as_in_bare_libc(elbowroom, mounts):
    mounts.shm("1m")
    bare = elbowroom.spawn(python(NULL_CALLS)).wait()
    assert "truncate 14\n" in bare.stdout and elbowroom("run", "--", *python(NULL_CALLS)).stdout == bare.stdout


@pytest.mark.parametrize("call", ["statvfs", "readlink", "scandir"])
def test_an_error_that_passes_loses_no_file(elbowroom, mounts, tmp_path, call):
    shm = mounts.shm("1m")
    source = """
        open("failing", "w").close()
        open("/dev/shm/a", "wb", 0).write(b"a" * (2 << 20))
        os.rename("/dev/shm/a", "/dev/shm/b")
        time.sleep(2.5)  # two sweeps
        os.unlink("failing")
        open("/dev/shm/c", "wb", 0).write(b"c" * (2 << 20))
    """
    job = elbowroom.spawn(python(FLAKY_SUPERVISOR, call, "run", "--", *script(source))).wait()
    assert job.returncode == 0 and (tmp_path / "failed").exists(), job
    kept = {path.name: path.read_bytes() for path in shm.iterdir()}
    assert kept == {"b": b"a" * (2 << 20), "c": b"c" * (2 << 20)}


@pytest.mark.parametrize("call", ["stat", "statvfs"])
def test_an_error_at_the_start_does_not_switch_the_lift_off(elbowroom, mounts, tmp_path, call):
    mounts.shm("1m")
    (tmp_path / "failing").touch()
    source = "os.unlink('failing'); time.sleep(2); make('/a'); shm_unlink('/a')"
    job = elbowroom.spawn(python(FLAKY_SUPERVISOR, call, "run", "--", *script(source))).wait()
    assert job.returncode == 0 and (tmp_path / "failed").exists(), job
