import os

import pytest

# A user namespace in which no further ones may be made, as under Docker's default profile.
NO_NAMESPACES = ["unshare", "-Ur", "sh", "-c", 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"', "sh"]


def assert_dies_then_survives(job):
    died, survived = job.stdout.split("== 3.")
    assert job.returncode == 0 and "No space left on device" in died, job
    assert "the job is waiting, not dead" in survived and "The job survived" in survived


def test_on_a_real_filesystem_without_root(elbowroom, stranger):
    job = elbowroom("demo", prefix=stranger.prefix, cwd="/")
    assert_dies_then_survives(job)
    assert "no limit can be set here" in job.stdout
    assert "injected" not in job.stdout and not list(stranger.home.iterdir())


@pytest.mark.usefixtures("mounts")
def test_where_user_namespaces_are_forbidden(elbowroom):
    job = elbowroom("demo", prefix=NO_NAMESPACES)
    assert_dies_then_survives(job)
    assert "the error is injected" in job.stdout


def test_a_user_with_a_cgroup_of_their_own_sees_the_memory_limit_too(elbowroom, stranger, memory_cap):
    own = memory_cap("2g")
    os.chown(own.path, stranger.uid, stranger.uid)
    job = elbowroom("demo", prefix=[*own.prefix, *stranger.prefix], cwd="/")
    died, survived = job.stdout.partition("== 5.")[2].split("== 6.")
    assert job.returncode == 0 and "Killed" in died, job
    assert "go to disk" in survived and "The job survived" in survived
    assert not list(own.path.glob("elbowroom-*"))
