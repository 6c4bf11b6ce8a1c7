"""Logs as people have them, through the real command."""

import bz2
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
import tracemalloc
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elbowroom import explain
from elbowroom.diagnosis.logs import explain_files
from elbowroom.diagnosis.logs.prefilter import BLOCK_BYTES
from elbowroom.errors import UsageError

# Only the frame tells this from a full disk, so each form must keep the traceback together.
LOG = """starting
Traceback (most recent call last):
  File "train.py", line 4, in main
    queue = Queue()
  File "/env/multiprocessing/synchronize.py", line 57, in __init__
    sl = make(kind)
OSError: [Errno 28] No space left on device
"""
LINES = LOG.splitlines()
STEP = "INFO epoch 1 step {} loss 0.5 memory 123\n"


def each_line(form):
    return "".join(form(line) + "\n" for line in LINES).encode()


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": "code", **cell} for cell in cells], "nbformat": 4}, indent=1).encode()


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


FORMS = {
    "crlf": (LOG.replace("\n", "\r\n").encode(), 7),
    "cr": (LOG.replace("\n", "\r").encode(), 7),
    "utf-16": (LOG.encode("utf-16"), 7),
    "utf-16 without a mark": (LOG.encode("utf-16-be"), 7),
    "utf-32": (LOG.encode("utf-32"), 7),
    "utf-32 without a mark": (LOG.encode("utf-32-le"), 7),
    "utf-16 cut inside a letter": (LOG.encode("utf-16")[:-1], 7),
    "utf-16 with half a pair": (("\ud83d" + LOG).encode("utf-16", "surrogatepass"), 7),
    "utf-16 with colours and a bar": (("\x1b[32m" + "\u2588" * 40 + LOG).encode("utf-16-le"), 7),
    "gzip": (gzip.compress(LOG.encode()), 7),
    "unfinished gzip": (gzip.compress(LOG.encode())[:-6], 7),
    "gzip of utf-16": (gzip.compress(LOG.encode("utf-16")), 7),
    "bzip2": (bz2.compress(LOG.encode(), 1), 7),
    "xz": (lzma.compress(LOG.encode()), 7),
    "bad bytes": (b"\xff\xc3\x00" + LOG.encode().replace(b"starting", b"\x80\xfe"), 7),
    "hole at the start": (bytes(5000) + LOG.encode(), 7),
    "one NUL at the start": (bytes(1) + LOG.encode(), 7),
    "docker frame": (b"\x02" + len(LOG).to_bytes(7, "big") + LOG.encode(), 7),
    "one line": (" ".join(LOG.split()).encode(), 1),
    "ranks and times": (each_line(lambda line: f"2025-01-01T10:00:00Z [rank1]: {line}"), 7),
    "colours": (each_line(lambda line: "\x1b[31m" + line.replace("space", "\x1b[1mspace\x1b[0m")), 7),
    "progress bar": (LOG.replace("OSError", "\r 5%|# | 5/99 [00:01<00:09, 9it/s]OSError").encode(), 7),
    "docker json": (each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})), 7),
    "json record": (json.dumps({"message": "job failed", "exc_info": LOG, "level": "error"}).encode(), 1),
    "relayed": (each_line(lambda line: f"[2025-01-01 10:00:00] INFO - {line}"), 7),
    "escaped": (repr(LOG).encode(), 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_verdict(form):
    data, line = FORMS[form]
    verdict = explain(data)
    assert (verdict.cause, verdict.confidence) == ("shm", "certain")
    assert verdict.evidence[0].startswith(f"line {line}: ")


def test_lines_that_a_terminal_cut_inside_words_are_rejoined():
    log = LOG.replace("/env/", f"/{'e' * 60}/").replace("OSError", f"{'x' * 50} OSError")
    wrapped = "".join(line[at : at + 80] + "\n" for line in log.splitlines() for at in range(0, len(line), 80))
    verdict = explain(wrapped)
    assert "multiprocessing" not in wrapped
    assert (verdict.cause, verdict.evidence[0][:7]) == ("shm", "line 8:")


def test_a_notebook_is_judged_by_its_outputs_and_not_its_code():
    code = {"source": ["print('CUDA out of memory')"], "outputs": [{"output_type": "stream", "text": ["ok\n"]}]}
    assert explain(notebook(code)).cause == "none"
    verdict = explain(notebook(code, {"outputs": [{"output_type": "error", "traceback": LINES}]}))
    assert verdict.cause == "shm"
    assert verdict.evidence[0].startswith("cell 2, output line 7: ")


def test_a_notebook_that_is_large_or_cut_short_is_still_not_judged_by_its_code():
    picture = {"outputs": [{"output_type": "display_data", "data": {"image/png": "iVBOR/+9" * 1_200_000}}]}
    code = {"source": ["note = '''\n", "RuntimeError: CUDA out of memory\n"], "outputs": []}
    assert explain(notebook(picture, code)).cause == "none"
    assert explain(notebook(code)[:-9]).cause == "none"


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("shift", [*range(-200, -192), -20, 0])
def test_a_failure_is_found_anywhere_in_a_long_log(separator, shift):
    """The shifts cover each alignment, and the edge of a block falling in the traceback and in the message."""
    before = "".join(map(STEP.format, range(4000)))[: 4 * BLOCK_BYTES + shift] + "\n"
    error = LOG.replace("Traceback (most recent call last):", "failed")
    log = ("x" * (shift % 8) + before + error + "INFO waiting for peers\n" * 26_000).replace("\n", separator)
    verdict = explain(log)
    assert verdict.cause == "shm"
    assert verdict.evidence[0].startswith(f"line {log[: log.index('OSError')].count(chr(10)) + 1}: ")


def test_memory_does_not_grow_with_the_log(tmp_path):
    log = tmp_path / "big.log"
    log.write_bytes(b"step 1 loss 2.0 0.25 0.125 0.0625 " * 1_200_000 + LOG.encode())
    tracemalloc.start()
    try:
        assert explain_files([str(log)]).cause == "shm"
        assert tracemalloc.get_traced_memory()[1] < log.stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "piece",
    [" ", "cuda ", "1", "/a", '{"', "[", "\x1b]", "Killed ", ", line 1, in ", "%|", "it/s ", "Error: ", "\\", "100% /"],
)
def test_no_pattern_backtracks_without_end(piece):
    """A quadratic pattern would need hours for these, and pytest's timeout would end it."""
    filler = piece * (200_000 // len(piece))
    assert explain(f"{filler}\nOSError: [Errno 122] Disk quota exceeded {filler}").cause == "quota"


@given(st.lists(st.text() | st.sampled_from([*LINES, "\x1b[2J", "\x9b", "\u202e", "\n", "Killed", '{"log": 1}'])))
def test_any_text_gives_a_verdict_that_is_safe_to_print(pieces):
    verdict = explain("".join(pieces))
    assert all(text.isprintable() for text in [verdict.summary, *verdict.evidence, *verdict.lines()])


def test_explain_refuses_what_is_neither_text_nor_an_exception(tmp_path):
    with pytest.raises(UsageError, match="text or an exception"):
        explain(tmp_path)
    with pytest.raises(UsageError, match="not its name"):
        explain(__file__)


def test_control_codes_never_reach_the_terminal(elbowroom, tmp_path):
    (tmp_path / "a.log").write_text("OSError: [Errno 28] No space left on device: '/a\x1b]0;x\x07\x08\x9b/\x1bc/b'\n")
    printed = elbowroom("explain", "a.log").stdout
    assert "(disk, likely)" in printed
    assert printed.replace("\n", "").isprintable()


def test_standard_input(elbowroom, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(LOG.encode()))
    with subprocess.Popen(["cat", tmp_path / "a.gz"], stdout=subprocess.PIPE) as pipe:
        job = elbowroom("explain", "-", "--json", stdin=pipe.stdout)
    assert (job.returncode, json.loads(job.stdout)["cause"]) == (0, "shm")


@pytest.mark.parametrize("source", ["logs.zip", "-"])
def test_a_zip_archive_is_the_logs_in_it(elbowroom, tmp_path, source):
    others = {"job/a.out": "", "job/train.py": "# CUDA out of memory", "job/core": b"\x7fELF", "__MACOSX/._a.err": "x"}
    (tmp_path / "logs.zip").write_bytes(zipped({**others, "job/a.err.gz": gzip.compress(LOG.encode("utf-16"))}))
    with subprocess.Popen(["cat", tmp_path / "logs.zip"], stdout=subprocess.PIPE) as pipe:
        verdict = json.loads(elbowroom("explain", source, "--json", stdin=pipe.stdout).stdout)
    assert (verdict["cause"], verdict["confidence"]) == ("shm", "certain")
    assert verdict["evidence"][0].startswith("job/a.err.gz, line 7: ")


def test_several_files_are_one_job(elbowroom, tmp_path):
    (tmp_path / "empty.out").touch()
    (tmp_path / "job.err").write_text("step 1\nKilled\n")
    (tmp_path / "dmesg").write_text("[9.1] Out of memory: Killed process 41 (python)\n")
    verdict = elbowroom.verdict("empty.out", "job.err", "dmesg")
    assert (verdict["cause"], verdict["confidence"]) == ("memory", "certain")
    assert [quote.partition(":")[0] for quote in verdict["evidence"]] == ["dmesg, line 1", "job.err, line 2"]


def test_among_files_the_earlier_failure_is_the_cause(tmp_path):
    (tmp_path / "0").write_text("2025-01-01 10:00:09 ERROR OSError: [Errno 24] Too many open files\n")
    (tmp_path / "1").write_text("2025-01-01 10:00:01 ERROR OSError: [Errno 122] Disk quota exceeded\n")
    assert explain_files([str(tmp_path / "0"), str(tmp_path / "1")]).cause == "quota"


def test_no_shortage_is_a_success(elbowroom, tmp_path):
    (tmp_path / "a.log").write_text(STEP)
    job = elbowroom("explain", "a.log")
    assert (job.returncode, job.stderr) == (0, "")
    assert "No shortage" in job.stdout


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, ["a.log"], "neither a file nor a run"),
        (b"x", ["a.log", "b.log"], "cannot read b.log: No such file"),
        (None, ["."], "is a folder"),
        (None, [], "or give a log"),
        (None, ["-"], "standard input is empty"),
        (b" \n", ["a.log"], "a.log is empty"),
        (random.Random(0).randbytes(4000), ["a.log"], "it is binary"),
        (b"PK\x03\x04....", ["a.log"], "checkpoint"),
        (zipped({"model/data.pkl": b"x", "model/version": b"3"}), ["a.log"], "checkpoint"),
        (zipped({"train.py": "raise MemoryError"}), ["a.log"], "no log in it"),
        (zipped({"b.log": LOG * 9}).replace(b"b.log", b"b.log\xff\xff", 1), ["a.log"], "cannot read"),
        (b"\x1f\x8b not gzip", ["a.log"], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_clear_line(elbowroom, tmp_path, content, arguments, message):
    if content is not None:
        (tmp_path / "a.log").write_bytes(content)
    job = elbowroom("explain", *arguments)
    assert (job.returncode, job.stdout, job.stderr.count("\n")) == (1, "", 1)
    assert message in job.stderr


def test_it_needs_nothing_that_only_unix_has(tmp_path):
    (tmp_path / "a.log").write_text(LOG)
    blocked = "import sys; sys.modules.update(dict.fromkeys('fcntl resource pwd grp termios psutil ctypes'.split()))"
    command = [sys.executable, "-c", f"{blocked}; import elbowroom.__main__", "explain", tmp_path / "a.log"]
    assert "(shm, certain)" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
