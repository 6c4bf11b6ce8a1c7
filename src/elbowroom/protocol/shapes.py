"""Checks parsed JSON against a TypedDict, so that what is stored is declared once and trusted from then on."""

import math
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints, is_typeddict


class Range(NamedTuple):
    """In `Annotated`: the least and the most that a number can be."""

    least: float
    most: float


class Vital:
    """In `Annotated`: None means something in this field, so it cannot stand in for a damaged value."""


class ForTheSystem:
    """In `Annotated`: text that system calls take, as they do not a NUL or a stray surrogate."""


class DamageError(ValueError):
    """A value is not what its declaration says."""


Count = Annotated[int, Range(0, 1 << 64)]
Positive = Annotated[int, Range(1, 1 << 64)]
AnyInteger = Annotated[int, Range(-math.inf, math.inf)]
OsText = Annotated[str, ForTheSystem]

Check = Callable[[Any], Any]  # returns the value as declared, or raises DamageError

_ANY_SIZE = Range(-(1 << 64), 1 << 64)
_MISSING = object()


@cache
def checker(declared: Any, *, mends: bool) -> Check:
    """Undeclared fields are left out. With `mends`, so is a damaged optional one, and a nullable one becomes None."""
    origin, arguments = get_origin(declared), get_args(declared)
    if origin is Annotated:
        return _annotated(*arguments, mends=mends)
    if origin is Literal:
        return _one_of(arguments)
    if origin in (Union, UnionType):
        return _first_of(
            [checker(each, mends=mends) for each in arguments if each is not NoneType], NoneType in arguments
        )
    if origin is list:
        return _list_of(checker(arguments[0], mends=mends))
    if origin is tuple:
        return _row_of([checker(each, mends=mends) for each in arguments])
    if origin is dict:
        return _table_of(*(checker(each, mends=mends) for each in arguments))
    if is_typeddict(declared):
        return _fields_of(declared, mends)
    if declared in (int, float):
        return _number(declared, _ANY_SIZE)
    if declared in (str, bool):
        return _exactly(declared)
    raise TypeError(f"there is no check for {declared}")


def _annotated(declared: Any, mark: object, *, mends: bool) -> Check:
    if isinstance(mark, Range):
        return _number(declared, mark)
    return _os_text if mark is ForTheSystem else checker(declared, mends=mends)


def _number(declared: type, allowed: Range) -> Check:
    types, (least, most) = {int, declared}, allowed

    def check(value: Any) -> Any:
        if type(value) in types and least <= value <= most:  # NaN fails every comparison
            return value
        raise DamageError

    return check


def _exactly(declared: type) -> Check:
    def check(value: Any) -> Any:
        if type(value) is declared:
            return value
        raise DamageError

    return check


def _os_text(value: Any) -> str:
    if type(value) is not str or "\0" in value:
        raise DamageError
    if not value.isascii():
        try:
            value.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError:
            raise DamageError from None
    return value


def _one_of(choices: tuple[object, ...]) -> Check:
    def check(value: Any) -> Any:
        if value in choices:
            return value
        raise DamageError

    return check


def _first_of(checks: list[Check], may_be_none: bool) -> Check:
    def check(value: Any) -> Any:
        if value is None and may_be_none:
            return None
        for each in checks:
            try:
                return each(value)
            except DamageError:
                continue
        raise DamageError

    return check


def _list_of(check_item: Check) -> Check:
    def check(value: Any) -> Any:
        if type(value) is not list:
            raise DamageError
        return [check_item(item) for item in value]

    return check


def _row_of(checks: list[Check]) -> Check:
    def check(value: Any) -> Any:
        if type(value) is not list or len(value) != len(checks):
            raise DamageError
        return tuple(each(item) for each, item in zip(checks, value, strict=True))

    return check


def _table_of(check_key: Check, check_item: Check) -> Check:
    def check(value: Any) -> Any:
        if type(value) is not dict:
            raise DamageError
        return {check_key(key): check_item(item) for key, item in value.items()}

    return check


def _fields_of(declared: Any, mends: bool) -> Check:
    hints = get_type_hints(declared, include_extras=True)
    checks = [(name, checker(hint, mends=mends)) for name, hint in hints.items()]
    optional = declared.__optional_keys__
    nullable = {name for name, hint in hints.items() if NoneType in get_args(hint)}  # `Vital` hides it from this

    def check(value: Any) -> Any:
        if type(value) is not dict:
            raise DamageError
        kept = {}
        for name, check_field in checks:
            try:
                kept[name] = check_field(value.get(name, _MISSING))
            except DamageError:
                if name in optional and (mends or name not in value):
                    continue
                if not (mends and name in nullable):
                    raise
                kept[name] = None
        return kept

    return check
