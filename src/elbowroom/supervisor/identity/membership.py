"""What a launcher has told this supervisor about its job: in variables, or in the guarded command's arguments."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from elbowroom.supervisor.identity.tasks import Task, batch_job, batch_task, mpi_task, number

_TORCH_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed")
_SWITCHES = (
    "standalone m module no_python run_path use_env virtual_local_rank cpu multi_gpu tpu debug quiet q "
    "force_multi save_pid bind_cores_to_rank"
)
# torchrun and deepspeed take any beginning of an option's name that only one of their options has.
_TORCHRUN_NAMES = (
    "nnodes nproc_per_node node_rank master_addr master_port rdzv_backend rdzv_endpoint rdzv_id "
    "standalone module no_python run_path use_env virtual_local_rank"
)
_DEEPSPEED_NAMES = (
    "num_nodes num_gpus num_accelerators node_rank master_addr master_port "
    "module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid bind_cores_to_rank quiet"
)
_SYNONYMS = {
    "num_nodes": "nnodes",
    "num_gpus": "nproc_per_node",
    "num_accelerators": "nproc_per_node",
    "num_processes": "nproc_per_node",
    "num_machines": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here


class Membership(NamedTuple):
    name: str | None = None
    key: str | None = None  # the same on every node of the job; None for a supervisor that is alone
    is_exact: bool = False  # no later job can have this key
    seat: str | None = None  # what no other supervisor of the job has: `rank3`, `node1`, `task2`
    size: int | None = None  # how many supervisors the job has
    rank: int | None = None  # when the supervisor is around one rank
    has_ranks: bool = False  # the job has several, so they may wait for one another
    has_only_name: bool = False  # no launcher says that it has peers
    is_pooled: bool = False  # a Ray worker: it runs many tasks, and its exit says nothing about them


class _Torch(NamedTuple):
    run_id: str | None = None
    address: str | None = None
    port: str | None = None
    seat: str | None = None
    size: int | None = None
    rank: int | None = None
    has_ranks: bool = False
    is_outside: bool = False  # the supervisor is around the launcher


def read_membership(name: str | None, command: Sequence[str], environment: Mapping[str, str]) -> Membership:
    if ray_job := _ray_job(command, environment):
        ray_name = name or f"ray-{environment['RAY_JOB_ID']}"
        return Membership(ray_name, f"{name}/{ray_job}", is_exact=True, is_pooled=True)
    torch = _around_launcher(command, environment) or _inside_launcher(environment)
    job, step = environment.get("SLURM_JOB_ID"), number(environment.get("SLURM_STEP_ID"))
    step = step if job and step is not None and step < _SPECIAL_STEPS else None
    tasks = number(environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS"))
    is_task = step is not None and tasks != 1
    shown = name or (job if step is None else f"{job}.{step}") or torch.run_id
    if mpi := mpi_task(environment, name, is_slurm_task=is_task):
        return _as_task(mpi, name, torch, environment)

    seat, size, rank = torch.seat, torch.size, torch.rank
    if is_task and not (torch.rank is not None and "TORCHELASTIC_RUN_ID" in environment):
        task = number(environment.get("SLURM_PROCID"))
        seat, size, rank = None if task is None else f"task{task}", tasks, None if torch.is_outside else task
    has_ranks = torch.has_ranks or (is_task and bool(tasks))
    if size == 1:
        seat, size, rank = None, None, None
    has_meeting = torch.size != 1 and bool(torch.run_id or torch.address)
    if not (is_task or has_meeting or (name and torch.size != 1)):
        # Only as a last resort: a node that ssh reached, or the batch script itself, would not be such a task.
        if batch := batch_task(environment):
            return _as_task(batch, name, torch, environment)
        return Membership(shown or batch_job(environment), rank=rank, has_ranks=has_ranks)

    attempt = job and (environment.get("SLURM_CLUSTER_NAME"), job, environment.get("SLURM_RESTART_COUNT") or "0")
    # The first node may know the master as localhost, so its address counts only when nothing else names the job.
    meeting = torch.size != 1 and (torch.run_id, torch.port, None if shown else _place_of(torch.address))
    key = repr((name, attempt, step if is_task else None, meeting or (None, None, None), size))
    is_exact, has_only_name = is_task and seat is not None, not (is_task or has_meeting or seat or size)
    has_only_name = has_only_name and not batch_task(environment)
    return Membership(shown or batch_job(environment), key, is_exact, seat, size, rank, has_ranks, has_only_name)


def _as_task(task: Task, name: str | None, torch: _Torch, environment: Mapping[str, str]) -> Membership:
    seat, size = None if task.rank is None else f"task{task.rank}", task.size
    rank = None if torch.is_outside else task.rank
    if torch.rank is not None and "TORCHELASTIC_RUN_ID" in environment:  # the task is a torchrun, and we are below it
        seat, size, rank = torch.seat, torch.size, torch.rank
    key = repr((name, task.launch, environment.get("TORCHELASTIC_RUN_ID"), size))
    return Membership(name or task.label, key, False, seat, size, rank, torch.has_ranks or bool(task.size))


def _ray_job(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """Job ids start afresh in each Ray cluster, whose own id is among a worker's arguments."""
    if job := environment.get("RAY_JOB_ID"):
        cluster = sorted(word for word in command if word.startswith(("--cluster-id=", "--session-name=")))
        return f"{cluster}/{job}" if cluster else None
    return None


def _inside_launcher(environment: Mapping[str, str]) -> _Torch:
    rank, size = number(environment.get("RANK")), number(environment.get("WORLD_SIZE"))
    if rank is None:
        return _Torch()
    run_id = _chosen(environment.get("TORCHELASTIC_RUN_ID"))
    address, port = environment.get("MASTER_ADDR"), environment.get("MASTER_PORT")
    return _Torch(run_id, address, port, f"rank{rank}", size, rank, has_ranks=(size or rank + 1) > 1)


def _around_launcher(command: Sequence[str], environment: Mapping[str, str]) -> _Torch | None:
    at = next((at for at, word in enumerate(command) if os.path.basename(word) in _TORCH_LAUNCHERS), None)
    if at is None:
        return None
    is_accelerate, is_deepspeed = (os.path.basename(command[at]) == name for name in ("accelerate", "deepspeed"))
    if is_deepspeed and at and command[at - 1].startswith("-"):  # a script's own `--strategy deepspeed`
        return None
    if is_accelerate and list(command[at + 1 : at + 2]) != ["launch"]:
        return None
    options = {name[4:].lower(): value for name, value in environment.items() if name.startswith("PET_")}
    names = "" if is_accelerate else _DEEPSPEED_NAMES if is_deepspeed else _TORCHRUN_NAMES
    options |= _launcher_options(command[at + 1 + is_accelerate :], names.split())
    if is_deepspeed and "no_ssh" not in options:  # it starts the other nodes itself, so no other guard is around one
        return _Torch(size=1, has_ranks=options.get("nproc_per_node", "1") != "1", is_outside=True)
    # accelerate may have these in its configuration file, and torchrun may be given a range of nodes.
    most_nodes = options.get("nnodes") or ("" if is_accelerate or is_deepspeed else "1")
    size = number(most_nodes) if len(set(most_nodes.split(":"))) > 1 else number(most_nodes.rpartition(":")[2])
    each = options.get("nproc_per_node", "1")
    has_ranks = most_nodes not in ("", "1", "1:1") or each != "1"
    if size == 1:
        return _Torch(_chosen(options.get("rdzv_id")), size=1, has_ranks=has_ranks, is_outside=True)
    address, port = options.get("master_addr", "" if is_accelerate else "127.0.0.1"), options.get("master_port")
    if endpoint := options.get("rdzv_endpoint"):
        host, _, tail = endpoint.rpartition(":")
        address, port = (host, tail) if host and tail.isdecimal() else (endpoint, None)
    is_static = options.get("rdzv_backend", "static") == "static"  # the other backends ignore --node-rank
    node = number(options.get("node_rank", "0" if size else None)) if is_static else None
    seat = None if node is None else f"node{node}"
    return _Torch(_chosen(options.get("rdzv_id")), address, port, seat, size, None, has_ranks, is_outside=True)


def _launcher_options(words: Sequence[str], full_names: Sequence[str]) -> dict[str, str]:
    """Those before the script; the rest are the script's own."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-"):
        flag, equals, value = rest.pop(0).partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if flag.startswith("--") and name and name not in full_names:
            name = next((full for full in full_names if full.startswith(name)), name)
        is_switch = name in _SWITCHES.split() or name.startswith(("use_", "same_", "no_"))
        if not equals and not is_switch and rest and not rest[0].startswith("--"):
            value = rest.pop(0)
        options[_SYNONYMS.get(name, name)] = value
    return options


def _chosen(run_id: str | None) -> str | None:
    return None if run_id in ("", "none") else run_id


def _place_of(address: str | None) -> str | None:
    """Every machine has a localhost of its own, and so has every container."""
    if address and address.startswith(("127.", "localhost", "::1", "[::1]", "0.0.0.0")):
        try:
            with open("/proc/sys/kernel/random/boot_id") as file:
                return f"{file.read(36)}/{os.stat('/proc/self/ns/net').st_ino}"
        except OSError:
            return address
    return address
