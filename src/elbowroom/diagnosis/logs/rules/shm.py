"""/dev/shm: loaders' batches, semaphores, NCCL's segments and Ray's object store."""

from elbowroom.diagnosis.logs.phrases import Phrase
from elbowroom.diagnosis.logs.rules.model import Context, Rule, death_by_signal

_LOADER = "/dev/shm, the RAM through which DataLoader workers hand over their batches, filled up."
_FEWER_IN_FLIGHT = "Lower num_workers, prefetch_factor or the batch size, so that fewer batches wait there at once."

RULES = [
    Rule(
        "shm",
        "sign",
        """
        unable to {write to|resize|allocate} file </torch_
        unable to allocate shared memory(shm)
        """,
        tag="segment",
        says=_LOADER,
        fixes=(_FEWER_IN_FLIGHT,),
    ),
    Rule(
        "shm",
        "sign",
        """
        Unexpected bus error encountered in worker
        is killed by signal: Bus error
        workers are out of shared memory
        """,
        says=_LOADER,
        also=("memory",),
        fixes=(_FEWER_IN_FLIGHT,),
    ),
    Rule(
        "shm",
        "sign",
        """
        failed to extend /dev/shm/nccl
        Error while creating shared memory segment
        Call to posix_fallocate failed
        """,
        tag="segment",
        says="NCCL could not make its segments in /dev/shm.",
        fixes=("Set NCCL_SHM_DISABLE=1, which avoids /dev/shm at some cost in speed.",),
        out_of_reach=True,
    ),
    Rule(
        "shm",
        "sign",
        """
        {not enough|insufficient|no} {free|} space {in|on|left in|left on|available in} /dev/shm
        /dev/shm {is full|is too small|has insufficient|does not have enough|ran out}
        exceeds /dev/shm size
        {not enough|insufficient} {space for|} shared memory
        shared memory {is|} {exhausted|full}
        could not resize shared memory segment
        Failed to increase the shared memory pool size
        not enough space for a shared-memory backing
        {out of|ran out of|no more} {shm|shared memory}
        {/dev/shm|shm|shm size} {is|} {not enough|not large enough|too small|insufficient|exhausted}
        Not enough space * /dev/shm
        {failed to|unable to|cannot|could not} allocate {a|the|enough|} shared memory
        {interprocess::bad_alloc|共享内存不足}
        check that /dev/shm or the directory you specified has
        """,
        tag="some-shm",
    ),
    Rule(
        "shm",
        "guess",
        "{Bus error|SIGBUS|signal 7|总线错误}",
        *death_by_signal(7),
        tag="sigbus",
        says="The process died of a bus error, most often from a full /dev/shm, or else from a mapped file.",
        also=("disk", "truncated-file"),
        tell="df -h /dev/shm",
    ),
]

CONTEXTS = [
    Context(
        "disk", "line", "EmptyDir volume * {shm|dshm|shared-memory}", cause="shm", strength="sign", out_of_reach=True
    ),
    Context("segment", "line", "No space left on device", cause="shm", strength="proof"),
    Context(
        "segment",
        "traceback",
        "{Permission denied|Read-only file system|Operation not permitted|Function not implemented|File exists}",
        cause="none",
    ),
    Context("sigbus", "line", "{Bus error: 10|EXC_BAD_ACCESS|zsh: bus error|PCIe Bus Error|BUS_ADRALN}", cause="none"),
    Context("sigbus", "traceback", "{memmap|open_memmap|lmdb}", cause="disk", also=("shm", "truncated-file")),
    Context(
        "enospc",
        "call",
        '{File "/Users|/opt/homebrew|Python.framework} * multiprocessing/synchronize.py',
        cause="shm",
        strength="sign",
        says="macOS has run out of named semaphores, so disk space is the wrong thing to check.",
    ),
    Context(
        "enospc",
        "call",
        """
        {SemLock|sem_open|joblib will operate in serial mode}
        multiprocessing{/|\\}synchronize.py
        multiprocess/synchronize.py
        loky/backend/synchronize.py
        multiprocessing/context.py * in {Lock|RLock|Semaphore|BoundedSemaphore|Condition|Event|Queue|SimpleQueue}
        """,
        cause="shm",
        strength="proof",
        says="Semaphores live in /dev/shm and it is full, so disk space is the wrong thing to check.",
        fixes=("See what fills it with `ls -l /dev/shm`; killed jobs leave torch_* and sem.* files behind.",),
    ),
    Context(
        "enospc",
        "line",
        "{/dev/shm|/run/shm|</torch_|shm_open|shmget|semget|/psm_|shared memory}",
        cause="shm",
        strength="proof",
    ),
    Context(
        "enospc",
        "call",
        """
        multiprocessing/{shared_memory|heap|sharedctypes}.py
        {pandarallel|shared_memory|SharedMemory|SharedArray|posix_ipc|shm_broadcast|shmem|shm|plasma}
        torch/multiprocessing/reductions.py
        {_share_fd_|_share_filename_|_new_shared|share_memory_|_new_using_fd|shm_open|boost::interprocess}
        """,
        cause="shm",
        strength="sign",
        also=("disk",),
    ),
    Context(
        "enospc",
        "traceback",
        "joblib/{_memmapping_reducer|pool}.py",
        cause="shm",
        strength="sign",
        says="joblib ran out of room where it hands arrays to its workers, which is usually /dev/shm.",
        also=("disk",),
        fixes=("Point JOBLIB_TEMP_FOLDER at a disk with room.",),
    ),
    Context(
        "enospc sigbus",
        "log",
        Phrase(r"100%\s{1,40}/dev/shm", anchor="devshm"),
        cause="shm",
        strength="sign",
        also=("disk",),
    ),
]
