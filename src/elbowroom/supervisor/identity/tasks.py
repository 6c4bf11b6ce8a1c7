"""What mpirun or a scheduler tells each process that it starts."""

from collections.abc import Mapping
from typing import NamedTuple

_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here


class SlurmStep(NamedTuple):
    """The Slurm job and step around this process. Outside Slurm, and outside srun, the fields are None."""

    label: str | None  # for the run's name
    attempt: tuple[str | None, ...] | None  # the cluster, the job and its restarts
    step: int | None
    tasks: int | None

    @property
    def is_task(self) -> bool:
        """Whether this process is one of several that srun has started."""
        return self.step is not None and self.tasks != 1


class Task(NamedTuple):
    """One of the processes that a command such as mpirun has started."""

    launch: str  # the same for all tasks that one command started
    label: str  # for the run's name
    rank: int | None = None
    size: int | None = None


def number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdecimal() and len(text) < 19 else None


def slurm_step(environment: Mapping[str, str]) -> SlurmStep:
    get = environment.get
    job, step = get("SLURM_JOB_ID"), number(get("SLURM_STEP_ID"))
    if not job:
        return SlurmStep(None, None, None, None)
    attempt = (get("SLURM_CLUSTER_NAME"), job, get("SLURM_RESTART_COUNT") or "0")
    if step is None or step >= _SPECIAL_STEPS:
        return SlurmStep(job, attempt, None, None)
    return SlurmStep(f"{job}.{step}", attempt, step, number(get("SLURM_STEP_NUM_TASKS") or get("SLURM_NTASKS")))


def batch_job(environment: Mapping[str, str]) -> str | None:
    """The id of the PBS or LSF job, as that scheduler's commands spell it."""
    job, index = environment.get("LSB_JOBID"), number(environment.get("LSB_JOBINDEX"))
    return environment.get("PBS_JOBID") or (f"{job}[{index}]" if job and index else job)


def mpi_task(environment: Mapping[str, str], name: str | None, *, is_slurm_task: bool) -> Task | None:
    """The MPI rank that this process is. It counts before a Slurm step: Open MPI and Hydra srun only their daemons."""
    get = environment.get
    if "OMPI_COMM_WORLD_RANK" in environment:
        rank, size = get("OMPI_COMM_WORLD_RANK"), get("OMPI_COMM_WORLD_SIZE")
        launch = get("PMIX_NAMESPACE") or get("OMPI_MCA_ess_base_jobid")
    elif "MPI_LOCALRANKID" in environment:  # Hydra, of MPICH and Intel MPI, gives a launch no id
        rank, size = get("PMI_RANK"), get("PMI_SIZE")
        launch = name or get("SLURM_JOB_ID") or batch_job(environment)
    elif "JSM_NAMESPACE_RANK" in environment:  # LSF's jsrun
        rank, size = get("JSM_NAMESPACE_RANK"), get("JSM_NAMESPACE_SIZE")
        launch = f"{batch_job(environment)}/{get('PMIX_NAMESPACE')}"
    elif "PALS_RANKID" in environment and not is_slurm_task:  # the mpiexec of Cray systems; srun imitates it
        rank, size, launch = get("PALS_RANKID"), get("PMI_SIZE"), get("PALS_APID")
    else:
        return None
    if not launch or number(rank) is None or number(size) == 1:
        return None
    label = get("SLURM_JOB_ID") or batch_job(environment) or f"mpi-{launch}"
    # Open MPI 4 has only 16 bits to tell launches apart, but also draws a random number for each.
    return Task(f"{launch}/{get('OMPI_MCA_orte_precondition_transports')}", label, number(rank), number(size))


def batch_task(environment: Mapping[str, str]) -> Task | None:
    """A task that pbsdsh or blaunch started; the batch script itself is none."""
    if not (job := batch_job(environment)):
        return None
    if position := number(environment.get("LSF_PM_TASKID")):
        return Task(job, job, position - 1)
    # PBS numbers a job's tasks through all its launches, beginning with the script, so the number is no rank.
    return Task(job, job) if environment.get("PBS_TASKNUM", "1").lstrip("0") not in ("", "1") else None
