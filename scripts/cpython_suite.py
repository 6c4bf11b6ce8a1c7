"""Runs parts of CPython's own test suite, or numpy's core tests, bare and with memory moved throughout, and compares.

python scripts/cpython_suite.py [MODULE...|numpy]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

MODULES = ["os", "mmap", "threading", "subprocess", "multiprocessing", "pickle", "gc", "ctypes", "signal", "numpy"]
# Some builds of Python leave out the package that starts these tests, though they have the tests themselves.
MULTIPROCESSING = (
    "from test import _test_multiprocessing as tests\ntests.install_tests_in_module_dict(globals(), 'fork')\n"
)
FORCED = Path(__file__).resolve().parents[1] / "tests" / "support" / "forced_moves.py"


def outcome(prefix: list[str], module: str, folder: str) -> tuple[tuple[list[str], list[str]], str]:
    """How many tests ran and which failed, and what was printed on stderr."""
    command = [*prefix, sys.executable, "-m", "test", "--verbose", "--timeout=900", f"test_{module}"]
    if module == "multiprocessing":
        Path(folder, f"test_{module}.py").write_text(MULTIPROCESSING)
        command.append(f"--testdir={folder}")
    if module == "numpy":
        command = [*prefix, sys.executable, "-m", "pytest", "-q", "-rfE", "-m", "not slow", "--pyargs", "numpy._core"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    counts = re.findall(r"^Ran \d+ tests?|\d+ passed", done.stdout, re.MULTILINE)
    failures = re.findall(r"^(?:FAIL:|FAILED|ERROR:?) (\S+(?: \(.*)?)", done.stdout, re.MULTILINE)
    return (counts, sorted(failures)), done.stderr


def main() -> int:
    differences = 0
    for module in sys.argv[1:] or MODULES:
        with tempfile.TemporaryDirectory() as folder:
            bare, _ = outcome([], module, folder)
            guard = [
                "env",
                f"ELBOWROOM_HOME={folder}/home",
                "MOVE_EVERY_MS=200",
                sys.executable,
                str(FORCED),
                "run",
                "--",
            ]
            forced, said = outcome(guard, module, folder)
        is_same = bare == forced and bare[0] and "go to disk" in said
        differences += not is_same
        print(module, f"same: {bare}" if is_same else f"DIFFERENT: bare {bare}, moved {forced}", flush=True)
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
