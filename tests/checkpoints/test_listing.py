"""`elbowroom checkpoints`, and `explain` on a folder or a save."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from elbowroom.units import format_size
from support.cramped import fill
from support.jobs import ELBOWROOM
from support.saves import aged, died_in_optimizer, make, orbax_save, torch_file, trainer_saves


def states(elbowroom, *arguments):
    listing = json.loads(elbowroom("checkpoints", *arguments, "--json").stdout)
    return {os.path.basename(save["path"]): save["state"] for series in listing["series"] for save in series["saves"]}


def test_the_morning_after_a_full_disk(elbowroom, mounts, tmp_path):
    out = trainer_saves(mounts.tmpfs("4m", at=tmp_path / "my out"), [5, 10, 15], best=10)
    died_in_optimizer(out, 20)
    make(out / "final", "model.safetensors")
    fill(out)
    lines = [" ".join(line.split()) for line in elbowroom("checkpoints", "my out").stdout.splitlines()]
    assert lines[0].startswith("my out/checkpoint-* Hugging Face Trainer") and "(0 B of 4.2 MB free)" in lines[0]
    assert [line.partition("B ")[2] for line in lines[1:5]] == [
        "whole",
        "whole, best",
        "whole, newest",
        "BROKEN: optimizer.pt is cut short, trainer_state.json is missing",
    ]
    assert any(line.startswith("my out/filler") for line in lines)
    assert lines[-2] == "resume from my out/checkpoint-15; the Trainer would pick checkpoint-20 and fail"
    assert elbowroom("checkpoints", "my out/", "--latest").stdout == "my out/checkpoint-15\n"
    verdict = elbowroom.verdict("my out")
    assert (verdict["cause"], verdict["pattern"], verdict["path"]) == ("disk", "checkpoints", f"{out}/checkpoint-20")
    verdict = elbowroom.verdict("my out/checkpoint-20/optimizer.pt")
    assert verdict["cause"] == "truncated-file" and "my out/checkpoint-15" in verdict["fixes"][0]
    assert elbowroom.verdict("my out/checkpoint-20/model.safetensors")["cause"] == "none"

    command, _, promise = lines[-1].removeprefix("make room: elbowroom ").partition(" (")
    size = format_size((out / "checkpoint-5" / "optimizer.pt").stat().st_size)
    assert promise == f"frees {size}, keeps every model)"
    assert f"freed {size}" in elbowroom(*shlex.split(command), "--yes").stdout
    assert list(states(elbowroom, out).values()) == ["thinned", "whole", "whole", "broken", "whole"]


def test_latest_is_never_thinned_broken_or_an_export(elbowroom, tmp_path):
    out = trainer_saves(tmp_path / "out", [5, 10])
    (out / "checkpoint-10" / "optimizer.pt").unlink()
    make(out, "model.safetensors", "checkpoint-15/config.json")
    assert states(elbowroom, out)["checkpoint-15"] == "broken"
    assert elbowroom("checkpoints", "--latest").stdout == "out/checkpoint-5\n"
    (out / "checkpoint-5" / "optimizer.pt").unlink()
    job = elbowroom("checkpoints", "--latest")
    assert (job.returncode, job.stdout) == (1, "")


def test_plain_numbered_files(elbowroom, tmp_path):
    for epoch in (1, 2, 3):
        aged(torch_file(tmp_path / "out" / f"model_epoch{epoch}.pt"), epoch)
        aged(torch_file(tmp_path / "out" / f"optimizer_epoch{epoch}.pt"), epoch)
    (tmp_path / "out" / "optimizer_epoch3.pt").unlink()
    torch_file(tmp_path / "out" / "best.pt")
    assert elbowroom("checkpoints", "out", "--latest").stdout == "out/model_epoch2.pt\n"
    with open(tmp_path / "out" / "optimizer_epoch2.pt", "r+b") as file:
        file.seek(30_000)
        file.write(b"flipped")
    assert elbowroom("checkpoints", "out", "--latest", "--verify").stdout == "out/model_epoch1.pt\n"


def test_the_previous_bytes_of_an_overwrite_are_offered(elbowroom, tmp_path):
    torch_file(tmp_path / "out" / ".last.pt.elbowroom-previous")
    os.truncate(torch_file(tmp_path / "out" / "last.pt"), 5000)
    assert elbowroom("checkpoints", "out", "--latest").returncode == 1
    assert ".last.pt.elbowroom-previous" in elbowroom.verdict("out/last.pt")["fixes"][0]
    (command,) = (line for line in elbowroom("checkpoints", "out").stdout.splitlines() if " mv " in line)
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert elbowroom("checkpoints", "out", "--latest").stdout == "out/last.pt\n"


def test_a_half_overwritten_file_that_has_no_end_to_check_is_not_offered(elbowroom, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "last.msgpack").write_bytes(b"x" * 5000)
    assert elbowroom("checkpoints", "out", "--latest").stdout == "out/last.msgpack\n"
    (out / ".last.msgpack.elbowroom-previous").write_bytes(b"x" * 9000)
    assert elbowroom("checkpoints", "out", "--latest").returncode == 1


def test_a_piece_that_shares_its_number_with_the_save_is_not_missing(elbowroom, tmp_path):
    pieces = ["model.safetensors", "random_states_0.pkl", "custom_checkpoint_0.pkl", "custom_checkpoint_1.pkl"]
    for step in range(3):
        aged(make(tmp_path / "out" / f"checkpoint_{step}", "optimizer.bin", *pieces), step)
    assert list(states(elbowroom, "out").values()) == ["whole"] * 3


def test_an_unfinished_orbax_save_is_listed(elbowroom, tmp_path):
    for name in ("1", "2", "3.orbax-checkpoint-tmp"):
        orbax_save(tmp_path / "out" / name, default=("w", 1000))
    assert states(elbowroom, "out") == {"1": "whole", "2": "whole", "3.orbax-checkpoint-tmp": "broken"}


def test_odd_names_are_text_on_the_screen_and_bytes_for_a_script(elbowroom, tmp_path):
    out = trainer_saves(tmp_path / "out" / os.fsdecode(b"[red]\x1b[2J\xff"), [5]).parent
    (out / "loop").symlink_to(out / "loop")
    os.mkfifo(out / "model_3.pt")
    assert "[red]\\x1b[2J\\xff/checkpoint-5" in elbowroom("checkpoints", "out").stdout
    latest = subprocess.run([*ELBOWROOM, "checkpoints", out, "--latest"], capture_output=True).stdout
    assert os.path.isdir(latest.removesuffix(b"\n"))


def test_it_needs_neither_linux_nor_torch(tmp_path):
    source = (
        "import sys, psutil, platformdirs; sys.platform = 'darwin'; sys.modules['torch'] = None; "
        "import elbowroom.__main__"
    )
    command = [sys.executable, "-c", source, "checkpoints", trainer_saves(tmp_path, [5, 10])]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.endswith(f"resume from {tmp_path}/checkpoint-10\n")


@pytest.mark.parametrize(("folder", "words"), [("absent", "No such"), ("file", "not a folder"), ("", "empty")])
def test_bad_input(elbowroom, tmp_path, folder, words):
    (tmp_path / "file").touch()
    job = elbowroom("checkpoints", folder)
    assert job.returncode and words in job.stderr and job.stderr.count("\n") == 1
