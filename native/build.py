"""Compiles the preload library and its companions. The wheel's build hook calls this; so can you:

python native/build.py [--strict] [--sanitize] [--target aarch64] [OUTPUT_FOLDER]
"""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
PACKAGE_FOLDER = SOURCES.parent / "src" / "elbowroom" / "_native"
OLDEST_GLIBC = "2.17"
# The library's folders. Each includes only itself and those after it; scripts/check_native_layers.py sees to that.
LAYERS = ("hooks", "write", "shm", "paging", "core", "base")

_FLAGS = ["-std=gnu11", "-O2", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-Wall", "-Wextra"]
_STRICT = ["-Werror", "-Wshadow", "-Wconversion", "-Wstrict-prototypes", "-Wvla", "-Wundef"]
_SANITIZE = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_LIBRARY = ["-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt", "-Wl,-z,now", "-Wl,-z,relro", "-Wl,-z,nodelete"]
_LIBRARIES = ["-ldl", "-lpthread"]  # parts of libc itself since glibc 2.34
# Every program of a job loads the library. These save it two mappings, and put the small variables in one page.
_FOR_LOAD_TIME = [["-Wl,-z,noseparate-code"], ["-fdata-sections", "-Wl,--sort-section=alignment"]]


def is_supported() -> bool:
    is_glibc = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
    return is_glibc and platform.machine() in ("x86_64", "aarch64") and sys.maxsize > 2**32


def system_compiler() -> list[str] | None:
    for candidate in (os.environ.get("CC", ""), "cc", "gcc", "clang"):
        command = shlex.split(candidate)
        if command and shutil.which(command[0]):
            # A compiler without glibc's headers is as good as none.
            probe = subprocess.run([*command, "-E", "-"], input=b"#include <link.h>\n", capture_output=True)
            if probe.returncode == 0:
                return command
    return None


def accepts(compiler: list[str], flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        command = [*compiler, *flags, "-shared", "-xc", "-", "-o", f"{scratch}/probe.so"]
        return subprocess.run(command, input=b"int probe;\n", capture_output=True).returncode == 0


def zig(machine: str) -> list[str]:
    return [sys.executable, "-m", "ziglang", "cc", "-s", "-target", f"{machine}-linux-gnu.{OLDEST_GLIBC}"]


def library_sources() -> list[Path]:
    return [source for folder in (".", *LAYERS) for source in sorted((SOURCES / folder).glob("*.c"))]


def gpu_sources() -> list[Path]:
    return [*sorted((SOURCES / "gpu").glob("*.c")), SOURCES / "base" / "patch.c"]


def build(output: Path, *, target: str | None = None, strict: bool = False, sanitize: bool = False) -> list[Path]:
    """With a `target` machine, builds for the oldest supported glibc; otherwise for this one."""
    compiler = zig(target) if target else system_compiler() or zig(platform.machine())
    flags = [*compiler, *_FLAGS, f"-I{SOURCES}", *(_STRICT if strict else [])]
    tuning = [flag for wanted in _FOR_LOAD_TIME if accepts(compiler, wanted) for flag in wanted]
    library = [*(_SANITIZE if sanitize else []), *_LIBRARY, *tuning, *map(str, library_sources()), *_LIBRARIES]
    products = {
        "libelbowroom.so": library,
        "libelbowroom-gpu.so": [*_LIBRARY, *map(str, gpu_sources()), *_LIBRARIES],
        "libfulldisk.so": [*_LIBRARY, str(SOURCES / "demo" / "full_disk.c")],
        "libbrake.so": [*_LIBRARY, str(SOURCES / "brake" / "brake.c")],
        "signal-witness": [str(SOURCES / "witness" / "witness.c")],
    }
    output.mkdir(parents=True, exist_ok=True)
    for name, arguments in products.items():
        unfinished = output / f"{name}.{os.getpid()}"  # running jobs keep the file that they have mapped
        subprocess.run([*flags, *arguments, "-o", str(unfinished)], check=True)
        unfinished.replace(output / name)
    return [output / name for name in products]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=PACKAGE_FOLDER)
    parser.add_argument("--target", choices=["x86_64", "aarch64"])
    parser.add_argument("--strict", action="store_true", help="more warnings, all of them errors")
    parser.add_argument("--sanitize", action="store_true", help="with the address and undefined-behaviour sanitizers")
    options = parser.parse_args()
    try:
        build(options.output, target=options.target, strict=options.strict, sanitize=options.sanitize)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
