"""`run` as the first process of a real container."""

import json
import os
import signal

import pytest

from support.containers import SECCOMP, Container
from support.cramped import fill
from support.holding import DIGEST, HELD, rescue, write_megabytes, writer
from support.jobs import ELBOWROOM, python
from support.moving import FORCED, PRELUDE
from support.segments import LIFTED, script
from support.spilling import is_whole, job

RUN = [*ELBOWROOM, "run"]
NOBODY_KNOWN = 4321


@pytest.fixture
def container(mounts, needs):
    needs("runc")
    if not SECCOMP.exists() or os.geteuid():
        pytest.skip("needs root, and the seccomp profile of golang-github-containers-common")
    return lambda **options: Container(mounts, **options)


def test_the_defaults_are_in_force_and_a_full_layer_is_held(elbowroom, container):
    box = container()
    filler = fill(box.root / "out", leave=2 << 20)
    look = 'grep -E "^(Seccomp|CapEff):" /proc/self/status; echo $PPID; exec "$@"'
    run = rescue(elbowroom.spawn(box.command(*RUN, "--", "sh", "-c", look, "sh", *writer("mapped", "/out"))), filler)
    assert run.stdout == f"CapEff:\t00000000a80425fb\nSeccomp:\t2\n1\n{DIGEST}", run


def test_more_than_64_mb_of_shared_memory(elbowroom, container):
    box, source = container(), script("assert make('/a', 80 << 20)[-1:] == b'x'; shm_unlink('/a')")
    assert elbowroom.spawn(box.command("sh", "-c", '"$@"; exit $?', "sh", *source)).wait().returncode == 128 + 7
    run = elbowroom.spawn(box.command(*RUN, "--", *source)).wait()
    assert run.returncode == 0 and LIFTED in run.stderr and "--shm-size" in run.stderr, run


def test_memory_is_moved_under_dockers_defaults(elbowroom, container, mounts):
    source = PRELUDE + "start = filled(8 * MIB); await_move(start + 4 * MIB)\n"
    source += "assert call(libc.syscall, MADVISE, start, 8 * MIB, 4) == 0 and holds(start, 8 * MIB, 0)"
    volume = mounts.ext4("100m")
    volume.chmod(0o777)
    moving = [*FORCED, "run", "--overflow", "/volume", "--", *python(source)]
    run = elbowroom.spawn(container().command(*moving, user=NOBODY_KNOWN, volume=volume)).wait()
    assert run.returncode == 0 and "go to disk" in run.stderr, run


def test_the_layer_spills_to_a_volume(elbowroom, container, mounts):
    box, volume = container(layer="8m"), mounts.ext4("32m")
    run = elbowroom.spawn(box.command(*RUN, "--spill", "/volume", *job("saves(range(5))"), volume=volume)).wait()
    assert run.returncode == 0 and "moved model.0.pth" in run.stderr, run
    for n in range(5):
        path = box.root / f"out/model.{n}.pth"
        assert is_whole(volume / path.readlink().relative_to("/volume") if path.is_symlink() else path, n)


def test_docker_stop_reaches_the_job(elbowroom, container):
    run = elbowroom.spawn(container().command(*RUN, "--", "sh", "-c", "echo ready; exec sleep 600")).expect("ready")
    os.kill(run.pid, signal.SIGTERM)  # runc passes it to the first process
    assert run.wait().returncode == 128 + signal.SIGTERM


def test_a_user_with_no_passwd_entry_and_no_home(elbowroom, container, mounts):
    box, volume = container(), mounts.tmpfs("4m")
    filler, homeless = fill(volume, leave=1 << 20), ["env", "-u", "HOME", *ELBOWROOM]
    command = box.command(*homeless, "run", "--", *write_megabytes("/volume/a"), user=NOBODY_KNOWN, volume=volume)
    run = rescue(elbowroom.spawn(command), filler)
    assert "nowhere to write" not in run.stderr and os.listdir(box.root / "out") == []
    later = " && ".join(f'"$@" {words}' for words in ("status >&2", "explain >&2", "check >&2; true", "status --json"))
    status = elbowroom.spawn(box.command("sh", "-c", later, "sh", *homeless, user=NOBODY_KNOWN)).wait()
    assert status.returncode == 0 and "Traceback" not in status.stderr, status
    assert "/volume/a" in json.dumps(json.loads(status.stdout))


def test_with_nowhere_to_write_records_it_says_so_and_suggests_no_command(elbowroom, container, mounts):
    volume = mounts.tmpfs("4m")
    filler = fill(volume, leave=1 << 20)
    options = {"user": NOBODY_KNOWN, "volume": volume, "read_only": True}
    run = rescue(elbowroom.spawn(container().command(*RUN, "--", *write_megabytes("/volume/a"), **options)), filler)
    assert run.stderr.count("nowhere to write this run's records") == 1 and HELD in run.stderr
    assert "elbowroom room" not in run.stderr and "or:" not in run.stderr, run


def test_a_fuse_overlayfs_root_is_short_lived(elbowroom, container, needs):
    needs("fuse-overlayfs")
    source = """
        from elbowroom.limits.mounts import mount_of, read_mounts
        from elbowroom.limits.platform import detect_platform, short_lived
        mount = mount_of("/out", read_mounts())
        print(mount.fstype, short_lived("/out", mount, detect_platform()))
    """
    run = elbowroom.spawn(container(driver="fuse.fuse-overlayfs").command(*python(source))).wait()
    assert run.stdout.startswith("fuse") and "the container's own layer" in run.stdout, run
