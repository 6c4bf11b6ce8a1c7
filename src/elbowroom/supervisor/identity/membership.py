"""What a launcher has told this supervisor about its job: in variables, or in the guarded command's arguments."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from elbowroom.supervisor.identity.tasks import SlurmStep, Task, batch_job, batch_task, mpi_task, number, slurm_step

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
_FULL_NAMES = {"torchrun": _TORCHRUN_NAMES, "deepspeed": _DEEPSPEED_NAMES, "accelerate": ""}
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


class Membership(NamedTuple):
    """A supervisor's place in its job."""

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
    """What torchrun, accelerate or deepspeed says of the job."""

    run_id: str | None = None
    address: str | None = None
    port: str | None = None
    seat: str | None = None
    size: int | None = None
    rank: int | None = None
    has_ranks: bool = False
    is_outside: bool = False  # the supervisor is around the launcher


_Position = tuple[str | None, int | None, int | None]  # seat, size and rank


def read_membership(name: str | None, command: Sequence[str], environment: Mapping[str, str]) -> Membership:
    if ray_job := _ray_job(command, environment):
        ray_name = name or f"ray-{environment['RAY_JOB_ID']}"
        return Membership(ray_name, f"{name}/{ray_job}", is_exact=True, is_pooled=True)
    torch = _around_launcher(command, environment) or _inside_launcher(environment)
    slurm = slurm_step(environment)
    if mpi := mpi_task(environment, name, is_slurm_task=slurm.is_task):
        return _as_task(mpi, name, torch, environment)

    label = name or slurm.label or torch.run_id
    shown = label or batch_job(environment)
    seat, size, rank = _position(torch, slurm, environment)
    has_ranks = torch.has_ranks or (slurm.is_task and bool(slurm.tasks))
    has_launcher = slurm.is_task or (torch.size != 1 and bool(torch.run_id or torch.address))
    may_join_by_name = bool(name) and torch.size != 1
    batch = batch_task(environment)
    if not has_launcher and not may_join_by_name:
        # A batch task is the last resort: a node that ssh reached, or the batch script itself, would not be one.
        return _as_task(batch, name, torch, environment) if batch else Membership(shown, rank=rank, has_ranks=has_ranks)

    key = repr((name, slurm.attempt, slurm.step if slurm.is_task else None, _meeting_point(torch, label), size))
    is_exact = slurm.is_task and seat is not None
    has_only_name = not (has_launcher or seat or size or batch)
    return Membership(shown, key, is_exact, seat, size, rank, has_ranks, has_only_name)


def _position(torch: _Torch, slurm: SlurmStep, environment: Mapping[str, str]) -> _Position:
    seat, size, rank = torch.seat, torch.size, torch.rank
    if slurm.is_task:
        seat, size, rank = _task_position(number(environment.get("SLURM_PROCID")), slurm.tasks, torch, environment)
    return (None, None, None) if size == 1 else (seat, size, rank)


def _task_position(task: int | None, tasks: int | None, torch: _Torch, environment: Mapping[str, str]) -> _Position:
    if torch.rank is not None and "TORCHELASTIC_RUN_ID" in environment:  # the task is a torchrun, and we are below it
        return torch.seat, torch.size, torch.rank
    seat = None if task is None else f"task{task}"
    return seat, tasks, None if torch.is_outside else task


def _meeting_point(torch: _Torch, label: str | None) -> tuple[str | None, ...]:
    if torch.size == 1:
        return None, None, None
    # The master's address counts only when nothing else names the job, since the first node may know it as localhost.
    return torch.run_id, torch.port, None if label else _place_of(torch.address)


def _as_task(task: Task, name: str | None, torch: _Torch, environment: Mapping[str, str]) -> Membership:
    seat, size, rank = _task_position(task.rank, task.size, torch, environment)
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
    found = _find_launcher(command)
    if not found:
        return None
    launcher, arguments = found
    options = {name[4:].lower(): value for name, value in environment.items() if name.startswith("PET_")}
    options |= _launcher_options(arguments, _FULL_NAMES[launcher].split())
    has_local_ranks = options.get("nproc_per_node", "1") != "1"
    if launcher == "deepspeed" and "no_ssh" not in options:  # it starts the other nodes, so no guard is around those
        return _Torch(size=1, has_ranks=has_local_ranks, is_outside=True)

    # Only torchrun has a default that can be relied on: the others may have the number in a file.
    nodes = options.get("nnodes") or ("1" if launcher == "torchrun" else "")
    least_and_most = set(nodes.split(":"))
    size = number(least_and_most.pop()) if len(least_and_most) == 1 else None
    has_ranks = has_local_ranks or nodes not in ("", "1", "1:1")
    run_id = _chosen(options.get("rdzv_id"))
    if size == 1:
        return _Torch(run_id, size=1, has_ranks=has_ranks, is_outside=True)
    address, port = _master(options, default_address="" if launcher == "accelerate" else "127.0.0.1")
    return _Torch(run_id, address, port, _node_seat(options, size), size, None, has_ranks, is_outside=True)


def _find_launcher(command: Sequence[str]) -> tuple[str, Sequence[str]] | None:
    """Which of the three launchers the command runs, and the words after it."""
    programs = [os.path.basename(word) for word in command]
    at = next((at for at, program in enumerate(programs) if program in _TORCH_LAUNCHERS), None)
    if at is None:
        return None
    if programs[at] == "accelerate":
        return ("accelerate", command[at + 2 :]) if "launch" in command[at + 1 : at + 2] else None
    if programs[at] == "deepspeed":
        is_a_value = at > 0 and command[at - 1].startswith("-")  # a script's own `--strategy deepspeed`
        return None if is_a_value else ("deepspeed", command[at + 1 :])
    return "torchrun", command[at + 1 :]


def _master(options: Mapping[str, str], default_address: str) -> tuple[str, str | None]:
    endpoint = options.get("rdzv_endpoint")
    if not endpoint:
        return options.get("master_addr", default_address), options.get("master_port")
    host, _, port = endpoint.rpartition(":")
    return (host, port) if host and port.isdecimal() else (endpoint, None)


def _node_seat(options: Mapping[str, str], size: int | None) -> str | None:
    if options.get("rdzv_backend", "static") != "static":  # the other backends ignore --node-rank
        return None
    node = number(options.get("node_rank", "0" if size else None))
    return None if node is None else f"node{node}"


def _launcher_options(words: Sequence[str], full_names: Sequence[str]) -> dict[str, str]:
    """The options before the script's name; the rest are the script's own."""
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
