"""Where a job ran and on what accelerator, as far as its log shows, and the settings that give it more room there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from elbowroom.diagnosis.logs.log import Log
from elbowroom.diagnosis.logs.phrases import Phrase, Phrases
from elbowroom.diagnosis.logs.rules import translated
from elbowroom.diagnosis.verdict import Cause


class Platform(NamedTuple):
    """A system, scheduler or service that a job can run on."""

    signs: Phrases
    fixes: Mapping[Cause, str]  # how to get more room here; "" where there is none to be had
    is_linux: bool = True
    tell_kill: str = ""  # the command that says who killed a job
    rations_memory: bool = False  # a job gets the RAM that it asks for, so asking for more comes first
    unless: Phrases = Phrases()


_LINUX_FRAME = Phrases('File "/{usr/lib|usr/local/lib|opt/conda|home|root|workspace|app}/')


def _scheduler(signs: str, fixes: Mapping[Cause, str], tell_kill: str = "") -> Platform:
    return Platform(Phrases(signs), fixes, tell_kill=tell_kill, rations_memory=True)


# A service runs on Kubernetes, which runs containers, so the outermost layer comes first: it has the user's settings.
PLATFORMS = [
    Platform(
        Phrases(
            "{WinError|paging file|pagefile|\\site-packages\\|DLL load failed}",
            translated.PAGING_FILE,
            Phrase(r"(?<![a-z])[c-h]:\\(?=\w)", anchor=""),
        ),
        {
            "memory": "Enlarge the paging file (System Properties, Advanced, Performance), on a drive with room.",
            "disk": "Free room on that drive, or write elsewhere. TEMP and caches are on C: unless moved.",
            "open-files": "",
            "file-size": "Use an NTFS or exFAT drive, since FAT32 allows only 4 GB a file.",
            "processes": "",
        },
        is_linux=False,
        tell_kill="eventvwr (System log, Resource-Exhaustion-Detector)",
        unless=_LINUX_FRAME,
    ),
    Platform(
        Phrases("{/opt/homebrew/|/var/folders/|Python.framework/|MPS backend|Killed: 9}", 'File "/Users/'),
        {
            "shm": "Restart macOS, which frees the semaphores and segments that killed jobs have left behind.",
            "open-files": "macOS allows 256 open files by default: run `ulimit -n 10240` first.",
        },
        is_linux=False,
        tell_kill="log show --last 1d | grep memorystatus",
    ),
    _scheduler(
        "{sagemaker|/opt/ml/|UnexpectedStatusException|AlgorithmError|Error for Training job|an instance type with}",
        {
            "memory": "Choose an instance type with more memory.",
            "disk": "Raise SageMaker's volume_size (VolumeSizeInGB), and keep checkpoints out of /opt/ml/model.",
            "shm": "Choose a larger instance type, since SageMaker sizes /dev/shm by it.",
        },
    ),
    _scheduler(
        "{workerpool#|aiplatform|Vertex AI|The replica master|The replica worker|Replicas low on}",
        {
            "memory": "Choose a machine type with more memory (highmem) in the job's worker pool.",
            "disk": "Raise boot_disk_size_gb in the job's worker pool, or write to the bucket under /gcs.",
        },
    ),
    _scheduler(
        "{azureml|AzureMLCompute|/mnt/batch/tasks|VM Sku}",
        {
            "memory": "Choose a VM size with more memory.",
            "disk": "Choose a VM size with a larger disk, or mount the data rather than download it.",
            "shm": "Raise shm_size in the job's resources.",
        },
    ),
    Platform(
        Phrases("{/home/runner/|hosted runner|The runner will stop|Process completed with exit code}"),
        {"disk": "Free room on the runner first (remove its preinstalled dotnet and Android), or use a larger one."},
    ),
    Platform(
        Phrases("/kaggle/\nYour notebook tried to"),
        {"shm": "", "disk": "Kaggle caps /kaggle/working: keep only results there, and the rest in /tmp."},
    ),
    Platform(
        Phrases("{/content/drive|/content/gdrive|google.colab|google/colab|Your session crashed}", 'File "/content/'),
        {
            "shm": "",
            "memory": "Switch to a high-RAM runtime.",
            "quota": "Free room on Google Drive, and empty its bin too: deleted checkpoints count until then.",
        },
    ),
    _scheduler(
        "{nextflow|Error executing process|terminated with an error exit status|snakemake|Error in rule}",
        {"memory": "Give that step more memory in the workflow: its memory directive, or mem_mb in Snakemake."},
    ),
    _scheduler(
        "{by YARN|ExecutorLostFailure|memoryOverhead|running beyond physical|Python worker exited unexpectedly}",
        {"memory": "Raise spark.executor.memoryOverhead: Python workers live outside the JVM's heap."},
    ),
    _scheduler(
        """
        {kubelet|kubectl|kubepods|kubernetes|ephemeral-storage|Last State:|Reason: OOMKilled|Reason: Evicted}
        {node was low on resource|node had condition|nodes are available|OOMKilled (exit code|Pod was rejected|pod.go}
        {pod|pods} * {OOMKilled|evicted}
        EmptyDir volume
        """,
        {
            "shm": "Mount an emptyDir with medium: Memory at /dev/shm; it counts against the pod's memory limit.",
            "memory": "Raise the container's resources.limits.memory and resources.requests.memory.",
            "disk": "Enlarge the pod's volume or the node's disk, or free room there (old images, logs).",
        },
        "kubectl describe pod POD",
    ),
    _scheduler(
        "{slurmstepd|srun:|sbatch|slurm_script|SLURM_JOB_ID|sacct|JobID * MaxRSS|oom_kill event in StepId}",
        {
            "memory": "Ask Slurm for more memory with --mem; `sacct -j JOBID -o MaxRSS,ReqMem` shows what it used.",
            "shm": "Delete what your jobs left in the node's /dev/shm, and raise --mem, which it counts against.",
            "locked-memory": "Set `ulimit -l unlimited`, and submit with --propagate=NONE so that Slurm keeps it.",
        },
        "sacct -j JOBID -o State,MaxRSS,ReqMem",
    ),
    _scheduler(
        "{TERM_MEMLIMIT|TERM_SWAP|LSBATCH|LSF System}",
        {"memory": "Ask LSF for more memory with bsub -M and -R 'rusage[mem=...]'."},
        "bhist -l JOBID",
    ),
    _scheduler(
        "{PBS: job|PBS Job Id|PBS_JOBID|PBS_O_WORKDIR|#.pbs|jobfs|mom_priv}",
        {"memory": "Ask PBS for more memory with qsub -l mem=SIZE."},
        "qstat -xf JOBID",
    ),
    _scheduler(
        "{h_vmem|h_rss|qmaster|m_mem_free|Max vmem}",
        {"memory": "Ask Grid Engine for more memory with qsub -l h_vmem=SIZE."},
        "qacct -j JOBID",
    ),
    _scheduler(
        "{condor|htcondor|SYSTEM_PERIODIC|request_memory|request_disk|Error from slot#|Job was held|HoldReason}",
        {
            "memory": "Raise request_memory in the submit file (or with condor_qedit, then condor_release).",
            "disk": "Raise request_disk in the submit file.",
        },
        "condor_q -hold",
    ),
    Platform(
        Phrases("{microsoft-standard-WSL|WSL2|/mnt/c/Users/}"),
        {"memory": "WSL gets only part of the RAM: raise memory and swap in .wslconfig, then run `wsl --shutdown`."},
    ),
    Platform(
        Phrases(
            "{docker|dockerfile|failed to solve|executor failed running|OOMKilled|Essential container}",
            Phrase(r"[_-]1 exited with code", anchor="exited with code"),
        ),
        {"memory": "Give the container more memory: --memory, or in Docker Desktop its own memory setting."},
        rations_memory=True,
    ),
    # These folders only suggest a container, which matters where a container's defaults are low.
    Platform(
        Phrases("{docker|/opt/conda/}", 'File "/workspace/'),
        {
            "shm": "In Docker /dev/shm is 64 MB by default: start the container with --shm-size=8g or --ipc=host.",
            "open-files": "Raise the limit: `ulimit -n $(ulimit -Hn)`, or in Docker --ulimit nofile=65536.",
            "locked-memory": "Lift the limit: `ulimit -l unlimited`, or start the container with --ulimit memlock=-1.",
        },
    ),
]


class Accelerator(NamedTuple):
    """A kind of device with memory of its own."""

    signs: Phrases
    name: str = "GPU"
    tell: str = ""  # the command that shows what holds its memory
    fixes: tuple[str, ...] = ()  # how to use less, where the usual advice does not apply


ACCELERATORS = [
    Accelerator(
        Phrases("{XLA:TPU|memory space hbm|memory space vmem|space=hbm|libtpu|TPU_#|hbm capacity|on TPU}"),
        "TPU",
        fixes=("Lower the batch size or sequence length.", "Use bfloat16, and recompute activations (jax.checkpoint)."),
    ),
    Accelerator(
        Phrases("{MPS backend|MPS allocated|kIOGPU|metal::malloc|[METAL]|ggml_metal|Invalid buffer size|MTLBuffer}"),
        "Apple GPU",
        fixes=("Lower the batch size, input size or precision.", "Quit other programs, which share this memory."),
    ),
    Accelerator(
        Phrases("{HIP out of|HIP error|hipMalloc|hipError|hipblas|rocblas|miopen|HSA_STATUS|ROCm#|/opt/rocm}"),
        tell="rocm-smi",
    ),
    Accelerator(Phrases("{XPU out of|SYCL#|PI_ERROR|UR_RESULT|Native API failed}"), tell="xpu-smi"),
    Accelerator(Phrases("NPU out of"), tell="npu-smi info"),
    Accelerator(Phrases("{cuda|cudnn|cublas|nvidia|nccl|cupy|GPU_#_bfc|tensorrt}"), tell="nvidia-smi"),
]


def _shows(logs: Sequence[Log], signs: Phrases) -> bool:
    return any(log.search(signs) for log in logs)


def platforms_of(logs: Sequence[Log]) -> list[Platform]:
    return [each for each in PLATFORMS if _shows(logs, each.signs) and not _shows(logs, each.unless)]


def accelerator_of(logs: Sequence[Log]) -> Accelerator:
    return next((each for each in ACCELERATORS if _shows(logs, each.signs)), Accelerator(Phrases()))
