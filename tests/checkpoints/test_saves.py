"""What a real supervisor records about a real job's saves."""

import os
import signal

import pytest

from support.jobs import python, wait_until

PRELUDE = """
import os, signal, sys, time, zipfile
def save(path, size=1_000_000):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(bytes(size))
    time.sleep(0.02)
def pause():
    print("paused", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)
    os.remove("go")
"""


def job(source, *arguments):
    return python(PRELUDE + source, *arguments)


def newest(elbowroom):
    record = elbowroom.journal().last("checkpoint")
    return record and record["path"] and os.path.basename(record["path"])


def test_each_save_is_recorded_once_and_data_files_are_not(elbowroom, tmp_path):
    source = "for n in range(1, 5): save(f'out/model.{n}.pth'); save(f'out/predictions_{n}.csv'); save(f'emb_{n}.pt')"
    assert elbowroom("run", "--", *job(source)).returncode == 0
    saves = elbowroom.journal().all("save")
    assert [(save["number"], save["step"], save["bytes"]) for save in saves] == [(n, [n], 10**6) for n in range(1, 5)]
    assert {save["series"] for save in saves} == {f"{tmp_path}/out/model.*.pth"}
    assert newest(elbowroom) == "model.4.pth"


def test_a_save_whose_write_failed_is_never_the_checkpoint(elbowroom, mounts):
    disk = mounts.tmpfs("3500k")
    failed = elbowroom("run", "--wait", "0", "--", *job("for n in range(9): save(f'{sys.argv[1]}/ckpt_{n}.pt')", disk))
    assert failed.returncode == 1
    assert newest(elbowroom) == "ckpt_2.pt"
    assert not any(r["path"] and r["path"].endswith("ckpt_3.pt") for r in elbowroom.journal().all("checkpoint"))


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), signal.SIGKILL)", "raise KeyboardInterrupt", "1 / 0"])
@pytest.mark.parametrize(
    ("names", "expected"),
    [(["step_1.pt", "step_2.pt", "step_3.pt"], "step_2.pt"), (["step_1.pt"], None), (["last.ckpt", "last.ckpt"], None)],
    ids=["series", "first", "overwritten"],
)
def test_a_save_cut_off_by_the_jobs_death_is_never_the_checkpoint(elbowroom, death, names, expected):
    source = f"""
for name in sys.argv[1:-1]:
    save(name)
with open(sys.argv[-1], "wb", buffering=0) as file:
    file.write(bytes(995_000))
    {death}
"""
    assert elbowroom("run", "--", *job(source, *names)).returncode != 0
    assert newest(elbowroom) == expected


def test_a_whole_first_save_is_named_after_a_crash(elbowroom):
    elbowroom("run", "--", *job("with zipfile.ZipFile('best_model.pth', 'w') as file: file.writestr('w', 'x')\n1 / 0"))
    assert newest(elbowroom) == "best_model.pth"


def test_the_journal_stops_naming_a_file_while_it_is_overwritten(elbowroom, tmp_path):
    source = (
        "save('last.ckpt'); pause()\nwith open('last.ckpt', 'wb') as file: pause(); file.write(bytes(10**6))\npause()"
    )
    running = elbowroom.start("run", "--", *job(source))
    for count, expected in enumerate(["last.ckpt", None, "last.ckpt"], 1):
        running.expect("paused", count)
        wait_until(lambda expected=expected: newest(elbowroom) == expected)
        (tmp_path / "go").touch()
    running.wait()
    assert [save["number"] for save in elbowroom.journal().all("save")] == [1, 2]


def test_an_overwrite_that_dies_late_is_not_the_checkpoint(elbowroom, tmp_path):
    source = """
save("last.ckpt"); pause()
file = open("last.ckpt", "wb", 0); file.write(bytes(999_000)); print(os.getpid()); pause()
"""
    running = elbowroom.start("run", "--", *job(source)).expect("paused")
    wait_until(lambda: newest(elbowroom))
    (tmp_path / "go").touch()
    os.kill(int(running.expect("paused", 2).stdout.split()[1]), signal.SIGKILL)
    running.wait()
    assert newest(elbowroom) is None


@pytest.mark.parametrize(
    ("order", "kinds"),
    [("save(new); os.remove(old)", ["save", "drop"]), ("os.remove(old); save(new)", ["drop", "save"])],
)
def test_rotation_is_recorded_in_its_order(elbowroom, tmp_path, order, kinds):
    source = f"old, new = 'epoch_1.pt', 'epoch_2.pt'; save(old); pause(); {order}; pause()"
    running = elbowroom.start("run", "--", *job(source)).expect("paused")
    wait_until(lambda: newest(elbowroom))
    (tmp_path / "go").touch()
    running.expect("paused", 2)  # the save of a writer that is ending is in doubt, and so is recorded later
    wait_until(lambda: newest(elbowroom) == "epoch_2.pt")
    (tmp_path / "go").touch()
    running.wait()
    journal = elbowroom.journal()
    assert [record["k"] for record in journal.records if record["k"] in kinds] == ["save", *kinds]
    assert (journal.last("drop")["by"], newest(elbowroom)) == ("job", "epoch_2.pt")


def test_saves_by_short_lived_programs_count(elbowroom):
    script = "for n in 1 2 3; do dd if=/dev/zero of=epoch_$n.pt bs=1k count=99 2>/dev/null; done"
    elbowroom("run", "--", "sh", "-c", script)
    assert (len(elbowroom.journal().all("save")), newest(elbowroom)) == (3, "epoch_3.pt")


def test_looking_into_saves_neither_breaks_the_jobs_lease_nor_touches_access_times(elbowroom, tmp_path):
    source = """
import fcntl
for step in (1, 2, 3):
    save(f"step_{step}.pt")
    os.utime(f"step_{step}.pt", (1, time.time()))
    if step == 2:
        fd = os.open("step_2.pt", os.O_RDONLY)
        while True:
            try:
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                break
            except BlockingIOError:
                time.sleep(0.01)
pause()
"""
    running = elbowroom.start("run", "--", *job(source)).expect("paused")
    wait_until(lambda: newest(elbowroom) == "step_3.pt")
    assert elbowroom("checkpoints").returncode == 0
    (tmp_path / "go").touch()
    assert running.wait().returncode == 0 and (tmp_path / "step_1.pt").stat().st_atime == 1
