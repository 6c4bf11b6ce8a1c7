"""Holds Python's side of the protocol against native/protocol.h, as the C compiler reads it."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from elbowroom.protocol import events, paging, requests, shared_state

HEADER = Path(__file__).parents[1] / "native/protocol.h"
# The names come from the header, so that one which Python lacks is noticed too.
SOURCE = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
STRUCTS = {
    "segment": shared_state.Segment,
    "expected_file": shared_state.ExpectedFile,
    "raised_limit": shared_state.RaisedLimit,
    "paging": paging.Paging,
    "port": paging.Port,
    "call": paging.Call,
    "order": paging.Order,
    "gauge_field": paging.GaugeField,
    "gauge": paging.Gauge,
    "seized": paging.Seized,
    "watch": paging.Watch,
    "quota": shared_state.QuotaSlot,
    "shared_state": shared_state.Page,
    "event": events.RawEvent,
    "request": requests.RawRequest,
}
# Python has the fields of these in `Page` itself, under their own names or after that of the struct's member.
CONCERNS = {f"{name}_state" for name in ("hold", "pause", "early_hold", "remote", "shm", "pruned", "event")}


def constants_of(module, kind, *, but=()):
    named = vars(module).items()
    return {name: value for name, value in named if re.match("[A-Z]", name) and type(value) is kind and name not in but}


ENUMS = {
    "order_kind": {kind.name: kind.value for kind in paging.OrderKind},
    "event_kind": constants_of(events.EventKind, int),
    "event_flag": constants_of(events, int),
    "request_type": {kind.name: kind.value for kind in requests.RequestType},
    "request_flag": constants_of(requests, int, but=("PATH_MAX", "REQUEST_BYTES")),
    "answer": {name: ord(letter) for name, letter in constants_of(requests, bytes).items()},
}


def declared(keyword):
    return dict(re.findall(rf"^{keyword} (\w+) {{(.*?)^}};", SOURCE, re.DOTALL | re.MULTILINE))


def fields_of(name):
    for kind, field in re.findall(r"(\w+) (\w+)(?:\[.*\])?;", declared("struct")[name]):
        yield from [f"{field}.{inner}" for inner in fields_of(kind)] if kind in CONCERNS else [field]


@pytest.fixture
def in_c(tmp_path):
    def evaluate(expressions):
        """The same keys, each with the value of its C expression."""
        prints = "".join(f'printf("%ld\\n", (long)({expression}));' for expression in expressions.values())
        source = f'#include <stddef.h>\n#include <stdio.h>\n#include "{HEADER}"\nint main(void) {{ {prints} }}'
        subprocess.run(["cc", "-x", "c", "-", "-o", tmp_path / "print"], input=source, text=True, check=True)
        return dict(zip(expressions, map(int, subprocess.check_output(tmp_path / "print").split()), strict=True))

    return evaluate


def test_python_has_every_struct_and_enum():
    assert declared("struct").keys() == STRUCTS.keys() | CONCERNS
    assert declared("enum").keys() == ENUMS.keys()


@pytest.mark.parametrize("name", STRUCTS)
def test_a_struct_has_the_same_layout(in_c, name):
    asked = {"size": f"sizeof(struct {name})"}
    for path in fields_of(name):
        joined, member = path.replace(".", "_"), f"((struct {name} *)0)->{path}"
        field = joined if hasattr(STRUCTS[name], joined) else path.rpartition(".")[2]
        asked[field, "offset"] = f"offsetof(struct {name}, {path})"
        asked[field, "size"] = f"sizeof {member}"
        asked[field, "signed"] = f"_Generic({member}, int8_t: 1, int16_t: 1, int32_t: 1, int64_t: 1, default: 0)"
    struct = STRUCTS[name]
    in_python = {"size": ctypes.sizeof(struct)}
    for field, c_type in struct._fields_:
        in_python[field, "offset"] = getattr(struct, field).offset
        in_python[field, "size"] = getattr(struct, field).size
        in_python[field, "signed"] = c_type in (ctypes.c_int8, ctypes.c_int16, ctypes.c_int32, ctypes.c_int64)
    assert in_python == in_c(asked)


@pytest.mark.parametrize("name", ENUMS)
def test_an_enum_has_the_same_values(in_c, name):
    members = re.findall(r"^\s+(\w+)", declared("enum")[name], re.MULTILINE)
    assert ENUMS[name] == in_c({member.partition("_")[2]: member for member in members})


def test_the_constants_are_the_same(in_c):
    names = ["PATH_MAX", *re.findall(r"^#define (\w+) ", SOURCE, re.MULTILINE)]
    known = {name.lstrip("_"): value for name, value in (vars(shared_state) | vars(paging)).items()}
    assert {name: known.get(name) for name in names} == in_c({name: name for name in names})


def test_a_packet_may_end_where_its_path_begins(in_c):
    assert in_c({"least": "offsetof(struct request, path)"}) == {"least": requests.REQUEST_BYTES}


def test_each_field_of_a_request_arrives_under_its_name():
    raw = requests.RawRequest(*range(1, 11), b"write", b"/data/\xff")
    request = requests.parse_request(bytes(raw)[: requests.REQUEST_BYTES + len(raw.path)])
    numbers = {name.replace("error", "errno"): getattr(raw, name) for name, _ in raw._fields_}
    assert request._asdict() == numbers | {"call": "write", "path": "/data/\udcff"}
