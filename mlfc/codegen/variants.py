"""Lets one module hold a program for each of several CPU targets."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlfc.codegen.constants import PackedConstants
from mlfc.codegen.ports import size_infos, tensor_infos
from mlfc.codegen.program import Program
from mlfc.codegen.states import state_values
from mlfc.errors import UnsupportedError
from mlfc.tir.dtype import Array
from mlfc.tir.expr import Buffer


def with_fallbacks(best: Program, fallbacks: Sequence[Program]) -> Program:
    """The first program, which holds the others. A status means the same in all."""
    if not fallbacks:
        return best
    if any(_interface(x) != _interface(best) for x in fallbacks):
        raise UnsupportedError(
            "the targets lay out the model's ports or its state differently, so one module cannot "
            "serve them all; compile a module for each"
        )
    messages = dict.fromkeys(x for program in (best, *fallbacks) for x in program.faults.values())
    statuses = {message: number for number, message in enumerate(messages, start=1)}
    first, *others = (_renumbered(x, statuses) for x in (best, *fallbacks))
    return replace(first, fallbacks=tuple(others))


def _interface(program: Program) -> object:
    ports = [(tensor_infos(x), size_infos(x)) for x in (program.inputs, program.outputs)]
    return ports, [state.info for state in program.states], state_values(program)


def _renumbered(program: Program, statuses: Mapping[str, int]) -> Program:
    calls = (
        replace(x, status=x.status and statuses[program.faults[x.status]]) for x in program.calls
    )
    return replace(program, calls=tuple(calls), faults={n: x for x, n in statuses.items()})


def shared_constants(
    programs: Sequence[Program],
) -> tuple[Mapping[Buffer, Array], dict[Buffer, Buffer]]:
    """The programs' distinct constants, and for each constant the one that has its bytes."""
    if len(programs) == 1:
        return programs[0].constants, {x: x for x in programs[0].constants}
    by_content: dict[bytes, Buffer] = {}
    sources, stand_ins = {}, {}
    for constants in (program.constants for program in programs):
        # Packed copies are made again where they are written, and so are never all in memory.
        lazy = constants.sources if isinstance(constants, PackedConstants) else constants
        for buffer in constants:
            content = np.ascontiguousarray(constants[buffer]).reshape(-1).view(np.uint8)
            stand_ins[buffer] = by_content.setdefault(hashlib.sha256(content.data).digest(), buffer)
            if stand_ins[buffer] is buffer:
                sources[buffer] = lazy[buffer]
    return PackedConstants(sources), stand_ins
