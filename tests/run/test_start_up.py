"""What a run must not do before its job starts, since every job would wait for it."""

import os
import subprocess
import sys

import pytest

from elbowroom.supervisor.core.processes import ProcessTree
from support.jobs import python

SLOW_TO_IMPORT = {
    *("argparse", "dataclasses", "inspect", "logging", "platformdirs", "psutil", "rich", "shutil", "subprocess"),
    *("elbowroom.journal.records", "elbowroom.protocol.messages"),
}


def test_a_plain_run_imports_nothing_slow(tmp_path):
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    command = [sys.executable, "-X", "importtime", "-m", "elbowroom", "run", "--", "true"]
    job = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in job.stderr.splitlines()}
    assert "elbowroom.supervisor.service" in imported and not imported & SLOW_TO_IMPORT


@pytest.mark.parametrize(
    ("state", "expected"), [("", ".local/state"), ("relative", ".local/state"), ("{}/state", "state")]
)
def test_the_default_home_is_the_users_state_folder(tmp_path, state, expected):
    environment = {"HOME": str(tmp_path), "XDG_STATE_HOME": state.format(tmp_path)}
    command = python("from elbowroom.journal.runs import home; print(home())")
    assert subprocess.check_output(command, env=environment, text=True).strip() == f"{tmp_path}/{expected}/elbowroom"


def test_children_count_whether_they_began_before_the_tree_or_after():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as earlier:
        tree = ProcessTree(os.getpid())
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as later:
            assert {earlier.pid, later.pid} <= set(tree.pids()) and os.getppid() not in tree.pids()
        assert later.pid not in tree.pids()
