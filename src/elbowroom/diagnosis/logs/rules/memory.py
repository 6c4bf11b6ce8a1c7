"""Host RAM: allocations that fail, and the many killers of a process that takes too much."""

from elbowroom.diagnosis.logs.phrases import Around, Phrase
from elbowroom.diagnosis.logs.rules import translated
from elbowroom.diagnosis.logs.rules.model import Context, Rule, death_by_signal, errno_wordings

_WHO_KILLED = "dmesg -T | grep -i 'killed process'"

_KILLED = "The job was killed for using too much host RAM."
_RAY = ("Run fewer tasks at once (raise num_cpus for each), hold fewer objects, or use nodes with more RAM.",)

RULES = [
    Rule(
        "memory",
        "proof",
        """
        Detected # oom{-|_}kill event
        Detected # oom{-|_}kill events
        {Out of memory|Memory cgroup out of memory}: {Kill|Killed} process
        oom-kill:constraint
        invoked oom-killer
        {Reason:|reason"|reason':|reason":} {"|'|}OOMKilled
        """,
        tag="oom-kill",
        says="The job was killed for using more host RAM than its own limit or the machine allows.",
    ),
    # These killers watch a number of their own, and act before the kernel would.
    Rule(
        "memory",
        "proof",
        """
        exceeded {virtual|} memory limit (# > #), being killed
        TERM_MEMLIMIT: job killed
        job killed: {mem|vmem|pmem} * exceeded limit
        killed by YARN for exceeding {physical|} memory limits
        is running beyond {physical|virtual} memory limits
        killed due to the node running low on memory
        node was low on resource: memory
        Job has gone over {cgroup|} memory limit of
        """,
        tag="oom-kill",
        says=_KILLED,
        out_of_reach=True,
    ),
    Rule(
        "memory",
        "proof",
        """
        The paging file is too small
        Couldn't open shared {file mapping|event} * error code: <1455>
        """,
        translated.PAGING_FILE,
        says="Windows ran out of RAM and paging file together; no library is broken.",
        fixes=(
            "Enlarge the paging file (System Properties, Advanced, Performance), or lower num_workers: each worker "
            "loads its own torch.",
        ),
        out_of_reach=True,
    ),
    Rule(
        "memory",
        "proof",
        """
        DefaultCPUAllocator: {can't allocate|not enough} memory
        Unable to allocate * for an array with shape
        ArrowMemoryError: {malloc|realloc} of size
        """,
        tag="allocation",
    ),
    Rule(
        "memory",
        "sign",
        """
        OutOfMemoryError: {Java heap space|GC overhead limit|Direct buffer|Metaspace|Requested array}
        {java.lang.OutOfMemoryError|SparkOutOfMemoryError}
        """,
        says="The JVM reached its own memory limit, though the machine may have RAM to spare.",
        fixes=("Raise -Xmx (in Spark, spark.driver.memory or spark.executor.memory), or use more partitions.",),
        out_of_reach=True,
    ),
    Rule(
        "memory",
        "sign",
        "{JavaScript|JS} heap out of memory\nIneffective mark-compacts\nERR_WORKER_OUT_OF_MEMORY",
        says="Node reached its own limit on the heap, though the machine may have RAM to spare.",
        fixes=("Raise that limit with export NODE_OPTIONS=--max-old-space-size=8192 (in MB).",),
        out_of_reach=True,
    ),
    Rule(
        "memory",
        "sign",
        "vector memory {exhausted|limit of}",
        says="R reached its own limit on vector memory.",
        fixes=("Raise that limit with R_MAX_VSIZE=100Gb in ~/.Renviron, or work on less data at once.",),
        out_of_reach=True,
    ),
    Rule(
        "memory",
        "sign",
        "Worker * exceeded #% memory budget\nworth of input dependencies, but worker",
        says="A Dask worker passed its memory_limit.",
        fixes=("Give each worker more memory (a higher memory_limit, or fewer workers), or use smaller chunks.",),
        out_of_reach=True,
    ),
    Rule(
        "memory",
        "sign",
        "ObjectStoreFullError\nobject store is full",
        says="Ray's object store, a fixed share of RAM, is full.",
        also=("shm", "disk"),
        fixes=("Raise object_store_memory, or hold fewer object references at once.",),
        tag="object-store",
        out_of_reach=True,
    ),
    Rule(
        "memory",
        "sign",
        "# Workers (tasks / actors) killed due to memory pressure",
        tag="retried",
        says="Ray killed workers because their node was low on host RAM.",
    ),
    Rule(
        "memory",
        "sign",
        """
        {OOMKilled|OOM killed|oom-killed|OOM-kill event|oom_reaper: reaped|Failed with result 'oom-kill'}
        {RayOutOfMemoryError|ray.exceptions.OutOfMemoryError|TERM_MEMLIMIT|MemoryLimitExceeded}
        {killed|terminated} {by|due to|because of} {the|an|} {OOM|memory pressure|high memory usage|low memory}
        {earlyoom|systemd-oomd} * {sending SIGTERM|sending SIGKILL|Killed}
        task{|s} * Out Of Memory
        Exceeded {job|step} memory limit
        {SystemOOM|System OOM encountered|memsw limit exceeded|MEMORY_LIMIT_EXCEEDED|Worker node is out of memory}
        {OOM command not allowed|Runtime.OutOfMemory|Replicas low on memory}
        {exceeded|exceeds|gone over|over} {its|the|your|} {cgroup|} memory {limit|quota}
        {exceeded|exceeds} {hard limit "h_vmem"|job hard limit "h_vmem"|request_memory}
        memory {usage|} limit {exceeded|reached}
        session crashed after using all available RAM
        tried to allocate more memory than is available
        use an instance type with more memory
        run out of application memory
        {low on resource:|had condition:} [MemoryPressure]
        {mem|vmem} #kb exceeded limit
        {exceeded resource|due to exceeding} {mem|vmem}
        exceeds job hard limit "{h_vmem|h_rss|s_vmem|m_mem_free}"
        {per-process-limit|memorystatus: killing}
        """,
        Phrase(r"(?<![\w-])out_of_me(?:mory|\+)(?![\w=])", anchor="outofme"),
        tag="memory-cap",
    ),
    Rule(
        "memory",
        "sign",
        *errno_wordings(12),
        translated.NO_MEMORY,
        """
        {Cannot|Can't|Could not|Couldn't|Unable to|Failed to} allocate {enough|sufficient|} memory
        ENOMEM
        """,
        tag="enomem",
    ),
    Rule(
        "memory",
        "sign",
        """
        {std::bad_alloc|St9bad_alloc|bad allocation}
        {WinError 1455|WinError 8|os error 1455|STATUS_NO_MEMORY|E_OUTOFMEMORY}
        {page file|pagefile|paging file|swap file} {is|} too small
        {0x8007000E|0x800705AF|0xC0000017|0xC000012D|WinError 14|error code: <1455>}
        $ Torch: unable to mmap memory
        {mem_buffer != NULL|bytes_allocated cap exceeded}
        memory allocation of # bytes failed
        {malloc|realloc|calloc} of size # failed
        {malloc|calloc|realloc|posix_memalign|aligned_alloc}{()|} failed
        posix_memalign * 12 vs 0
        Failed to allocate # bytes
        Unable to allocate # {KiB|MiB|GiB|TiB|PiB}
        cannot allocate vector of size
        insufficient memory for the Java Runtime
        Not enough {memory resources|storage} {are|is} available
        $ Torch: not enough memory
        Ran out of memory * host
        Memory allocation still failed after
        Native memory allocation * failed
        tcmalloc: large alloc # bytes == (nil)
        {could not|cannot|can't|unable to|failed to} {allocate|alloc|malloc} # {bytes|KB|MB|GB|KiB|MiB|GiB}
        {Insufficient system resources exist|failed to map segment from shared object|could not extend Vector}
        """,
        Phrase("memoryerror(?<!outofmemoryerror)", anchor="memoryerror"),  # torch and Ray use the longer name too
        tag="allocation",
    ),
    Rule(
        "memory",
        "sign",
        """
        {out of|not enough|insufficient} {host|system|free|CPU|} {memory|RAM}
        {OutOfMemoryError|OutOfMemoryException|OutOfMemory}
        {ERROR_OUT_OF_MEMORY|OUT_OF_HOST_MEMORY}
        memory allocation {failed|failure|error}
        {don't|doesn't|not|unlikely to} {have|be} enough {free|} {memory|RAM}
        requires more system memory
        {memory|RAM} * could not be allocated
        {memory|RAM} {is|was|} {exhausted|insufficient|not enough}
        {Error allocating memory|Unable to get memory|allocation of memory failed|OOM error|内存不足}
        """,
        tag="some-memory",
        also=("gpu-memory",),
    ),
    Rule(
        "memory",
        "symptom",
        # However a library words it: an allocation failed, and the line does not say that it was of something else.
        """
        {unable to|failed to|fail to|fails to|cannot|can not|can't|could not|couldn't} {allocate|alloc|malloc}
        {error|failed|failure|exception} {in|while|when|during|} {allocating|allocation|malloc}
        {allocation|alloc} {failed|failure|error}
        memory allocation of * failed
        """,
        Around("alloc", lead="status ", trail=" failed"),
        tag="some-allocation",
        also=("gpu-memory",),
    ),
    Rule(
        "memory",
        "warning",
        "Allocation of # exceeds #% of {free|} system memory",
        "{Unmanaged memory use is high|Memory use is high but worker has no data|memory usage. Pausing worker}",
        "hit memory limit at least once during execution",
    ),
    Rule("none", "symptom", "tcmalloc: large alloc", tag="large-alloc"),
    Rule(
        "memory",
        "guess",
        "{potential root causes.|common causes include:} (1) The process",
        tag="ray-vanished",
        says="A Ray worker vanished, most often for lack of host RAM.",
        tell=_WHO_KILLED,
    ),
    Rule(
        "memory",
        "symptom",
        # A shell's notice: the word ends a line and follows no other word, or it stands between a pid and a command.
        Phrase(
            r"killed(?:(?<![a-z,] killed)|(?<=\dz killed)|(?<= f killed))"
            r"(?<![a-z_]killed)(?:: 9)?[ \t*`\"']{0,80}(?=[\r\n])",
            anchor="killed",
        ),
        Phrase(r"killed(?:(?<=\d\d killed)|(?<=  killed)|(?<=sh: killed))(?! by| due| process)(?=[\s:])", anchor="kil"),
        *death_by_signal(9),
        """
        {killed|terminated|exited|died} {by|with|on|from|due to} {a|} {signal|signal:|} {SIGKILL|Killed}
        {killed|terminated|exited|died} {by|with|on|from|due to} signal {9|-9}
        {Signals.SIGKILL: 9|Signal 9 (SIGKILL)|Signal 9 (Killed)|SIGKILL(-9)|signal: killed|signal: 9|was sent SIGKILL}
        Killed signal terminated program
        Killed (signal 9)
        {Negsignal.SIGKILL|9(SIGKILL)|SIGKILL (Forced quit)}
        = EXIT CODE: 9
        internal compiler error: Killed
        exited with status signal 9
        {Exited (137)|exited with 137|non-zero code: 137|Error 137|status=9/KILL|SIGKILL received|received SIGKILL}
        {已杀死|Getötet|Processus arrêté|Убито|Terminado (killed)|強制終了|죽었음}
        """,
        tag="sigkill",
        says="The job was killed with SIGKILL, as the kernel does when host RAM runs out.",
        tell=_WHO_KILLED,
    ),
    Rule(
        "memory",
        "guess",
        """
        DataLoader worker (pid(s) * exited unexpectedly
        A worker process managed by the executor was unexpectedly terminated
        One of the subprocesses has abruptly died during map
        A process in the process pool was terminated abruptly
        KilledWorker:
        Python worker exited unexpectedly (crashed)
        {kernel appears to have died|Kernel crashed while executing|DeadKernelError|kernel died unexpectedly}
        {The kernel has died|Kernel died while waiting|Your session crashed|The Python kernel is unresponsive}
        {daemon disappeared unexpectedly|starves it for CPU/Memory|did not deliver a result|did not deliver results}
        enforced h_rt, h_cpu, or h_vmem limit
        """,
        tag="vanished",
        says="A process died with no message, as it does when host RAM runs out or C code crashes.",
        tell=_WHO_KILLED,
    ),
]

CONTEXTS = [
    Context(
        "large-alloc",
        "log",
        "{KernelRestarter|kernel has died|session crashed}",
        Phrase(r"\^c(?=\s*\Z)", anchor="c"),
        cause="memory",
        says="A large allocation was the last sign of life, and Colab shows a kill for RAM as ^C or a restart.",
    ),
    Context(
        "sigkill vanished",
        "log",
        """
        DUE TO {TIME LIMIT|PREEMPTION|NODE FAILURE|JOB REQUEUE}
        {TERM_RUNLIMIT|TERM_OWNER|DeadlineExceeded|KeyboardInterrupt|WORKER TIMEOUT|failed liveness probe}
        {Control-C detected|srun: forcing job termination|srun: sending Ctrl-C}
        job killed: walltime
        CANCELLED by #
        {Liveness probe failed|job killed: cput|job killed: ncpus|exceeds job hard limit "h_rt"|was preempted}
        {kill -9|kill -KILL|docker kill|docker stop|scancel}
        forcefully exiting via
        OOMKilled{"|'|}: false
        """,
        Phrase(r"\*\*\* job \d{1,12} on \S{1,80} cancelled at \S{1,30} \*\*\*", anchor="cancelled at"),
        cause="none",
    ),
    Context(
        "ray-vanished", "log", "{Fatal Python error|Segmentation fault|SIGSEGV received|Check failed}", cause="none"
    ),
    Context(
        "vanished",
        "log",
        "{Segmentation fault|segmentation fault encountered|SIGSEGV|SIGABRT|freeze_support|Can't get attribute}",
        "{Can't pickle|signal: Aborted|Illegal instruction|signal: Terminated}",
        "{finished its bootstrapping phase|Initializing libiomp5md|ExitCode: 3221225477}",
        "{undefined symbol|Could not locate zlibwapi}",
        cause="none",
    ),
    Context(
        "enomem allocation some-memory some-allocation",
        "line",
        "{in static TLS block|Input/output error|Invalid argument|Permission denied|Operation not permitted}",
        cause="none",
    ),
    Context(
        "some-allocation",
        "line",
        "{port|ports|IP|address|allocate resources}",
        "{job|jobs|node|nodes|CPUs|GPUs|tty|pty|terminal|id|channel|shard|hugepages}",
        "{sbatch|salloc|srun|space|blocks|inode|necessary resources|PASID}",
        cause="none",
    ),
    Context(
        "enomem",
        "call",
        "{popen_fork.py|os.fork|_execute_child|fork}",
        says="Host RAM was too short to fork: the kernel wants room for a second copy of a large process.",
        fixes=("Use fewer workers, start them before the data is loaded and keep them, or add RAM or swap.",),
        out_of_reach=True,
    ),
    Context(
        "memory",
        "line",
        "{RayOutOfMemoryError|ray.exceptions.OutOfMemoryError|node running low on memory|due to memory pressure}",
        fixes=_RAY,
        out_of_reach=True,
    ),
    Context(
        "memory-cap some-memory",
        "line",
        "{hold|held|PBS|LSF|TERM_MEMLIMIT|h_vmem|h_rss|vmem|MemoryPressure|nodes are available|earlyoom|systemd-oomd}",
        "{maxmemory|maxResultSize|requires more system memory|duckdb|fatal error: runtime}",
        out_of_reach=True,
    ),
    Context(
        "allocation enomem",
        "line",
        Phrase(r"allocate (?:[\d.]{1,9} eib|\d{19,24} bytes)", anchor="allocate"),
        cause="none",
        says="The job asked for exabytes of RAM, which points to a corrupt size and not to a full machine.",
        fixes=("Check where that size comes from: a damaged file, a negative number, or a rank that is out of step.",),
    ),
    # What the job was doing says what to make smaller.
    Context(
        "allocation enomem",
        "line",
        Phrase(r"allocate (?:[\d.]{1,9} [tpe]ib|\d{3}\.? gib|\d{12,24} bytes)", anchor="allocate"),
        says="One array was asked for that is far larger than the host's RAM.",
        fixes=("Check that array's shape; if it is right, work in chunks, or use a sparse matrix or a smaller dtype.",),
        out_of_reach=True,
    ),
    Context(
        "memory",
        "traceback",
        "{DataLoader worker|_worker_loop|_utils/fetch.py|_utils\\fetch.py}",
        during="while DataLoader workers were loading batches",
        fixes=(
            "Lower num_workers, prefetch_factor or the batch size.",
            "Keep the dataset's index in numpy or Arrow arrays rather than Python lists, which each worker copies.",
        ),
    ),
    Context(
        "memory",
        "traceback",
        "{cc1plus|cicc|ninja: build stopped|Building wheel for|_run_ninja_build|could not compile|collect2}",
        during="while code was being compiled",
        fixes=("Compile fewer files at once (MAX_JOBS=2, make -j2), or install a prebuilt wheel.",),
    ),
    Context(
        "memory",
        "traceback",
        "{Loading checkpoint shards|Loading safetensors checkpoint|from_pretrained|load_state_dict|llama_model_load}",
        "{requires more system memory|safetensors/torch.py|CPU buffer}",
        during="while a model was being loaded",
        fixes=("Load the model in half precision or quantised, and with low_cpu_mem_usage=True.",),
    ),
    Context(
        "memory",
        "traceback",
        "{abruptly died during map|arrow_dataset.py|arrow_writer.py|num_proc=#}",
        during="while a data set was being processed",
        fixes=("Lower num_proc, batch_size and writer_batch_size in map().",),
    ),
    Context(
        "memory",
        "traceback",
        "{concurrent.futures.process|TerminatedWorkerError|multiprocessing/pool.py|joblib/parallel.py}",
        during="in a pool of workers",
        fixes=("Use fewer workers (n_jobs, max_workers), since each holds a copy of the data.",),
    ),
    Context(
        "memory",
        "traceback",
        "{read_csv|read_json|Error tokenizing data|read_parquet}",
        during="while a table was being read",
        fixes=("Read it in chunks (chunksize), or with fewer columns and smaller dtypes.",),
    ),
    Context(
        "sigkill",
        "traceback",
        "{Collecting torch|Collecting tensorflow|Installing collected packages}\nDownloading * .whl",
        fixes=("Install with `pip install --no-cache-dir`, since pip holds a wheel in RAM to cache it.",),
    ),
    Context(
        "sigkill",
        "traceback",
        "{Fetching # files|Downloading (incomplete total|snapshot_download|xet_get}",
        fixes=(
            "Download with smaller buffers: set HF_HUB_DISABLE_XET=1 (or uninstall hf_xet), and lower max_workers.",
        ),
    ),
]
