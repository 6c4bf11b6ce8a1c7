"""Commands that start the real job somewhere else. elbowroom has to go inside them, not around them."""

import contextlib
import os
from collections.abc import Sequence
from itertools import pairwise

from elbowroom.journal.secrets import redact_command

_GUARD = ["elbowroom", "run", "--"]

# The options that take no value, or only an attached one. Any other is followed by its value, or has it attached.
_SLURM_SWITCHES = (
    "-E -H -k -K -l -O -Q -s -u -v -X -Z -I --bcast --bell --compress --contiguous --disable-status --exact "
    "--exclusive --external-launcher --get-user-env --hold --immediate --interactive --kill-command "
    "--kill-on-bad-exit --label --multi-prog --nice --no-allocate --no-bell --no-kill --no-shell --oom-kill-step "
    "--overcommit --overlap --oversubscribe --preserve-env --propagate --pty --quiet --quit-on-interrupt --reboot "
    "--resv-ports --send-libs --spread-job --stepmgr --test-only --unbuffered --use-min-nodes --verbose --whole --x11"
)
_DOCKER_SWITCHES = (
    "-d -i -t -T -P -q --detach --disable-content-trust --env-host --http-proxy --init --interactive --no-deps "
    "--no-healthcheck --no-hosts --oom-kill-disable --passwd --privileged --publish-all --quiet --read-only "
    "--read-only-tmpfs --replace --rm --rmi --rootfs --service-ports --sig-proxy --tls-verify --tty --unsetenv-all "
    "--use-api-socket"
)
_APPTAINER_SWITCHES = (
    "-c -C -e -f -i -n -p -u -w -q -s -d -v --allow-setuid --cleanenv --compat --contain --containall --debug "
    "--disable-cache --docker-login --fakeroot --ipc --keep-privs --net --no-eval --no-home --no-https --no-init "
    "--no-pid --no-privs --no-umask --nv --nvccli --oci --oom-kill-disable --passphrase --pid --quiet --rocm "
    "--sharens --silent --unsquash --userns --uts --verbose --writable --writable-tmpfs"
)
_BSUB_SWITCHES = "-ar -B -H -I -Ip -Is -IS -ISp -ISs -IX -K -N -Ne -r -rn -tty -ul -x -XF"
_CONTAINERS = {
    "docker": _DOCKER_SWITCHES,
    "podman": _DOCKER_SWITCHES,
    "apptainer": _APPTAINER_SWITCHES,
    "singularity": _APPTAINER_SWITCHES,
}
_IN_SCRIPT = {"sbatch": "srun ", "qsub": "", "bsub": ""}  # the submitters, and what goes before the guard in a script
_MPI_HOST_OPTIONS = {"H", "host", "hosts", "hostfile", "machinefile"}


def is_launcher(command: Sequence[str]) -> bool:
    """Whether all of the job runs elsewhere. salloc itself runs its command here."""
    program = os.path.basename(command[0])
    if program == "salloc":
        inner = command[_after_options(command, 1, _SLURM_SWITCHES) :]
        return bool(inner) and is_launcher(inner)
    return program in ("srun", *_IN_SCRIPT) or (program in _CONTAINERS and bool({"run", "exec"} & set(command[1:4])))


def inside_out(command: Sequence[str]) -> list[str]:
    """What to tell someone who has wrapped a launcher."""
    import shlex

    program, words = os.path.basename(command[0]), redact_command(command)
    if program in _IN_SCRIPT:
        in_script = (
            f"put it in the batch script, in front of the job: {_IN_SCRIPT[program]}elbowroom run -- python train.py"
        )
        turned = _guarded_submission(program, words)
        advice = f"use: {shlex.join(turned)}" if turned else in_script
        return [f"{program} only submits the job, so nothing is guarded", f"  {advice}"]
    turned, is_in_image = _guarded(words)
    need = ", with elbowroom in the image" if is_in_image else ""
    return [
        f"{program} starts the job out of elbowroom's sight, so nothing is guarded",
        f"  use{need}: {shlex.join(turned)}",
    ]


def partly_elsewhere(command: Sequence[str]) -> list[str]:
    """What to tell someone who has wrapped a launcher that may start some of the job here, and the rest elsewhere."""
    program = os.path.basename(command[0])
    options = {word.lstrip("-").partition("=")[0] for word in command[1:] if word.startswith("-")}
    if program == "salloc":
        lost, advice = "what srun starts in this allocation is", "srun elbowroom run -- python train.py"
    elif program in ("mpirun", "mpiexec") and (options & _MPI_HOST_OPTIONS or _has_other_nodes()):
        lost, advice = (
            f"ranks that {program} starts on other hosts are",
            f"{program} ... elbowroom run -- python train.py",
        )
    elif program == "deepspeed" and "no_ssh" not in options and ("force_multi" in options or _hosts_of(command) > 1):
        lost = "ranks that deepspeed starts over ssh are"
        advice = "deepspeed ... --no_python --no_local_rank elbowroom run -- python train.py"
    else:
        return []
    return [f"{lost} not guarded", f"  use: {advice}"]


def _has_other_nodes() -> bool:
    """Whether a scheduler has given this job several hosts, which mpirun then finds by itself."""
    hosts = set(os.environ.get("LSB_MCPU_HOSTS", "").split()[::2]) | set(_first_words(os.environ.get("PBS_NODEFILE")))
    return len(hosts) > 1 or os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"


def _hosts_of(deepspeed: Sequence[str]) -> int:
    words = [part for word in deepspeed for part in word.split("=", 1)]
    given = (path for flag, path in pairwise(words) if flag in ("-H", "--hostfile"))
    return len(_first_words(next(given, "/job/hostfile")))


def _first_words(path: str | None) -> list[str]:
    if path and os.path.isfile(path):  # reading a pipe would take its contents from the job
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            return [words[0] for line in file if (words := line.partition("#")[0].split())]
    return []


def _guarded(words: list[str]) -> tuple[list[str], bool]:
    """The command with the guard inside the innermost launcher, and whether that is a container."""
    program = os.path.basename(words[0]) if words else ""
    if not words or not is_launcher(words) or program in _IN_SCRIPT:
        return [*_GUARD, *(words or ["COMMAND"])], False
    if program in _CONTAINERS:
        verb = next(index for index, word in enumerate(words) if word in ("run", "exec"))
        where = _after_options(words, verb + 1, _CONTAINERS[program]) + 1
    else:
        where = _after_options(words, 1, _SLURM_SWITCHES)
    inner, is_in_image = _guarded(words[where:])
    return [*words[:where], *inner], is_in_image or program in _CONTAINERS


def _guarded_submission(program: str, words: list[str]) -> list[str] | None:
    """The submitting command with the guard in front of its job; None where the job is in a script."""
    if program == "sbatch":
        return _guarded_wrap(words)
    where = _start_of_job(program, words)
    job = words[where:]
    if len(job) == 1 and " " in job[0]:  # a line for the shell
        return [*words[:where], " ".join([*_GUARD, *job])]
    return [*words[:where], *_guarded(job)[0]] if job else None


def _guarded_wrap(sbatch: list[str]) -> list[str] | None:
    for at, word in enumerate(sbatch):
        flag = "--wrap=" if word.startswith("--wrap=") else ""
        if flag or sbatch[at - 1] == "--wrap":
            return [*sbatch[:at], flag + " ".join([*_GUARD, word.removeprefix(flag)]), *sbatch[at + 1 :]]
    return None


def _start_of_job(program: str, words: list[str]) -> int:
    if program == "qsub":
        return words.index("--") + 1 if "--" in words else len(words)
    where = 1
    while where < len(words) and words[where].startswith("-"):  # bsub's long options have one dash too
        where += 1 if words[where] in _BSUB_SWITCHES.split() else 2
    return where


def _after_options(words: Sequence[str], index: int, switches: str) -> int:
    while index < len(words) and words[index].startswith("-"):
        if words[index] == "--":
            return index + 1
        index += 2 if _takes_next(words[index], switches) else 1
    return index


def _takes_next(word: str, switches: str) -> bool:
    known = switches.split()
    if word.startswith("--"):
        may_be_cut = switches == _SLURM_SWITCHES  # getopt takes any beginning of a name
        return "=" not in word and word not in known and not (may_be_cut and any(s.startswith(word) for s in known))
    # In `-itv`, the first letter that is no switch takes the rest of the word, or else the next word.
    first = next((at for at in range(1, len(word)) if f"-{word[at]}" not in known), None)
    return first == len(word) - 1 and word[-1].isalpha()
