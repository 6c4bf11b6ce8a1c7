import json
import os
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elbowroom.diagnosis.runs import explain_run
from elbowroom.errors import ElbowroomError
from elbowroom.journal import runs
from elbowroom.journal.reader import read_journal
from elbowroom.journal.secrets import redact_command
from elbowroom.journal.writer import JournalWriter
from elbowroom.supervisor.core.files import TRACKED_FILES
from support.jobs import python

SAMPLE = Path(__file__).parents[1] / "samples" / "journal-format-1.jsonl"


def test_format_1_still_opens():
    verdict = explain_run([read_journal(SAMPLE)], live=False)
    assert (verdict.cause, verdict.pattern, verdict.path) == ("disk", "checkpoints", "/mnt/exp/model.4.pt")
    assert "newest whole checkpoint: exp/model.3.pt" in verdict.evidence


@pytest.mark.slow
def test_a_journal_cut_at_any_byte_reads_up_to_the_cut(tmp_path):
    whole, records = SAMPLE.read_bytes(), read_journal(SAMPLE).records
    for length in range(len(whole)):
        (tmp_path / "cut").write_bytes(whole[:length])
        journal = read_journal(tmp_path / "cut")
        assert journal.records == records[: whole.count(b"\n", 0, length + 1)]
        if whole[length : length + 1] == b"\n":
            assert explain_run([journal], live=False).cause in ("none", "disk")


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "new").write_text('{"t": 1, "k": "start", "format": 99}\n')
    with pytest.raises(ElbowroomError, match="newer elbowroom"):
        read_journal(tmp_path / "new")


def test_thirty_days_of_everything_at_once_stay_under_20_mb():
    now = [0.0]
    writer = JournalWriter("run", "node.jsonl", clock=lambda: now[0])
    kinds = "disk memory save files processes shm notice failure checkpoint progress hold resume loader drop".split()  # noqa: SIM905
    sample = {name: value for name, value in read_journal(SAMPLE).last("disk").items() if name not in ("t", "k")}
    for now[0] in range(0, 30 * 86400, 900):
        for kind in kinds:
            writer.write(kind, sample | {"text": "x" * 3000})
    writer.write("exit", {"code": 0, "signal": None}, essential=True)
    writer.close()
    journal = read_journal(writer.path)
    assert writer.path.stat().st_size < 20e6 and journal.exit
    assert journal.last("disk")["t"] > 29.9 * 86400


def test_a_run_does_not_load_the_declarations(elbowroom):
    imports = elbowroom("run", "--", "true", env={"PYTHONPROFILEIMPORTTIME": 1}).stderr
    assert "elbowroom.journal.writer" in imports and "elbowroom.journal.records" not in imports


def test_records_are_private_and_hold_no_secrets(elbowroom, home):
    command = ["sh", "-c", "exit 0", "--hf-token", "hunter2", "https://me:hunter2@example.org/x"]
    elbowroom("run", "--on-full", "clean --password hunter2", "--", *command, env={"SOME_VARIABLE": "hunter2"})
    path = elbowroom.journal().path
    assert "hunter2" not in path.read_text() and "example.org" in path.read_text()
    assert [place.stat().st_mode & 0o077 for place in (path, path.parent, home / "runs")] == [0, 0, 0]


@pytest.mark.parametrize(
    "command",
    [
        ["--api-key", "SECRET"],
        ["--api_key=SECRET with spaces"],
        ["--hub_token", "SECRET"],
        ["--wandbApiKey", "SECRET"],
        ["env", "AWS_SECRET_ACCESS_KEY=SECRET", "x"],
        ["+logger.password=SECRET"],
        ["curl", "-H", "Authorization: Bearer SECRET"],
        ["curl", "-u", "me:SECRET"],
        ["wandb", "login", "SECRET"],
        ["postgres://me:SECRET@host/db"],
        ["https://host/f?a=1&X-Amz-Signature=SECRET"],
        ["sh", "-c", "export HF_TOKEN='SECRET'; train --password SECRET"],
        ["--config", '{"token": "SECRET"}'],
        ["hf_" + "SECRET" * 5],
    ],
    ids=json.dumps,
)
def test_secrets_are_hidden(command):
    assert "SECRET" not in " ".join(redact_command(command)).replace("AWS_SECRET", "")


def test_ordinary_arguments_are_kept():
    command = ["python", "-u", "train.py", "--tokenizer", "gpt2", "--max_tokens=512", "--author", "me", "--path", "a/b"]
    assert redact_command(command) == command


@given(st.lists(st.text()))
def test_redacting_keeps_the_number_of_arguments(command):
    assert len(redact_command(command)) == len(command)


def test_old_runs_are_pruned_and_live_ones_are_not(elbowroom, home):
    elbowroom("run", "--name", "old", "--", "true")
    elbowroom("run", "--name", "recent", "--", "true")
    elbowroom.start("run", "--name", "live", "--", "sh", "-c", "echo ready; sleep 60").expect("ready")
    long_ago = time.time() - (runs.KEPT_DAYS + 1) * 86400
    old = runs.find_run("old").folder
    (old / f"disk{runs.NOTIFIED}").touch()
    for run in map(runs.find_run, ("old", "live")):
        for path in (run.folder, *run.folder.iterdir()):
            os.utime(path, (long_ago, long_ago))
    elbowroom("run", "--name", "new", "--", "true")
    assert [run.name for run in runs.list_runs()] == ["recent", "live", "new"]
    assert not old.exists()


@pytest.mark.slow
def test_many_small_files_do_not_grow_the_supervisor_without_bound(elbowroom, mounts):
    source = f"""
        import os, time
        def supervisor_kb():
            return int(open(f"/proc/{{os.getppid()}}/status").read().split("VmHWM:")[1].split()[0])
        for n in range({TRACKED_FILES * 8}):
            os.close(os.open(f"f{{n}}", os.O_WRONLY | os.O_CREAT))
            if n % 2000 == 0:
                time.sleep(0.1)
        time.sleep(1)
        print(supervisor_kb())
    """
    job = elbowroom("run", "--", *python(source), cwd=mounts.tmpfs("1m", inodes="1m"))
    assert int(job.stdout) < 85_000  # following them all by name would take over 100 MB
    assert elbowroom.journal().last("disk")["run_files"] > TRACKED_FILES
    assert elbowroom.journal().path.stat().st_size < 500_000
