"""Caches and temporary folders: which one a path lies in, and the setting that moves it.

Libraries write there unasked, so a larger output disk cures nothing. Verdicts from logs and from records share this.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from elbowroom.text import is_within


class KnownFolder(NamedTuple):
    """A cache or a temporary folder that libraries are known to write to."""

    pattern: Literal["cache", "temporary"]
    name: str  # fits after "in"
    fix: str  # one sentence
    shape: str  # a regular expression that is found in its usual paths, written with forward slashes
    variables: tuple[str, ...] = ()  # those that say where it is


def _cache(name: str, shape: str, *variables: str, note: str = "") -> KnownFolder:
    """The first of `variables` is the one to advise."""
    fix = f"Move that cache to a disk with room: export {variables[0]}=/big/disk/cache{note}."
    return KnownFolder("cache", name, fix, shape, variables)


DATASETS = KnownFolder(
    "cache",
    "the Hugging Face datasets cache",
    "Move that cache to a disk with room: export HF_HOME=/big/disk/cache (or HF_DATASETS_CACHE, for data sets alone).",
    r"/huggingface/datasets/",
    ("HF_DATASETS_CACHE",),
)
HUGGING_FACE = _cache(
    "the Hugging Face cache",
    r"cache/huggingface/(?!download/)|/(?:models|datasets)--[^/]+/(?:blobs|snapshots|refs)/",
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_XET_CACHE"),
)
WANDB = KnownFolder(
    "cache",
    "wandb's cache or staging folder",
    "Point WANDB_DATA_DIR and WANDB_CACHE_DIR at a disk with room; `wandb artifact cache cleanup 5GB` trims the cache.",
    r"/(?:\.cache|\.local/share)/wandb/|/artifacts/staging/",
    ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"),
)
TRITON = _cache("Triton's kernel cache", r"/\.triton/", "TRITON_CACHE_DIR")
INDUCTOR = _cache("torch.compile's cache", r"/torchinductor_[^/]*/", "TORCHINDUCTOR_CACHE_DIR")
EXTENSIONS = _cache("torch's cache of built extensions", r"/torch_extensions/", "TORCH_EXTENSIONS_DIR")
TORCH_HUB = _cache("torch's download cache", r"/\.cache/torch/|/\.torch/", "TORCH_HOME")
GENSIM = _cache("gensim's data folder", r"/gensim-data/", "GENSIM_DATA_DIR")
PIP = _cache("pip's cache", r"/\.cache/pip/|/pip/cache/", "PIP_CACHE_DIR", note=", or install with --no-cache-dir")
CONDA = _cache(
    "conda's package cache", r"(?:conda|forge|mamba)\d?/pkgs/", "CONDA_PKGS_DIRS", note="; or conda clean -a"
)
APPTAINER = _cache(
    "Apptainer's image cache",
    r"/\.(?:apptainer|singularity)/",
    *("APPTAINER_CACHEDIR", "SINGULARITY_CACHEDIR"),
    note=" (SINGULARITY_CACHEDIR in Singularity)",
)
RAY = KnownFolder(
    "temporary",
    "Ray's session folder, where it spills objects",
    "Move it with RAY_TMPDIR=/big/disk or ray.init(_temp_dir=...), and hold fewer objects at once.",
    r"/tmp/ray/|/ray/session_|/ray_spilled_objects",
)
SPARK = KnownFolder(
    "temporary",
    "Spark's scratch folder for shuffles and spills",
    "Point spark.local.dir (or SPARK_LOCAL_DIRS) at a disk with room.",
    r"/blockmgr-|/spark-[0-9a-f]{8}-",
    ("SPARK_LOCAL_DIRS",),
)
DASK = KnownFolder(
    "temporary",
    "Dask's scratch folder, where it spills data",
    "Point DASK_TEMPORARY_DIRECTORY (or the workers' local_directory) at a disk with room.",
    r"/dask-(?:worker|scratch)-space|\.partd/",
)
JOBLIB = KnownFolder(
    "temporary",
    "the folder through which joblib hands arrays to its workers",
    "Point JOBLIB_TEMP_FOLDER at a disk with room.",
    r"/joblib_memmapp?ing_",
)
IMAGE_BUILD = KnownFolder(
    "temporary",
    "the folder in which Apptainer unpacks an image",
    "Point APPTAINER_TMPDIR (SINGULARITY_TMPDIR in Singularity) at a disk with room.",
    r"/(?:build|bundle)-temp-\d|/s?rootfs-[\da-f]|/sbuild-\d",
)
OTHER_CACHE = _cache("a cache folder", r"/\.cache/(?!huggingface/download/)", "XDG_CACHE_HOME")
TEMPORARY = KnownFolder(
    "temporary",
    "the temporary folder",
    "Point TMPDIR (TEMP on Windows) at a disk with room: export TMPDIR=/big/disk/tmp.",
    r"/AppData/Local/Temp/|^(?:/private)?/var/folders/",
)

_FOLDERS = (  # the more exact come first
    *(DATASETS, HUGGING_FACE, WANDB, TRITON, INDUCTOR, EXTENSIONS, TORCH_HUB, GENSIM, PIP, CONDA, APPTAINER),
    _cache("uv's cache", r"/\.cache/uv/", "UV_CACHE_DIR"),
    _cache("vLLM's cache", r"/\.cache/vllm/", "VLLM_CACHE_ROOT"),
    _cache("ModelScope's cache", r"/\.cache/modelscope/", "MODELSCOPE_CACHE"),
    _cache("kagglehub's cache", r"/\.cache/kagglehub/", "KAGGLEHUB_CACHE"),
    _cache("Keras's download cache", r"/\.keras/", "KERAS_HOME"),
    _cache("the TensorFlow Datasets folder", r"(?<!-packages)/tensorflow_datasets/", "TFDS_DATA_DIR"),
    _cache("TensorFlow Hub's cache", r"/tfhub_modules/", "TFHUB_CACHE_DIR"),
    _cache("CUDA's kernel cache", r"/\.nv/ComputeCache/", "CUDA_CACHE_PATH"),
    _cache("CuPy's kernel cache", r"/\.cupy/", "CUPY_CACHE_DIR"),
    _cache("Ollama's model folder", r"/\.ollama/models/", "OLLAMA_MODELS"),
    _cache("NLTK's data folder", r"/nltk_data/", "NLTK_DATA"),
    *(RAY, SPARK, DASK, JOBLIB, IMAGE_BUILD, OTHER_CACHE, TEMPORARY),
)
# What tempfile, mktemp, compilers and installers call their files; the kernel shows a nameless one as #INODE.
_MADE_UP_NAME = r"tmp[\w.-]{6}|\.tmp|#\d|(?:pip|pymp)-|Rtmp|cc\w{6}\.|sort\w{6}$|selfgz|tmpxft_"


def folder_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The part of an environment that `folder_of` reads."""
    names = ["TMPDIR", *(name for folder in _FOLDERS for name in folder.variables)]
    return {name: environ[name] for name in names if environ.get(name)}


def folder_of(path: str, environ: Mapping[str, str] | None = None) -> KnownFolder | None:
    """The cache or temporary folder that `path` lies in, going by names alone. `environ` is the job's, if known.

    An output folder that the user put under /tmp is neither: TMPDIR would not move it.
    """
    environ = environ or {}
    path = path.replace("\\", "/")
    for folder in _FOLDERS:
        moved_to = [environ[name].rstrip("/") for name in folder.variables if environ.get(name, "").rstrip("/")]
        if re.search(folder.shape, f"{path}/") or any(is_within(path, place) for place in moved_to):
            return folder
    for place in ("/tmp", "/var/tmp", environ.get("TMPDIR", "").rstrip("/") or "/tmp"):
        inside = path[len(place) + 1 :]
        if is_within(path, place) and (not inside or re.match(_MADE_UP_NAME, inside)):
            return TEMPORARY
    return None
