"""A hash of all that there is to stages, kernels or options. It may change in any release.

It takes every field of every dataclass, so a new field needs no change here. The keys of tuning
records are another hash, which leaves things out and may never change.
"""

import hashlib
import struct
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from typing import Any

from mlfc.tir.dtype import DType
from mlfc.tir.expr import Address, Buffer, Call, Const, Expr, Load, Op, String, Sum, Var

_DERIVED = ("rank", "vars")
_PLAIN = {int, bool, str, type(None)}
_NUMBERED = (Expr, Buffer)
_ATOMS = (int, str, Enum)
_type_name = cache(DType.__str__)


def digest(*values: object) -> str:
    """A hash that is blind only to which objects the values' variables and buffers are."""
    words: list[object] = []
    numbers: dict[object, int] = {}

    pending: list[Any] = [values]
    while pending:
        value = pending.pop()
        if (kind := type(value)) in _PLAIN:
            words.append(value)
        elif isinstance(value, _NUMBERED) and value in numbers:
            words.append((numbers[value],))
        elif isinstance(value, float):
            words.append(struct.pack("d", value))
        elif isinstance(value, _ATOMS):
            words.append([value])
        else:
            if isinstance(value, _NUMBERED):
                numbers[value] = len(numbers)
            parts = _parts(value, numbers)
            words.append((kind.__name__, len(parts)))
            pending += reversed(parts)
    # A sum orders its variables by age.
    variables = sorted((x for x in numbers if isinstance(x, Var)), key=lambda x: x.rank)
    return hashlib.sha256(repr([words, [numbers[x] for x in variables]]).encode()).hexdigest()


def _parts(value: Any, numbers: dict[object, int]) -> Any:
    match value:
        case Op() | Call():
            return value.name, _type_name(value.dtype), *value.args
        case Var():
            return [x for name, x in vars(value).items() if name not in _DERIVED]
        case Const():
            return value.value, _type_name(value.dtype)
        case Sum():
            return value.constant, *value.args, *(factor for _, factor in value.terms)
        case Load():
            return value.buffer, *value.args
        case Address(buffer, offset):
            return buffer, offset
        case String(text):
            return (text,)
        case tuple() | list():
            return value
        case frozenset():
            return sorted(value, key=lambda x: (numbers.get(x, -1), repr(x)))
    if is_dataclass(value):
        return [getattr(value, name) for name in value.__dataclass_fields__]
    raise TypeError(f"cannot hash a {type(value).__name__}")
