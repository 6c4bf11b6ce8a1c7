"""Real small filesystems and memory caps. Everything is mounted in a namespace private to the test process."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from elbowroom.journal import runs
from support import cramped
from support.jobs import Elbowroom
from support.users import Stranger

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

NO_MOUNTS = pytest.StashKey()


def pytest_configure(config):
    config.stash[NO_MOUNTS] = cramped.enter_private_namespace()
    stop_passing_on_ignored_signals()


def stop_passing_on_ignored_signals():
    """A background shell or nohup ignores these, and every job would inherit that. A handler is reset by exec."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick subset: the tests that are marked so, and all that are not slow and do not start the command."""
    for item in items:
        if "elbowroom" not in item.fixturenames and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.quick)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure, unless its reason has the text of TESTS_MAY_SKIP."""
    report = yield
    allowed = os.environ.get("TESTS_MAY_SKIP")
    is_allowed = allowed and allowed in str(report.longrepr)
    if report.skipped and os.environ.get("CI") == "true" and not is_allowed:
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure in CI: {report.longrepr}"
    return report


def pytest_unconfigure(config):
    """The last lines say how to run what was skipped."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if not reporter or not reporter.stats.get("skipped"):
        return
    reporter.write_line("The skipped tests need more packages, root or cgroup v1; add -rs to see which.")
    reporter.write_line("To install the packages: sudo scripts/install-test-packages")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A fresh ELBOWROOM_HOME, and none of the developer's own settings."""
    for name in list(os.environ):
        if name.startswith(("ELBOWROOM_", "SLURM_")):
            monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("ELBOWROOM_HOME", str(folder))
    yield folder
    # A later session's home may have the same path, and would find what overflowed from this one.
    if Path(os.environ.get("ELBOWROOM_HOME", "/")).is_relative_to(tmp_path_factory.getbasetemp()):
        for spare in runs.homes()[1:]:
            shutil.rmtree(spare, ignore_errors=True)


@pytest.fixture
def mounts(request, tmp_path):
    """`mounts.tmpfs("8m")`, `mounts.ext4("32m")`, `mounts.xfs()` and `mounts.shm("64m")` return the mount point."""
    if reason := request.config.stash[NO_MOUNTS]:
        pytest.skip(reason)
    made = cramped.Mounts(tmp_path, unavailable=pytest.skip)
    yield made
    made.close()


@pytest.fixture
def memory_cap():
    """`memory_cap("600m")` makes a child cgroup; pass its `.prefix` to `elbowroom.start`."""
    caps = []

    def make(size):
        try:
            caps.append(cramped.MemoryCap(size))
        except OSError as error:
            pytest.skip(f"cannot make a child memory cgroup: {error}")
        return caps[-1]

    yield make
    for cap in caps:
        cap.close()


@pytest.fixture
def elbowroom(tmp_path):
    """Runs the real command; see `support.jobs.Elbowroom`."""
    runner = Elbowroom(tmp_path)
    yield runner
    runner.close()


@pytest.fixture
def needs():
    """`needs("tar")` skips the test where a program is missing."""

    def check(program):
        if subprocess.run(["sh", "-c", 'command -v "$1"', "sh", program], capture_output=True).returncode:
            pytest.skip(f"{program} is not installed")

    return check


@pytest.fixture
def stranger(mounts):
    """An ordinary user; pass `.prefix` to `elbowroom.start`."""
    if "4294967295" not in Path("/proc/self/uid_map").read_text() or os.geteuid():
        pytest.skip("becoming another user needs root")
    return Stranger(mounts)
