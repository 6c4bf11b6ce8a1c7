"""The scoreboard: how many kinds of incident elbowroom saves.

    python scripts/rescue_jobs.py [WORD]

Each miniature job runs with room, cramped, and cramped under `elbowroom run`: first with no flag, then, if that was not
enough, with one. It is saved if it ends with the roomy run's digest. With WORD, only the kinds that have it. Needs the
test requirements, wandb, triton, root, cgroup v1, and sentence-transformers/all-MiniLM-L6-v2, which it downloads.

Running out of mappings has no job: that limit is the whole machine's, so there can be no roomy run. It is never saved.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.cramped import MemoryCap, Mounts, enter_private_namespace
from support.jobs import ELBOWROOM, JOBS, Elbowroom
from support.users import Stranger

SPILL = "--spill spill"
LONGEST_S, HANG_S = 600, 120


@dataclass(frozen=True)
class Machine:
    disk: str = "3g"  # the folder `disk`
    inodes: int | None = None
    shm: str = "8g"
    memory: str | None = None
    ulimit: str | None = None  # as prlimit takes it


@dataclass(frozen=True)
class Incident:
    kind: str
    command: str
    cramped: Machine
    flag: str = ""
    on_disk: str = ""  # a variable that points to `disk`
    is_expected: bool = True  # to be saved; the exit status is 1 if such a one is not


INCIDENTS = [
    Incident("a data set in RAM", "incidents/dataset_in_ram.py", Machine(memory="500m")),
    Incident("a peak in loading", "incidents/load_peak.py", Machine(memory="560m")),
    Incident("a leak", "incidents/leak.py", Machine(memory="450m")),
    Incident("a pool", "incidents/pool.py", Machine(memory="400m")),
    Incident("kept predictions", "incidents/predictions.py", Machine(memory="650m")),
    Incident("the allocator", "incidents/allocator.py", Machine(memory="600m")),
    Incident("the hub's cache", "incidents/model_cache.py", Machine(disk="50m"), SPILL, "HOME"),
    Incident("datasets' cache", "incidents/datasets_cache.py", Machine(disk="30m"), SPILL, "HOME"),
    Incident("wandb's staging", "incidents/wandb_staging.py", Machine(disk="40m"), SPILL, "HOME"),
    Incident("Triton's cache", "incidents/triton_cache.py", Machine(disk="3m"), SPILL, "HOME"),
    Incident("checkpoints", "epoch_checkpoints.py --exp-dir disk --epoch-seconds 0", Machine(disk="150m"), SPILL),
    Incident("/dev/shm", "growing_batches.py", Machine(shm="64m")),
    Incident("open files", "incidents/open_files.py", Machine(ulimit="--nofile=1024:8192")),
    Incident("threads", "incidents/threads.py", Machine(ulimit="--nproc=100:1000")),
    Incident("preprocessing output", "incidents/preprocessing.py", Machine(disk="40m"), SPILL),
    Incident("Ray's spill", "incidents/ray_spill.py", Machine(disk="150m"), SPILL, is_expected=False),
    Incident("TMPDIR", "incidents/temporary.py", Machine(disk="40m"), SPILL, "TMPDIR"),
    Incident("inodes", "incidents/inodes.py", Machine(inodes=300), SPILL, is_expected=False),
    Incident("a loader's queue", "growing_batches.py", Machine(memory="1200m")),
    Incident("copy-on-write", "incidents/copy_on_write.py", Machine(memory="600m")),
]


def digest_of(incident: Incident, machine: Machine, flags: str | None = None) -> tuple[str | None, str]:
    """The digest of a run that succeeded, and its output. Without `flags` it runs unguarded."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        mounts = stack.enter_context(contextlib.closing(Mounts(folder)))
        disk = mounts.tmpfs(machine.disk, machine.inodes, at=folder / "disk")
        mounts.ext4("3g", at=folder / "spill")
        mounts.shm(machine.shm)
        prefix = []
        if machine.memory:
            prefix += stack.enter_context(contextlib.closing(MemoryCap(machine.memory))).prefix
        if machine.ulimit:  # root is above the limit on processes
            prefix += [*Stranger(mounts).prefix, "prlimit", machine.ulimit]
        if flags is not None:
            prefix += [*ELBOWROOM, "run", "--wait", "5s", *flags.split(), "--"]
        script, *arguments = incident.command.split()
        variables = {"ELBOWROOM_HOME": folder / "records", "OMP_NUM_THREADS": 1}
        variables |= {incident.on_disk: disk} if incident.on_disk else {}
        runner = stack.enter_context(contextlib.closing(Elbowroom(folder)))
        job = runner.spawn([*prefix, sys.executable, JOBS / script, *arguments], env=variables)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a shortage can hang a job, and then it has no digest
            job.process.wait(HANG_S if flags is None and machine != Machine() else LONGEST_S)
        digest = re.search(r"^digest (\w+)", job.stdout, re.MULTILINE)
        return digest[1] if digest and job.returncode == 0 else None, repr(job)


def outcome(incident: Incident) -> tuple[str, str]:
    """What became of it, and the output that shows that."""
    roomy, output = digest_of(incident, Machine())
    if not roomy:
        return "INVALID: fails with room", output
    cramped, output = digest_of(incident, incident.cramped)
    if cramped:
        return "INVALID: lives unguarded", output
    for flags in dict.fromkeys(("", incident.flag)):
        guarded, output = digest_of(incident, incident.cramped, flags)
        if guarded:
            return ("saved with one flag" if flags else "saved") if guarded == roomy else "WRONG RESULT", output
    return "lost", output


def main() -> int:
    if reason := enter_private_namespace():
        sys.exit(reason)
    for name in ("HF_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):  # so that caches follow HOME
        os.environ.pop(name, None)
    outcomes, surprises = Counter[str](), 0
    for incident in INCIDENTS:
        if "".join(sys.argv[1:]) in incident.kind:
            result, output = outcome(incident)
            outcomes[result] += 1
            print(f"{incident.kind:28}{result.replace('one flag', incident.flag.split(' ')[0])}", flush=True)
            if not result.startswith("saved") and (incident.is_expected or result != "lost"):
                surprises += 1
                print(output, flush=True)
    plain, flagged = outcomes["saved"], outcomes["saved with one flag"]
    print(f"of {outcomes.total()} kinds, {plain} are saved with no flag, and {plain + flagged} with at most one")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
