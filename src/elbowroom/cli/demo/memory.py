"""The demo's job at a memory limit, where one can be set without root."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from elbowroom.cli.demo.stage import GUARD, SURVIVED, digest_of, heading
from elbowroom.limits.memory import find_memory
from elbowroom.limits.overflow_disk import find_overflow_folder
from elbowroom.units import MIB, format_size

_LIMIT_BYTES = 200 * MIB
_EMPTYING_S = 5.0
_SCOPE = ["systemd-run", "--user", "--scope", "--quiet", "-p", f"MemoryMax={_LIMIT_BYTES}", "-p", "MemorySwapMax=0"]
_PRINT_LIMIT = "from elbowroom.limits.memory import find_memory; print(find_memory().limit_bytes)"

_JOB = """\
import hashlib, random
predictions, digest = [], hashlib.sha256()
for batch in range(1, 301):
    predictions.append(random.Random(batch).randbytes(1000) * 1000)
    if batch % 75 == 0:
        print(f"batch {batch}/300 kept", flush=True)
for prediction in predictions:
    digest.update(prediction)
print("done, digest", digest.hexdigest()[:16])
"""


def show_memory_limit(folder: Path, environment: Mapping[str, str]) -> bool:
    """Whether it went as it should, or had to be left out."""
    _, why_not = find_overflow_folder(None, ())
    with _limited() as limited:
        if why_not or not limited:
            heading(f"The part on memory is left out: {why_not or 'no limit can be set here without root'}.")
            return True
        (folder / "predict.py").write_text(_JOB)
        job = [sys.executable, "predict.py"]
        heading("4. A job that keeps 300 MB, with RAM to spare: python predict.py")
        expected = digest_of(job, folder, environment)
        heading(f"5. Under a real limit of {format_size(_LIMIT_BYTES)}: python predict.py")
        has_died = digest_of([*limited, *job], folder, environment) is None
        heading("6. The same again: elbowroom run -- python predict.py")
        if not (has_died and expected and digest_of([*limited, *GUARD, *job], folder, environment) == expected):
            return False
    heading(SURVIVED)
    return True


@contextlib.contextmanager
def _limited() -> Iterator[list[str] | None]:
    """What to put before a command: a cgroup v1 below our own, or else a scope from the user's systemd."""
    own = next(iter(find_memory().levels), None)
    with contextlib.ExitStack() as stack:
        prefix = _SCOPE
        if own and os.path.exists(f"{own}/memory.limit_in_bytes"):
            with contextlib.suppress(OSError):
                child = Path(own, f"elbowroom-demo-{os.getpid()}")
                child.mkdir()
                stack.callback(_remove, child)
                (child / "memory.limit_in_bytes").write_text(str(_LIMIT_BYTES))
                (child / "memory.swappiness").write_text("0")
                prefix = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(child / "cgroup.procs")]
        yield prefix if _has_effect(prefix) else None


def _has_effect(prefix: list[str]) -> bool:
    """systemd accepts the limit even where it has no memory controller to apply it with."""
    try:
        seen = subprocess.run([*prefix, sys.executable, "-c", _PRINT_LIMIT], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return seen.stdout.strip() == b"%d" % _LIMIT_BYTES


def _remove(cgroup: Path) -> None:
    """Waits a little for it to empty, since a run's helper processes end just after the run."""
    deadline = time.monotonic() + _EMPTYING_S
    while cgroup.exists() and time.monotonic() < deadline:
        try:
            cgroup.rmdir()
        except OSError:
            time.sleep(0.05)
