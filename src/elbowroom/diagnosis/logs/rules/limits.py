"""The kernel's counted limits: descriptors, processes, mappings, watches and locked pages."""

from elbowroom.diagnosis.logs.phrases import Phrase
from elbowroom.diagnosis.logs.rules import translated
from elbowroom.diagnosis.logs.rules.model import Context, Rule, errno_wordings

_SHARE_BY_NAME = (
    "Call torch.multiprocessing.set_sharing_strategy('file_system'), or copy what you keep from a batch (.clone())."
)

RULES = [
    Rule(
        "inotify",
        "proof",
        """
        inotify {watch|instance} limit reached
        System limit for number of file watchers reached
        {upper|user} limit {on|of|on the number of|on the total number of} inotify {watches|instances}
        """,
    ),
    Rule(
        "inotify",
        "sign",
        "OS file watch limit reached\ninotify resources exhausted\nFailed to add * inotify watch limit\nMaxFilesWatch",
    ),
    Rule(
        "inotify",
        "guess",
        "{unable to|failed to|cannot|could not} {watch path|watch directory|add watch|add a watch|add inotify watch}",
        tag="watch",
        says="A file watcher failed, most often because the limit on watches was reached.",
        tell="sysctl fs.inotify",
    ),
    Rule(
        "open-files",
        "proof",
        "Too many open files in system",
        tag="emfile",
        says="The whole machine ran out of file handles, so raising `ulimit -n` will not help.",
        fixes=("End the processes that hold them (`lsof` lists them), or, as root, run `sysctl fs.file-max=2097152`.",),
        out_of_reach=True,
    ),
    Rule("open-files", "proof", "Too many open files", tag="emfile"),
    Rule(
        "open-files",
        "sign",
        "received 0 items of ancdata",
        says="The process ran out of file descriptors, of which each tensor from a loader's worker holds one.",
        fixes=(_SHARE_BY_NAME,),
    ),
    Rule(
        "open-files",
        "sign",
        *errno_wordings(24),
        translated.TOO_MANY_FILES,
        """
        {EMFILE|ENFILE}
        {out of|no more|no free|too many|too many open} file {descriptors|handles}
        No file descriptors available
        filedescriptor out of range in select
        file-max limit # reached
        Too many fds
        all {#|} connections are in use
        {open file|open files|file descriptor|file handle|fd} limit {has been|was|is|} {reached|exceeded}
        {reached|exceeded|hit} the {open file|open files|file descriptor|file handle} limit
        Too many files {are|were|have been|} {open|opened}
        """,
        tag="emfile",
    ),
    Rule(
        "open-files",
        "guess",
        Phrase(r"in read-write mode(?![:\w])", anchor="in read-write mode"),
        says="torch could not open a shared memory object, most often for lack of file descriptors.",
        also=("shm",),
        fixes=(_SHARE_BY_NAME,),
        tell="ulimit -n; df -h /dev/shm",
    ),
    Rule(
        "memory-maps",
        "sign",
        """
        max_map_count * {too low|exceeded|reached}
        {exceeded|reached|increase|increasing|raise} {the|} {vm.|}max_map_count
        too many {memory|} {mappings|memory maps|mmaps}
        OutOfMemoryError: Map failed
        """,
        also=("memory",),
    ),
    Rule(
        "memory-maps",
        "sign",
        # A mapping of under 100 MB is not refused for lack of RAM: the kernel only promises the pages.
        Phrase(r"unable to mmap \d{1,8} bytes from file[^\r\n]{0,300}cannot allocate", anchor="bytes from file"),
        "LLVM compilation error: Cannot allocate memory\n{allocate|release}MappedMemory failed",
        "LLVM ERROR: Unable to allocate section memory",
        Phrase(r"\(mmap\) failed to map \d{1,6} bytes", anchor="mmap failed to map"),
        also=("memory",),
    ),
    Rule(
        "locked-memory",
        "sign",
        """
        {ibv_reg_mr|ibv_reg_mr_iova2|ibv_create_cq|ibv_create_qp|mlock|mlockall} * Cannot allocate memory
        Call to ibv_reg_mr{_iova2|} failed
        {failed|unable} to {mlock|lock memory|lock JVM Memory}
        {RLIMIT_MEMLOCK|memlock limit|max locked memory|locked memory limit} * {too low|too small|exceeded|reached}
        {increase|increasing|raise} {the|} {RLIMIT_MEMLOCK|memlock|locked memory limit}
        Please set max locked memory
        error while trying to allocate some locked memory
        """,
        tag="mlock",
        also=("memory",),
    ),
    Rule(
        "locked-memory",
        "guess",
        "{ibv_create_cq|ibv_create_qp|ibv_reg_mr} * failed\nFailed to create a completion queue",
        tag="mlock",
        says="InfiniBand could not set up a queue or buffer, most often because of the limit on locked memory.",
        tell="ulimit -l",
    ),
    Rule("locked-memory", "warning", "RLIMIT_MEMLOCK is # bytes"),
    Rule("processes", "proof", "fork rejected by pids controller"),
    Rule(
        "processes",
        "sign",
        """
        can't start new thread
        pthread_create{()|} {failed|has failed|error}
        {return code from|failed in|error in} pthread_create
        {unable to|failed to|cannot|can't|could not|couldn't} {create|spawn|start} {a|} {new|} {native|OS|} thread
        fork: {retry:|} {Resource temporarily unavailable|No child processes}
        {cannot|can't|unable to|failed to} fork
        {fatal error: newosproc|thread exhaustion|tried to allocate too many memory regions}
        {thread|pid|pids|nproc} limit {has been|was|is|} {reached|exceeded}
        {reached|exceeded|hit} the {thread|process|pid|nproc} limit
        {thread creation|creating thread|spawning thread} {has|} failed
        System unable to allocate necessary resources for OMP thread
        {thread constructor failed|ThreadPoolBuildError * WouldBlock|low on resource: pids}
        {low on resource:|had condition:} [PIDPressure]
        {spawn|pthread_create|uv_thread_create} * EAGAIN
        """,
        Phrase("omp: error #34", anchor="omp error"),
        tag="thread",
        also=("memory",),
    ),
    Rule("none", "sign", "Resource temporarily unavailable\nEAGAIN\n资源暂时不可用", *errno_wordings(11), tag="eagain"),
]

CONTEXTS = [
    Context(
        "thread",
        "log",
        "{pthread_create|clone|clone3|thread} * {Operation not permitted|EPERM}",
        cause="none",
        says="The job was forbidden to start a thread, as under an old Docker's seccomp profile; nothing ran out.",
        fixes=("Update Docker and libseccomp on the host, or use an image with a glibc older than 2.34.",),
    ),
    Context(
        "enospc emfile",
        "call",
        "{inotify|inotify_add_watch|inotify_init|add_watch|add_watcher|fsnotify|FSWatcher|watchdog/observers}",
        "ENOSPC: watch\non device, watch\nwatch * ENOSPC\nFailed to add * watch",
        cause="inotify",
        strength="sign",
    ),
    Context("watch", "line", "{No such file|not exist|Permission denied|ENOENT|EACCES}", cause="none"),
    Context(
        "thread",
        "line",
        "{interpreter shutdown|already started|thread local|Invalid argument}",
        cause="none",
    ),
    Context(
        "thread",
        "line",
        "{Cannot allocate memory|not enough memory|paging file}",
        cause="memory",
        also=("processes", "memory-maps"),
    ),
    Context(
        "mlock",
        "line",
        "{Invalid argument|Bad address|Operation not supported|Input/output error|No such device}",
        cause="none",
    ),
    Context(
        "eagain",
        "call",
        """
        {fork|os.fork|popen_fork.py|_execute_child|_fork_exec|fork_exec|spawnv_passfds|posix_spawn|fork/exec}
        {pthread|OMP|std::system_error|thread pool|ThreadPool|spawn|Cannot run program|failed to execute}
        {create|creating|start|starting|launch|spawning} {a|} {new|worker|} {thread|threads|process}
        {what():|thread:|RuntimeError:} Resource temporarily unavailable
        """,
        cause="processes",
        also=("memory",),
    ),
    # These calls pin pages, and report the limit on that as a lack of memory.
    Context(
        "enomem some-allocation",
        "line",
        "{ibv_|fi_mr_reg|io_uring|mlock|memlock|allocate MR|register memory|registering memory|memory registration}",
        "{libfabric|EFA|NET/OFI|NET/IB|rdma|openib|infiniband|mlx5|verbs}",
        cause="locked-memory",
        also=("memory",),
    ),
    # C++ prints the exception's type and its text on separate lines.
    Context("eagain", "traceback", "std::system_error", cause="processes", also=("memory",)),
    # From Python, with nothing to show that it came from a socket, a pipe or a lock, it is mostly a failed fork.
    Context(
        "eagain",
        "traceback",
        "{lock|flock|socket|recv|send|read|write|fcntl|ssl|zmq|select|connect|print|flush|accept|h5py|pipe|stdout}",
        cause="none",
    ),
    Context("eagain", "line", "BlockingIOError: [Errno 11] Resource", cause="processes", strength="guess"),
    Context(
        "emfile",
        "traceback",
        "{Communication with the workers is no longer possible|torch/multiprocessing/reductions.py|</torch_}",
        fixes=(_SHARE_BY_NAME,),
    ),
    Context(
        "enomem",
        "log",
        "max_map_count",
        cause="memory-maps",
        also=("memory",),
    ),
    # The pages of a mapped file can always be dropped again, so a small one is not refused for lack of RAM.
    Context(
        "enomem",
        "line",
        Phrase(
            r"m?map(?:ping)? (?:of |the )?file\b[^\r\n]{0,300}?"
            r"(?:\b(?:length|len|size)[ :=]{1,3}\d{1,8}(?![.,]?\d| ?[kmgt]i?b?\b)|(?<![\d.,])\d{1,8} bytes)",
            anchor="file",
        ),
        cause="memory-maps",
        also=("memory",),
    ),
    Context("enomem", "call", "{mmap|memmap|mprotect|munmap|memory_map|memory mapping}", also=("memory-maps",)),
]
