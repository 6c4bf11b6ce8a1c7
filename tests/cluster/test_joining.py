"""Which guards form one run."""

import os
import signal
import time

import pytest

from cluster.nodes import run_ids, waiting_job
from elbowroom.journal import runs
from elbowroom.journal.runs import find_run, list_runs
from elbowroom.journal.writer import JournalWriter
from elbowroom.supervisor.identity import run_id as identity
from elbowroom.supervisor.identity.membership import read_membership
from elbowroom.supervisor.options import Options

TORCHRUN = "torchrun --nnodes 2 --master-addr gpu0"
STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NTASKS=2"


@pytest.fixture
def guard(monkeypatch, home):
    """Joins as a guard on another machine would, leaves its journal, and returns the run's id."""

    def start(node, words="python train.py", name=None, *, ends=False, ago_s=0):
        settings = [word for word in words.split() if word.partition("=")[0].isupper()]
        with monkeypatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: node)
            for setting in settings:
                patch.setenv(*setting.split("="))
            command = words.split()[len(settings) :]
            joined = identity.identify(name, command)
            start = identity.start_record(joined, command, Options(), 1) | {"identity": "another/machine/1"}
        journal = JournalWriter(joined.run, joined.journal_name, clock=lambda: time.time() - ago_s)
        journal.write("start", start)
        if ends:
            journal.write("exit", {"code": 1, "signal": None})
        journal.close()
        os.utime(journal.path, (time.time() - ago_s,) * 2)
        return joined.run

    return start


LAUNCHES = {
    "around torchrun, run id none": (TORCHRUN + " --node-rank {n} train.py --node-rank 5", None),
    "around torchrun, c10d": ("python -m torch.distributed.run --nnodes=2 --rdzv_backend=c10d --rdzv_id=a x.py", None),
    "Kubeflow's variables": ("PET_NNODES=2 PET_NODE_RANK={n} PET_MASTER_ADDR=m RANK={n} torchrun train.py", None),
    "per rank": ("RANK={n} WORLD_SIZE=2 MASTER_ADDR=gpu0 MASTER_PORT=1 TORCHELASTIC_RUN_ID=none python x.py", None),
    "per rank, named": ("RANK={n} python x.py", "exp"),
    "srun": (STEP + " SLURM_PROCID={n} RANK=0 python x.py", None),
    "srun, named": (STEP + " SLURM_PROCID={n} " + TORCHRUN + " x.py", "exp"),
    "accelerate": ("accelerate launch --multi_gpu --num_machines 2 --machine_rank {n} x.py", "exp"),
}


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("ends", [True, False], ids=["ended", "crashed"])
def test_nodes_join_in_any_order_and_a_later_job_does_not_mix_with_them(guard, launch, ends):
    words, name = LAUNCHES[launch]
    jobs = [
        {guard(f"{pods}{n}", words.format(n=n), name, ends=ends) for n in order}
        for pods, order in (("a", (0, 1)), ("a", (1, 0)), ("b", (1, 0)))
    ]
    assert [len(ids) for ids in jobs] == [1, 1, 1]
    assert len(set.union(*jobs)) == 3


def test_an_empty_seat_is_not_kept_for_long(guard):
    words = TORCHRUN + " --node-rank {} x.py"
    assert guard("gpu0", words.format(0), ends=True, ago_s=60) == guard("gpu1", words.format(1))
    assert guard("gpu0", words.format(0), "old", ago_s=600) != guard("gpu1", words.format(1), "old")


@pytest.mark.parametrize(
    "later", ["SLURM_STEP_ID=1", "SLURM_RESTART_COUNT=1", "SLURM_JOB_ID=8", "SLURM_CLUSTER_NAME=b"]
)
def test_a_later_step_attempt_or_job_takes_no_empty_seat(guard, later):
    assert guard("a", f"{STEP} SLURM_PROCID=0 x", "exp") != guard("b", f"{STEP} {later} SLURM_PROCID=1 x", "exp")


def test_tasks_that_each_run_two_guards_may_be_out_of_step(guard):
    first, second = (guard("a", f"{STEP} SLURM_PROCID=0 x", ends=True, ago_s=3600) for _ in range(2))
    assert [guard("b", f"{STEP} SLURM_PROCID=1 x") for _ in range(2)] == [first, second]
    assert first != second


def test_with_only_a_name_a_node_joins_while_another_shows_life(guard):
    assert guard("a", name="live", ago_s=10) == guard("b", name="live")
    assert guard("a", name="brief", ends=True) == guard("b", name="brief")
    assert guard("a", name="ended", ends=True, ago_s=10) != guard("b", name="ended")
    assert guard("a", name="crashed", ago_s=60) != guard("b", name="crashed")
    assert guard("a", name="restarted") != guard("a", name="restarted")


@pytest.mark.parametrize(
    "words",
    [
        "python train.py",
        "torchrun --standalone --nproc-per-node 4 train.py",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 python train.py",  # in the batch script itself
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1 python train.py",
        "RAY_JOB_ID=01 python train.py",  # started by a task
        "RANK=x WORLD_SIZE= torchrun --nnodes",
    ],
)
def test_jobs_of_one_node_stay_apart(guard, words):
    assert guard("a", words) != guard("b", words)


def test_jobs_with_other_masters_stay_apart(guard):
    words = "torchrun --nnodes 2 --master-addr {} --node-rank {} x.py"
    assert guard("a", words.format("a", 0)) != guard("d", words.format("c", 1))


def test_the_rank_is_never_a_nodes_number():
    task = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "2", "SLURM_NTASKS": "2", "SLURM_PROCID": "1"}
    assert read_membership(None, ["python", "x.py"], task).rank == 1
    around = read_membership(None, [*TORCHRUN.split(), "x.py"], task)
    assert (around.name, around.rank) == ("7.2", None)
    inside = task | {"TORCHELASTIC_RUN_ID": "none", "RANK": "5", "WORLD_SIZE": "8"}
    assert read_membership(None, ["python", "x.py"], inside).rank == 5


def test_pruning_an_earlier_job_does_not_split_a_later_one(guard, home, monkeypatch):
    words = TORCHRUN + " --node-rank {} x.py"
    old = guard("gpu0", words.format(0), ends=True, ago_s=100 * 86400)
    (home / "runs" / old / "1.0-gpu0.trouble").touch()
    os.utime(home / "runs" / old, (0, 0))
    new = guard("gpu0", words.format(0))
    runs.prune(home)
    assert run_ids(home) == [new]
    assert guard("gpu1", words.format(1)) == new


def test_a_node_whose_journal_is_in_a_spare_home_is_still_part_of_the_run(guard, home, monkeypatch, tmp_path):
    spare = tmp_path / "spare"
    spare.mkdir(0o700)
    monkeypatch.setattr(runs, "spare_homes", lambda: [spare])
    run = guard("a", name="exp")
    guard("b", name="exp")
    (spare / "runs" / run).mkdir(parents=True)
    moved = next((home / "runs" / run).glob("b-*"))
    moved.rename(spare / "runs" / run / moved.name)
    assert sorted(journal.start["node"] for journal in find_run("exp").journals) == ["a", "b"]


def test_guards_that_start_at_once_agree_and_write_only_their_own_journals(elbowroom, on, home, tmp_path):
    def job():
        variables = [{"RANK": rank, "WORLD_SIZE": 4} for rank in range(4)]  # the same host name and pid for all
        for guard in [elbowroom.start("run", "--name", "exp", "true", prefix=on("pod"), env=env) for env in variables]:
            guard.wait()

    job()
    job()
    runs = [run for run in list_runs() if run.folder.parent.parent == home]
    assert [sorted(journal.start["rank"] for journal in run.journals) for run in runs] == [[0, 1, 2, 3]] * 2
    assert all(path.suffix == ".jsonl" for path in (home / "runs").glob("*/*"))


def test_a_sweep_with_one_name_is_a_run_for_each_job(elbowroom, tmp_path):
    gate = tmp_path / "gate"
    sweep = [elbowroom.start("run", "--name", "exp", "--", *waiting_job(gate, f"exit {n}")) for n in range(3)]
    for job in sweep:
        job.expect("running")
    os.killpg(sweep[0].pid, signal.SIGKILL)
    gate.touch()
    assert [job.wait().returncode for job in sweep] == [-signal.SIGKILL, 1, 2]
    elbowroom("run", "--name", "exp", "true")
    assert [len(run.paths) for run in list_runs() if run.name == "exp"][-5:] == [1, 1, 1, 1]


def test_a_name_does_not_join_other_machines_unrelated_jobs(guard, monkeypatch, tmp_path):
    alone = "torchrun --standalone --nproc-per-node 4 train.py"
    assert guard("a", alone, "one node") != guard("b", alone, "one node")
    first = guard("a", "python vision.py", "exp")
    monkeypatch.chdir(tmp_path)
    assert guard("b", "python vision.py", "exp") == first != guard("c", "python speech.py", "exp")
