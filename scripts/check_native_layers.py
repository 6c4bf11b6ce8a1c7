"""Fails when a C file includes from a layer above its own, or when C modules include each other in a circle.

python scripts/check_native_layers.py [NATIVE_FOLDER]

A module is a .c file with its header. The strict build refuses calls to what no header declares, so includes tell all.
"""

import re
import runpy
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

NATIVE = Path(__file__).resolve().parent.parent / "native"
LAYERS = ("gpu", "init", *runpy.run_path(str(NATIVE / "build.py"))["LAYERS"], "protocol")
PROGRAMS = ("brake", "demo", "witness")  # built apart from the library


def includes_by_module(native: Path) -> dict[str, set[str]]:
    includes: dict[str, set[str]] = {}
    for source in sorted(native.rglob("*.[ch]")):
        module = str(source.relative_to(native).with_suffix(""))
        if layer_of(module) not in PROGRAMS:
            included = re.findall(r'^\s*#\s*include\s*"(.+)\.[ch]"', source.read_text(), re.MULTILINE)
            includes.setdefault(module, set()).update(set(included) - {module})
    return includes


def layer_of(module: str) -> str:
    return module.partition("/")[0]


def faults(includes: dict[str, set[str]]) -> Iterator[str]:
    for module, included in includes.items():
        if layer_of(module) not in LAYERS:
            yield f"{module} is in none of the layers: {', '.join(LAYERS)}"
            continue
        above = LAYERS[: LAYERS.index(layer_of(module))]
        for other in sorted(included):
            if other not in includes:
                yield f"{module} includes {other}, which is not a path from native/"
            elif layer_of(other) in above:
                yield f"{module} includes {other}, from a layer above its own"
    try:
        TopologicalSorter(includes).prepare()
    except CycleError as error:
        yield f"a cycle of includes: {' -> '.join(reversed(error.args[1]))}"


if __name__ == "__main__":
    native = Path(sys.argv[1]) if sys.argv[1:] else NATIVE
    sys.exit("\n".join(faults(includes_by_module(native))) or 0)
