"""What each cause means and what to do about it anywhere."""

from typing import NamedTuple

from elbowroom.diagnosis.verdict import Cause


class Advice(NamedTuple):
    """What a verdict says of one cause, unless the log shows more."""

    what: str  # a clause, which a place or an activity can follow
    contrast: str  # what it is commonly mistaken for
    less: tuple[str, ...]  # how to need less
    more: str  # how to get more
    guard: str = ""  # what elbowroom would have done
    tell: str = "elbowroom check"  # run where the job ran, it tells this cause from its look-alikes
    more_first: bool = False  # getting more is the easier of the two


_HOLD = "`elbowroom run -- COMMAND` can pause the job at a failed write instead, so that you can make room."
_RAISE = "`elbowroom run -- COMMAND` raises this limit when the job meets it, as far as the system allows."

ADVICE: dict[Cause, Advice] = {
    "disk": Advice(
        "disk space ran out",
        "The full disk may be a different one from the current folder's.",
        ("Delete what you do not need on that disk; `du -xh --max-depth=2 DIR | sort -h` shows what takes the room.",),
        "Write to a larger disk.",
        _HOLD,
    ),
    "quota": Advice(
        "your quota of bytes or files ran out",
        "The disk itself need not be full, so df may show room.",
        ("Delete files, or write outputs and caches to scratch or project space rather than home.",),
        "Ask for a larger quota; `quota -s`, `lfs quota -h DIR` or `mmlsquota` shows the present one.",
        _HOLD,
    ),
    "inodes": Advice(
        "the filesystem ran out of inodes",
        "It can take no more files, although `df -h` shows room.",
        ("Delete small files, or pack them into tar, LMDB or Parquet; `du --inodes -x DIR | sort -n` finds them.",),
        "Use a filesystem with more inodes.",
        _HOLD,
    ),
    "file-size": Advice(
        "one file reached a cap on its size",
        "The disk is not full.",
        ("Write smaller files, for example with max_shard_size.",),
        "Lift the cap with `ulimit -f`, or use a filesystem that has none.",
    ),
    "shm": Advice(
        "shared memory (/dev/shm) filled up",
        "More disk space or GPU memory will not help.",
        ("Use fewer worker processes, for example by lowering num_workers.",),
        "Enlarge /dev/shm, with `docker run --shm-size=8g` or, in Kubernetes, an emptyDir with medium: Memory.",
        "`elbowroom run -- COMMAND` lets data loaders and semaphores work with a small /dev/shm, and needs no root.",
        tell="df -h /dev/shm",
        more_first=True,
    ),
    "memory": Advice(
        "host RAM, or the job's share of it, ran out",
        "That is the machine's main memory, not a GPU's.",
        ("Hold less in memory at once: use fewer workers or smaller batches, or stream the data.",),
        "Give the job more RAM.",
        "`elbowroom run -- COMMAND` puts memory that does not fit on disk, so the job slows down instead of dying.",
        tell="",
    ),
    "gpu-memory": Advice(
        "the GPU's memory ran out",
        "That is the device's own memory, not host RAM.",
        (
            "Lower the batch size, sequence length or image size; gradient accumulation keeps the effective batch.",
            "Use mixed precision or gradient checkpointing, or shard the model over several GPUs.",
        ),
        "Use a GPU with more memory.",
        tell="",
    ),
    "open-files": Advice(
        "the process reached its limit of open files",
        "Sockets, pipes and shared tensors count as files too.",
        ("Close files and writers that are opened in a loop.",),
        "Raise the limit with `ulimit -n $(ulimit -Hn)` before you start the job.",
        _RAISE,
        more_first=True,
    ),
    "processes": Advice(
        "no more threads or processes could be started",
        "The limit (`ulimit -u`, or pids.max) counts threads, also those left by earlier runs.",
        ("Set OMP_NUM_THREADS and OPENBLAS_NUM_THREADS to 1, and lower the number of workers.",),
        "Raise the limit with `ulimit -u $(ulimit -Hu)`, or with a container's --pids-limit.",
        _RAISE,
    ),
    "memory-maps": Advice(
        "the process reached the limit on mappings (vm.max_map_count)",
        "That can happen with plenty of RAM free.",
        ("Keep fewer mappings: clone tensors kept from batches, merge small mapped files, or use jax.clear_caches().",),
        "Ask an administrator to run `sysctl vm.max_map_count=1048576`.",
        tell="wc -l /proc/PID/maps; sysctl vm.max_map_count",
    ),
    "inotify": Advice(
        "the limit on file watches (inotify) was reached",
        "Whatever the message says, neither disk space nor open files ran out.",
        ("Watch fewer files: turn off auto-reload, and keep data folders out of the editor's workspace.",),
        "As root, run `sysctl fs.inotify.max_user_watches=524288 fs.inotify.max_user_instances=1024`.",
        tell="sysctl fs.inotify",
        more_first=True,
    ),
    "locked-memory": Advice(
        "the limit on locked (pinned) memory was reached",
        "That can happen with plenty of RAM free.",
        (),
        "Lift the limit with `ulimit -l unlimited` where the job starts, or with memlock in /etc/security/limits.conf.",
        tell="ulimit -l",
    ),
    "truncated-file": Advice(
        "the job read a file that ends too early",
        "A full disk or a kill may have cut a save or a download short.",
        ("Download or make the file again, on a disk with room, or use the checkpoint before it.",),
        "To find out what cut it short, run `elbowroom explain` on the log of the job that wrote it.",
        tell="ls -l FILE",
    ),
}
