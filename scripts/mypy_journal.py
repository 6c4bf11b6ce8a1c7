"""A mypy plugin that types `Journal.all("hold")` and `Journal.last("hold")` as the record of that kind."""

from collections.abc import Callable

from mypy.plugin import MethodContext, Plugin
from mypy.typeops import try_getting_str_literals
from mypy.types import Instance, NoneType, Type, TypedDictType, UnionType, flatten_nested_unions, get_proper_types

LOOKUPS = ("elbowroom.journal.reader.Journal.all", "elbowroom.journal.reader.Journal.last")


def narrow_to_kind(call: MethodContext) -> Type:
    declared = call.default_return_type
    kinds = try_getting_str_literals(call.args[0][0], call.arg_types[0][0])
    if not kinds:
        return declared
    choices = get_proper_types(flatten_nested_unions(declared.args if isinstance(declared, Instance) else [declared]))
    records = [each for each in choices if isinstance(each, TypedDictType) and each.items["k"].value in kinds]
    if not records:
        call.api.fail(f"no record has the kind {kinds[0]!r}", call.context)
        return declared
    if isinstance(declared, Instance):  # the list of `all`
        return declared.copy_modified(args=[UnionType.make_union(records)])
    return UnionType.make_union([*records, NoneType()])


class JournalPlugin(Plugin):
    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        return narrow_to_kind if fullname in LOOKUPS else None


def plugin(version: str) -> type[Plugin]:
    return JournalPlugin
