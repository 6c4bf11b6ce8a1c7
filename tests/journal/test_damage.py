"""Real journals and mail, damaged in every field, give no traceback to anything that reads them."""

import contextlib
import copy
import io
import json
import os
import random
import socket
import zlib
from pathlib import Path

import pytest

from elbowroom.cli import main
from elbowroom.diagnosis.own_end import explain_own_end
from elbowroom.errors import ElbowroomError
from elbowroom.forecast.plans import make_plan
from elbowroom.journal import mail, runs
from elbowroom.journal.checking import DECLARED
from elbowroom.journal.reader import parse_line, read_journal
from elbowroom.report.charts import charts
from elbowroom.report.gauges import gauges, growers
from elbowroom.report.state import read_nodes
from elbowroom.report.timeline import moments
from elbowroom.supervisor.client import RunClient
from support.jobs import assert_as_declared, python

TESTS = Path(__file__).parents[1]
FIRST = TESTS / "samples" / "journal-format-1.jsonl"
SAMPLES = [FIRST, *sorted(TESTS.glob("samples/journals-1/*.jsonl")), TESTS / "forecast/recorded/lightning_top_1.jsonl"]
ROUNDS = int(os.environ.get("DAMAGE_ROUNDS", "1"))  # more of them for a long search

GONE = object()
NUMBERS = [0, -1, 1, 0.5, 1 << 31, 1 << 63, -(1 << 63), 10**400, 9e10, 1e308, float("nan"), float("inf")]
OTHERS = [GONE, None, True, "", "later", "a\0b", "\ud800", [], [None], {}, {"later": 1}]
COMMANDS = [
    ["status"],
    ["status", "--json"],
    ["status", "RUN"],
    ["explain"],
    ["explain", "RUN", "--json"],
    ["report", "RUN", "-o", os.devnull],
    ["plan", "RUN", "--saves", "100"],
    ["plan", "--duration", "2d", "--json"],
    ["restore", "RUN"],
]


def places(value, trail=()):
    """The way to every field and item in a value, however deep."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*trail, key)
        yield from places(child, (*trail, key))


def changed(value, trail, new):
    value = parent = copy.deepcopy(value)
    for key in trail[:-1]:
        parent = parent[key]
    if new is GONE:
        del parent[trail[-1]]
    else:
        parent[trail[-1]] = new
    return value


def damaged(lines, rng):
    """One to three lines have a flipped bit, a missing or replaced field, or a field from a later release."""
    lines, by_kind = list(lines), {}
    for index, line in enumerate(lines):
        by_kind.setdefault(json.loads(line)["k"], []).append(index)
    for kind in rng.sample(sorted(by_kind), rng.randint(1, 3)):
        index = rng.choice([by_kind[kind][-1], rng.choice(by_kind[kind])])
        record, how = json.loads(lines[index]), rng.random()
        trail = rng.choice(list(places(record)))
        if how < 0.2:
            flipped = bytearray(lines[index])
            flipped[rng.randrange(len(flipped))] ^= 1 << rng.randrange(8)
            lines[index] = bytes(flipped)
            continue
        if how < 0.3 and isinstance(trail[-1], str):
            trail = (*trail[:-1], "later")
        values = NUMBERS if how > 0.6 else OTHERS[1:] if how < 0.3 else OTHERS
        lines[index] = json.dumps(changed(record, trail, rng.choice(values))).encode() + b"\n"
    return lines


@pytest.fixture
def damages(home, tmp_path, monkeypatch):
    """`damages(sample, count)` puts one damaged copy after another in the home, as the run `RUN`."""
    monkeypatch.chdir(tmp_path)
    path = home / "runs" / "RUN" / "node-1.jsonl"
    path.parent.mkdir(parents=True)

    def each(sample, count):
        text = sample.read_text().replace("/data", str(tmp_path)).replace("node1", socket.gethostname())
        whole = text.encode().splitlines(keepends=True)
        unended = whole[: next(index for index, line in enumerate(whole) if b'"k":"exit"' in line)]
        for seed in range(count * ROUNDS):
            print("seed", seed)
            rng = random.Random(f"{sample.name} {seed}")
            path.write_bytes(b"".join(damaged(unended if seed % 3 == 2 else whole, rng)))
            yield path

    return each


def run_command(arguments):
    """In this process, so that a traceback fails the test."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        code = main(arguments)
    return code, output.getvalue(), errors.getvalue()


def test_the_samples_hold_every_kind():
    assert {record["k"] for sample in SAMPLES for record in read_journal(sample).records} == set(DECLARED)


@pytest.mark.parametrize("sample", sorted({*SAMPLES, *TESTS.glob("forecast/recorded/*")}), ids=lambda path: path.stem)
def test_what_was_released_reads_whole(sample):
    assert_as_declared(sample)
    assert not read_journal(sample).has_gaps


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_every_command_answers_or_says_why_not(sample, damages):
    for _ in damages(sample, 6):
        is_live = any(run.is_live for run in runs.list_runs())  # `room` would wait for its answer
        for command in COMMANDS if is_live else [*COMMANDS, ["room", "--keep", "1"]]:
            code, output, errors = run_command(command)
            assert code in (0, 1) and (output or errors.startswith("elbowroom: ")), command
            if "--json" in command and output:
                json.loads(output, parse_constant=pytest.fail)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_every_reader_takes_what_passes_the_check(sample, damages):
    for path in damages(sample, 100):
        assert set(RunClient([path]).starts) <= {path}
        with contextlib.suppress(ElbowroomError):  # a newer format, or too little for a plan
            journal = read_journal(path)
            assert explain_own_end(journal)[0].lines()
            (node,) = read_nodes([journal], journal.records[-1]["t"])
            gauges(node), growers(node)
            json.dumps([chart.figure for chart in charts(node, moments(node))], allow_nan=False)
            json.dumps(make_plan([journal], saves=100).to_dict(), allow_nan=False)


def sample_record(kind):
    return next(record for record in map(json.loads, FIRST.read_text().splitlines()) if record["k"] == kind)


def reread(record):
    return parse_line(json.dumps(record).encode())


def test_damage_costs_no_more_than_it_has_to():
    failure, start, end = map(sample_record, ("failure", "start", "exit"))
    assert reread(failure | {"later": 1}) == failure
    assert reread(changed(failure, ("room", "free_bytes"), float("nan"))) == failure | {"room": None}
    assert reread(start | {"command": 7}) == changed(start, ("command",), GONE)
    assert reread(failure | {"errno": "ENOSPB"}) is None
    assert reread(failure | {"k": "later"}) is None
    assert reread(end | {"code": "1"}) is None  # as None, it would say that the job ended well
    assert parse_line(b"[" * 100_000) is None


def test_saves_whose_times_run_backwards_still_give_a_plan():
    journal = read_journal(FIRST)
    journal.all("save")[0]["saved_at"] += 1e9
    assert make_plan([journal], saves=100).saves == 100


def test_a_run_whose_start_is_lost_opens_by_its_id(home):
    (folder := home / "runs" / "RUN").mkdir(parents=True)
    (folder / "node-1.jsonl").write_bytes(b"z" + FIRST.read_bytes()[1:])
    assert json.loads(run_command(["explain", "RUN", "--json"])[1])["cause"] == "disk"


def test_keep_deletes_nothing_of_an_attempt_whose_journal_lost_a_line(elbowroom, mounts):
    disk = mounts.tmpfs("7m")
    source = """
        import os, sys
        for step in sys.argv[1:]:
            with open(f"epoch_{step}.pth", "wb") as file:
                file.write(bytes(2_000_000))
        if step == "3":
            os.symlink(os.path.abspath("epoch_1.pth"), "../best")
    """

    def attempt(restarts, *steps):
        slurm = {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": restarts}
        return elbowroom("run", "--keep", "1", "--wait", "1s", "--", *python(source, *steps), cwd=disk, env=slurm)

    assert attempt(0, 1, 2, 3).returncode == 0
    path = elbowroom.journal().path
    assert elbowroom.journal().last("linked")
    path.write_text(path.read_text().replace('"links":', '"links"!'))
    assert "No space left" in attempt(1, 4).stderr
    assert (disk.parent / "best").stat().st_size == 2_000_000


def test_a_damaged_request_is_not_carried_out_in_part(tmp_path):
    request = {"type": "room", "spill": ["/archive"], "keep": 2}
    for trail in places(request):
        for value in (0, -1, 0.5, float("nan"), True, "a\0b", [None], {}):
            assert mail.read_request(mail.post(tmp_path, changed(request, trail, value))) == {}
    assert mail.read_request(mail.post(tmp_path, request | {"later": 1})) == request


def test_a_damaged_peer_reply_reads_as_no_answer(tmp_path):
    offer = {"step": [1], "spared": "it was read back", "paths": ["/data/model.1.pt"]}
    series = {"pattern": "/data/model.*.pt", "whole": [[1], [2]], "unfinished": [[3]], "offers": [offer]}
    census = {"devices": [5], "open": ["/data/log"], "shared": ["/data/db"], "series": [series]}
    journal = tmp_path / "node-1.jsonl"
    mail.write_reply(journal, {"census": census})
    assert mail.read_reply(journal) == {"census": census}
    for trail in places(census):
        for value in (0.5, True, {}, *([GONE] if isinstance(trail[-1], str) else [])):
            mail.write_reply(journal, {"census": changed(census, trail, value)})
            assert mail.read_reply(journal) == {"census": {}}
    for text in (b'{"v": 1, "answered": 5}', b"\xff", b"[]"):
        journal.with_suffix(".reply").write_bytes(b"%08x %s\n" % (zlib.crc32(text), text))
        assert mail.read_reply(journal) == {}


def test_restore_does_not_take_another_folder_for_a_damaged_shm_store(elbowroom, mounts, home, tmp_path):
    shm = mounts.shm("1m")
    (results := tmp_path / "results").mkdir()
    (results / "model.pt").write_text("weights")
    (folder := home / "runs" / "RUN").mkdir(parents=True)
    record = {"t": 1, "k": "shm_store", "path": str(results)}
    (folder / "node-1.jsonl").write_text(FIRST.read_text() + json.dumps(record) + "\n")
    elbowroom("restore", "RUN")
    assert (os.listdir(results), os.listdir(shm)) == (["model.pt"], [])
