"""Each hook finds the function that it stands in for."""

import errno
import os
import subprocess
from pathlib import Path

from elbowroom.supervisor.core.preload import LIBRARY

NATIVE = Path(__file__).parents[2] / "native"

# Prints each name of $NAMES for which the search of the symbol tables and the loader find different functions.
COMPARISON = r"""
#include <stdio.h>
#include "base/hooks.c"
HOOK(int, getloadavg, (double *loads, int count)) { return REAL(getloadavg)(loads, count); }
__attribute__((constructor)) static void compare(void) {
    prepare_hooks();
    printf("searched %d\n", searched_count);
    for (char *name = strtok(getenv("NAMES"), " "); name; name = strtok(NULL, " "))
        if (find_next(name) != ask_loader(name)) puts(name);
    fflush(stdout);
}
"""


def compile_library(path, source, *arguments):
    command = ["cc", "-w", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-I{NATIVE}", "-xc", "-", *arguments, "-o", path]
    subprocess.run([*command, "-ldl"], input=source, text=True, check=True)
    return str(path)


def compared(tmp_path, *later_libraries):
    helpers = [NATIVE / f"base/{name}.c" for name in ("glibc", "patch", "symbols", "sys")]
    comparison = compile_library(tmp_path / "comparison.so", COMPARISON, *helpers)
    names = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True).split()[2::3]
    variables = {"LD_PRELOAD": ":".join([comparison, *later_libraries]), "NAMES": " ".join(names)}
    return subprocess.check_output(["/bin/true"], env=variables, text=True).splitlines()


def has_one_libc():
    return tuple(map(int, os.confstr("CS_GNU_LIBC_VERSION").split()[1].split(".")[:2])) >= (2, 34)


def test_the_search_finds_what_the_loader_finds(tmp_path):
    tracer = compile_library(tmp_path / "tracer.so", "int mkfifo(void) { return 0; } int link(void) { return 0; }")
    assert compared(tmp_path, tracer) == [f"searched {2 if has_one_libc() else 0}"]


def test_a_library_with_only_the_old_hash_table_is_left_to_the_loader(tmp_path):
    tracer = compile_library(tmp_path / "tracer.so", "int link(void) { return 0; }", "-Wl,--hash-style=sysv")
    assert compared(tmp_path, tracer) == ["searched 0"]


def test_shm_open_works_from_a_library_that_is_loaded_late(elbowroom, tmp_path):
    """Before glibc 2.34, librt comes into the process only with that library."""
    source = '#include <errno.h>\nint attempt(void) { return shm_open("/elbowroom-absent", 0, 0) < 0 ? errno : 0; }'
    plugin = compile_library(tmp_path / "plugin.so", source, "-lrt")
    host = '#include <dlfcn.h>\nint main(int n, char **v) { return ((int (*)())dlsym(dlopen(v[1], 2), "attempt"))(); }'
    subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "host", "-ldl"], input=host, text=True, check=True)
    assert elbowroom("run", "--", tmp_path / "host", plugin).returncode == errno.ENOENT


def test_the_library_needs_no_static_thread_storage():
    """`guard()` loads it into a process whose other libraries may have used that up."""
    assert "TLS" not in subprocess.check_output(["readelf", "--program-headers", "--dynamic", LIBRARY], text=True)
