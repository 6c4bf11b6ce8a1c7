"""Nodes that share an output folder, and `room` from another node. FUSE stands in for NFS: it has no leases."""

import json
import re
import sys
from pathlib import Path

import pytest

from cluster.nodes import waiting_job
from elbowroom.journal import mail
from elbowroom.journal.runs import find_run
from support.cramped import fill
from support.jobs import python, wait_until

HELD = "the job is waiting, not dead"
FOLDERS, FILES = "out/step_{step}/rank{rank}.pt", "out/model_step{step}_rank{rank}.pt"
DEEPSPEED_FILES = ("mp_rank_0{rank}_model_states.pt", "zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


class Rank:
    def __init__(self, elbowroom, prefix, rank, pattern, options):
        self._orders = elbowroom.folder / f"orders{rank}"
        self._orders.touch()
        command = [sys.executable, Path(__file__).with_name("shards.py"), pattern, self._orders]
        environment = {"RANK": rank, "WORLD_SIZE": 2}
        self.job = elbowroom.start("run", "--name", "job", *options, "--", *command, prefix=prefix, env=environment)

    def order(self, line):
        with self._orders.open("a") as file:
            file.write(line + "\n")
        return self.job

    def do(self, *lines):
        for line in lines:
            self.order(line).expect(f"done {line}\n")


@pytest.fixture
def ranks(elbowroom, on):
    def start(pattern, *options, far=True):
        started = [Rank(elbowroom, on(f"gpu{n}") if far else (), n, pattern, options) for n in (0, 1)]
        for rank in started:  # real ranks meet before any of them saves
            rank.job.expect("ready\n")
        return started

    return start


def writer(path, size_bytes=2_000_000):
    return python("import sys; open(sys.argv[1], 'wb').write(bytes(int(sys.argv[2])))", path, size_bytes)


@pytest.mark.parametrize(("layout", "far"), [(FOLDERS, True), (FILES, False)])
def test_keep_waits_until_every_rank_has_a_newer_save(ranks, mounts, layout, far):
    backing = mounts.tmpfs("16m")
    disk = mounts.fuse(backing, late=False) if far else backing
    fast, slow = ranks(f"{disk}/{layout}", "--keep", 1, far=far)
    shards = {(step, rank): disk / layout.format(step=step, rank=rank) for step in (1, 2, 3) for rank in (0, 1)}
    fast.do("save 1", "save 2")
    slow.do("save 1", "begin 2")
    fill(backing, leave=100_000)
    fast.order("save 3").expect("(rank 1) has not finished its part of 1 newer save")
    assert shards[1, 0].exists()
    assert shards[1, 1].exists()

    slow.order("save 3")  # which first finishes the second
    for rank in (fast, slow):
        rank.job.expect("done save 3")
        assert rank.order("end").wait().returncode == 0
    assert not any(shards[1, rank].exists() for rank in (0, 1))
    assert [shards[step, rank].stat().st_size for step in (2, 3) for rank in (0, 1)] == [1 << 20] * 4
    assert not (disk / "out/step_1").exists()


def test_a_save_that_one_rank_must_keep_is_kept_by_all(ranks, mounts):
    disk = mounts.tmpfs("16m")
    first, second = ranks(f"{disk}/{FILES}", "--keep", 1)
    for rank in (first, second):
        rank.do("save 1", "save 2")
    (disk / "out/best").symlink_to("model_step1_rank1.pt")
    fill(disk)
    first.order("save 3").expect("gpu1 (rank 1) keeps its part: ")
    assert (disk / "out/model_step1_rank0.pt").exists()


def test_thin_takes_every_ranks_optimizer_state(ranks, mounts):
    disk = mounts.tmpfs("16m")
    first, second = ranks("|".join(f"{disk}/global_step{{step}}/{name}" for name in DEEPSPEED_FILES), "--thin", 1)
    for step in (1, 2):
        first.do(f"save {step}")
        second.do(f"save {step}")
    fill(disk)
    first.do("save 3")
    models = [DEEPSPEED_FILES[0].format(rank=n) for n in (0, 1)]
    assert sorted(path.name for path in (disk / "global_step1").iterdir()) == models
    assert len(list((disk / "global_step2").iterdir())) == 4


def test_thin_names_the_rank_that_keeps_its_optimizer_state(elbowroom, on, mounts):
    disk = mounts.tmpfs("16m")
    pattern = "|".join(f"{disk}/global_step{{step}}/{name}" for name in DEEPSPEED_FILES)
    first, second = Rank(elbowroom, on("gpu0"), 0, pattern, ["--thin", 1]), Rank(elbowroom, on("gpu1"), 1, pattern, [])
    for step in (1, 2):
        first.do(f"save {step}")
        second.do(f"save {step}")
    fill(disk)
    first.order("save 3").expect("global_step1 alone: gpu1 (rank 1) keeps its part: ", timeout=30)
    assert len(list((disk / "global_step1").iterdir())) == 4


def test_spill_leaves_a_checkpoint_that_another_node_is_writing(ranks, mounts, tmp_path):
    backing = mounts.tmpfs("16m")
    disk, away = mounts.fuse(backing, late=False), mounts.fuse(mounts.tmpfs("16m"), late=False)
    first, second = ranks(f"{disk}/{FOLDERS}", "--spill", away)
    first.do("save 1")
    second.do("begin 1")
    fill(backing)
    first.order("save 2").expect("gpu1 (rank 1) is still writing its part of")
    first.job.expect("done save 2")  # the new file is its own, and moves in mid-write
    assert not any(path.is_symlink() for path in (disk / "out/step_1").iterdir())


def test_a_file_that_another_node_has_open_is_not_moved(ranks, mounts):
    backing = mounts.tmpfs("16m")
    disk, away = mounts.fuse(backing, late=False), mounts.fuse(mounts.tmpfs("16m"), late=False)
    first, second = ranks(f"{disk}/{{step}}.h5", "--spill", away)
    first.do("save features")
    second.do(f"append {disk}/features.h5")
    fill(backing)
    first.order("save labels").expect("features.h5: gpu1 (rank 1) writes to it too")
    first.job.expect("done save labels")
    assert not (disk / "features.h5").is_symlink()


def test_room_reaches_every_node_even_when_the_home_is_on_the_full_disk(elbowroom, on, mounts, monkeypatch, tmp_path):
    disk = mounts.tmpfs("8m")
    monkeypatch.setenv("ELBOWROOM_HOME", str(disk / "home"))
    gate = tmp_path / "gate"

    def start(node):
        write = f"dd if=/dev/zero of={disk}/{node}.bin bs=2MB count=1"
        command = waiting_job(gate, then=f"{write} && while test -e {gate}; do sleep 0.05; done")
        return elbowroom.start("run", "--name", "job", "--", *command, prefix=on(node)).expect("running")

    nodes = [start("gpu0"), start("gpu1")]
    wait_until(lambda: sum(path.stat().st_size > 0 for path in find_run("job").folder.glob("*.reply")) == 2)
    fill(disk)
    gate.touch()
    for node in nodes:
        node.expect(HELD)
    answer = elbowroom("room", "job", "--spill", tmp_path / "far away")
    assert answer.returncode == 0, answer
    gate.unlink()  # only now, since a node that ends takes its reply with it
    assert [node.wait().returncode for node in nodes] == [0, 0]
    assert [(disk / f"gpu{n}.bin").stat().st_size for n in (0, 1)] == [2_000_000] * 2


def test_a_later_node_takes_on_what_room_allowed_but_does_not_give_up(elbowroom, on, mounts, tmp_path):
    disk = mounts.tmpfs("4m")
    fill(disk, leave=1 << 20)
    elbowroom.start("run", "--name", "job", "--", *waiting_job(tmp_path / "never"), prefix=on("gpu0")).expect("running")
    assert elbowroom("room", "--spill", tmp_path / "spill").returncode == 0
    mail.post(find_run("job").folder, {"type": "give_up", "reason": "a request that was never withdrawn"})
    late = elbowroom("run", "--name", "job", "--", *writer(disk / "model.pt"), prefix=on("gpu1"))
    assert late.returncode == 0, late
    assert (disk / "model.pt").is_symlink()


def test_a_node_says_why_it_refuses(elbowroom, on, tmp_path):
    elbowroom.start("run", "--", *waiting_job(tmp_path / "never"), prefix=on("gpu0")).expect("running")
    (tmp_path / "file").touch()
    answer = elbowroom("room", "--spill", tmp_path / "file")
    assert answer.returncode == 1
    assert f"on gpu0: cannot write to the spill folder {tmp_path}/file: it is not a folder" in answer.stderr
    assert not list(find_run(None).folder.glob("*.request"))


@pytest.mark.parametrize("folder", ["/a b/%2F|é\udcff\n-", "/long" * 100])
def test_a_request_carries_any_folder(tmp_path, folder):
    message = {"type": "room", "spill": [folder], "keep": None}
    assert mail.read_request(mail.post(tmp_path, message)) == message


def test_a_reply_that_is_half_overwritten_is_not_read(tmp_path):
    journal = tmp_path / "gpu0-1.jsonl"
    mail.write_reply(journal, {"room": {"held": 12345}})
    mail.write_reply(journal, {"room": {"held": 1}})
    assert mail.read_reply(journal) == {"room": {"held": 1}}
    reply = journal.with_suffix(".reply")
    reply.write_bytes(reply.read_bytes().replace(b": 1}}", b": 2}}"))
    assert mail.read_reply(journal) == {}


def test_mail_of_format_1_is_still_read(tmp_path):
    sample = json.loads((Path(__file__).parent.parent / "samples" / "mail-1.json").read_text())
    for name, content in sample.items():
        (tmp_path / name).write_text(content)
    (request,) = tmp_path.glob("*.request")
    assert mail.read_request(request) == {"type": "room", "spill": ["/archive/my runs"], "keep": 2}
    assert mail.read_reply(tmp_path / "gpu0-41.rank0.jsonl")["answered"] == {mail.id_of(request.name): None}


def test_nothing_is_spilled_from_a_network_filesystem_to_a_local_one(elbowroom, mounts, tmp_path):
    backing = mounts.tmpfs("4m")
    view = mounts.fuse(backing, late=False)
    # The guard knows a network filesystem by its type in the mount table, so it is given one that says NFS.
    table = tmp_path / "mountinfo"
    lines = Path("/proc/self/mountinfo").read_text().splitlines(keepends=True)
    table.write_text(
        "".join(re.sub(r" - fuse\S* ", " - nfs4 ", line) if f" {view} " in line else line for line in lines)
    )
    as_nfs = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /proc/$$/mountinfo && exec "$@"', table]
    filler = fill(backing, leave=1 << 20)
    job = elbowroom.start("run", "--spill", tmp_path / "local", "--", *writer(view / "model.pt"), prefix=as_nfs)
    job.expect(f"it is local to this node, so other nodes that use {view} would find dead links").expect(HELD)
    filler.unlink()
    assert job.wait().returncode == 0
    assert not (view / "model.pt").is_symlink()
