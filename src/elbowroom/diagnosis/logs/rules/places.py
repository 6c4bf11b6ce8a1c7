"""Which folder was full, and why: what the surroundings of a disk or quota error add."""

from elbowroom.diagnosis import folders
from elbowroom.diagnosis.logs.phrases import Phrase
from elbowroom.diagnosis.logs.rules.model import Context
from elbowroom.diagnosis.logs.rules.storage import NO_FREE_INODES

_OUTSIDE_THE_TREE = "Put the output folder outside the tree that is archived, or leave it out of the walk."
_SIZE_IT = "Run `elbowroom plan DIR --saves N` to see how much room the checkpoints of the whole run will need."
_KEEP_FEWER = "Keep fewer checkpoints (save_total_limit, save_top_k), or save them to a larger disk."
_FULL = "disk quota inodes"
# The code that writes to each folder, for errors that name no path.
_WRITERS = {
    folders.RAY: "{spill_objects|spilling objects|/tmp/ray|file_system_monitor|OutOfDiskError|Local disk is full}",
    folders.SPARK: "{org.apache.spark|blockmgr-|SparkException}",
    folders.DASK: "{distributed/spill.py|distributed/shuffle/|Spill to disk failed|zict/file.py|partd/file.py}",
    folders.DATASETS: "datasets{/|\\}{builder|arrow_writer}.py\nNot enough disk space. Needed:",
    folders.HUGGING_FACE: "huggingface_hub{/|\\}file_download.py\n{CAS service error|disk space to download the file}",
    folders.WANDB: "wandb{/|\\}sdk * artifact{s|}",
    folders.TRITON: "triton/runtime/cache.py",
    folders.INDUCTOR: "_inductor/codecache.py",
    folders.EXTENSIONS: "in _jit_compile",
    folders.TORCH_HUB: "torch/hub.py",
    folders.GENSIM: "gensim{/|\\}downloader.py",
    folders.CONDA: "{conda_package_handling|NoSpaceLeftError|conda/gateways/}",
    folders.JOBLIB: "{_memmapping_reducer|joblib_memmapping|Could not pickle the task}\njoblib{/|\\}pool.py",
    folders.IMAGE_BUILD: "{while building SIF|While making image from|while creating squashfs|packer failed to pack}",
}

CONTEXTS = [
    # The kernel borrows these errnos for tables and buses that have nothing to do with a disk.
    Context(
        "enospc quota",
        "line",
        "{setting attribute|setxattr|VIDIOC_STREAMON|/sys/fs/cgroup|unshare|new namespace|user namespace}",
        "{session key|session keyring|keyctl|add_key}",
        cause="none",
    ),
    Context(
        "enospc hidden-errno",
        "log",
        NO_FREE_INODES,
        "index full, reach max htree level",
        cause="inodes",
        strength="sign",
        says="The filesystem has run out of inodes, as the log shows.",
    ),
    Context(
        "hidden-errno",
        "line",
        "failed with {Bad|Invalid|Broken|Permission|Operation}",
        cause="none",
    ),
    Context(
        "no-errno",
        "call",
        "{_write_file|torch.save}",
        cause="disk",
        says="A write failed and torch loses the reason, which is most often a full disk.",
        also=("quota", "file-size"),
    ),
    # HDF5 gives the errno on the next line. Had it been a shortage, a stronger rule would have matched there.
    Context("no-reason", "traceback", "errno = #\n{Permission denied|Read-only file system}", cause="none"),
    Context(
        "some-write",
        "traceback",
        """
        {errno|os error|Permission|denied|Read-only|Input/output error|No such|Invalid|unsupported|not supported}
        {pipe|socket|connection|closed|timeout|timed out|tcp|http|ssl|tls|serial|stdout|stdin|cgroup|locked}
        {messages|topic|database|TypeError|ValueError|KeyError|open_dataset|Dataset.__init__|__getitem__}
        """,
        cause="none",
    ),
    # ENOSPC proves a full disk only from a write: making a file also needs an inode, and /dev/shm takes writes too.
    Context("enospc", "line", "on device: {'|\"|b'|PosixPath}\n{open|create|mkdir|os error}", strength="sign"),
    Context("enospc", "log", "{/dev/shm|inode|inodes}", strength="sign"),
    Context(
        "enospc",
        "call",
        """
        in {write|_write|flush|close|_save|copyfileobj|write_array|write_table}
        .{write|flush|tofile}(
        {write error|error writing|file write failed}
        """,
        strength="proof",
    ),
    Context(
        "enospc hidden-errno",
        "log",
        "File size unexpectedly exceeded ZIP64 limit\nFile size too large, try using force_zip64",
        pattern="runaway",
        says="The disk filled because a zip archive was swallowing itself, so a larger disk would fill too.",
        fixes=(_OUTSIDE_THE_TREE,),
    ),
    Context(
        "disk quota",
        "traceback",
        "{zipfile|tarfile}.py * in {write|add|addfile}\nin make_archive",
        during="while an archive was being written",
        fixes=(_OUTSIDE_THE_TREE,),
    ),
    Context(
        "disk",
        "call",
        "{lmdb.open|lmdb.Environment}\nlmdb.Error * space on the disk",
        says="On Windows, LMDB takes its whole map_size from the disk when it opens, however little data follows.",
        fixes=("Open it with a map_size that fits on the drive, and grow it with set_mapsize when needed.",),
    ),
    Context(
        "disk inodes",
        "traceback",
        "{/var/lib/docker|/var/lib/containerd|failed to register layer|Error response from daemon|failed to solve}",
        "{Error processing tar file|failed to extract layer|failed to pull image|ApplyLayer|/var/lib/containers}",
        tag="image",
        says="The disk that holds the container images and their layers filled up.",
        tell="docker system df",
        fixes=("Make room for Docker's data: `docker system prune`, a larger disk, or data-root on another one.",),
        out_of_reach=True,
    ),
    Context(
        "disk quota",
        "line",
        "jobfs",
        says="The job used more than its quota of the node's local disk (jobfs).",
        fixes=("Ask PBS for more with -l jobfs=..., or point TMPDIR at scratch space.",),
        out_of_reach=True,
    ),
    Context(
        "disk",
        "line",
        "{DiskPressure|disk-pressure|FreeDiskSpaceFailed|nodefs|imagefs}",
        says="The Kubernetes node's own disk is nearly full.",
        tell="kubectl describe node NODE",
        out_of_reach=True,
    ),
    Context(_FULL, "line", "{Artifact upload failed|SYSTEM_PERIODIC|request_disk|The replica}", out_of_reach=True),
    Context(
        "disk quota",
        "traceback",
        "{pip/_internal|pip/_vendor|Could not install packages}",
        during="during an install",
        fixes=("Run `TMPDIR=/big/disk pip install --no-cache-dir ...`, since pip unpacks in /tmp and caches at home.",),
    ),
    *(Context(_FULL, "traceback", code, folder=folder) for folder, code in _WRITERS.items()),
    Context(
        _FULL,
        "call",
        "{tempfile.py|AppData\\Local\\Temp|/var/folders/|No usable temporary directory|for here-document}",
        folder=folders.TEMPORARY,
    ),
    Context(
        "disk",
        "traceback",
        "{lightning|lightning_fabric} * in _atomic_save",
        fixes=("Lightning stages each checkpoint in the temporary folder first, so give TMPDIR room for one too.",),
    ),
    Context(
        "hidden-errno",
        "log",
        "{/databricks/|/dbfs/|/Workspace/}",
        also=("file-size", "quota"),
        fixes=("Databricks caps one workspace file at 500 MB (earlier 200 MB): save to /local_disk0 or a Volume.",),
    ),
    Context("hidden-errno", "log", "{PytorchStreamWriter|unexpected pos}", fixes=(_KEEP_FEWER,)),
    Context(
        "enospc quota",
        "traceback",
        """
        torch{/|\\}serialization.py * in {_save|save|_legacy_save}
        in {save_checkpoint|_save_checkpoint|_checkpoint|save_pretrained|save_weights|save_file|save_model}
        {checkpoint_hook.py|save_restore_v2_ops|orbax/checkpoint|Error while serializing}
        """,
        pattern="checkpoints",
        during="while a checkpoint was being saved",
        fixes=(_KEEP_FEWER, _SIZE_IT),
    ),
    Context(
        _FULL,
        "call",
        Phrase(r"(?<![\w.])/(?:var/)?tmp(?![\w-])(?![^\s'\"]{0,300}\.pyx?\b)", anchor="tmp"),
        folder=folders.TEMPORARY,
    ),
]
