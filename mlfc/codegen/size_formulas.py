"""Writes down the sizes of outputs that follow from those of the inputs alone."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice

from mlfc.codegen.ports import size_infos
from mlfc.codegen.program import Program
from mlfc.mlf import SizeInfo
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INDEX, INT64
from mlfc.tir.expr import Const, Expr, Load, Op, Sum, const
from mlfc.tir.stage import Map, element_of

_MAX_TOKENS = 200


class _NoFormulaError(Exception):
    pass


def output_sizes(program: Program) -> tuple[SizeInfo, ...]:
    """Each with its formula if it has one, by which a caller can allocate just what a run fills."""
    sizes, ports = size_infos(program.outputs), [x.buffer for x in program.outputs if x.sizes]
    call = next((x.source for x in program.calls if ports and ports[0] in x.results), None)
    if call is None or not isinstance(stage := call.kernel.stages[-1], Map):
        return sizes
    carriers = {x.buffer for x in program.inputs if x.sizes}
    names: dict[Expr, str] = {
        param[at]: size.name
        for param, arg in zip(call.kernel.inputs, call.args, strict=True)
        if arg in carriers
        for at, size in enumerate(size_infos(program.inputs))
    }

    def formula(at: int) -> tuple[str, ...]:
        value = Analyzer().simplify(element_of(stage, [const(at)] * len(stage.axes)))
        try:
            tokens = tuple(islice(_postfix(value, names), _MAX_TOKENS))
        except _NoFormulaError:
            return ()
        return tokens if len(tokens) < _MAX_TOKENS else ()

    return tuple(replace(size, formula=formula(at)) for at, size in enumerate(sizes))


def _postfix(expr: Expr, names: Mapping[Expr, str]) -> Iterator[str]:
    match expr:
        case Const(value):
            yield str(value)
        case Load() if expr in names:
            yield f"${names[expr]}"
        case Op("cast", (x,)) if {x.dtype, expr.dtype} <= {INDEX, INT64}:
            yield from _postfix(x, names)
        case Sum(terms, constant):
            yield str(constant)
            for atom, factor in terms:
                yield from _postfix(atom, names)
                yield from [*[str(factor), "mul"] * (factor != 1), "add"]
        case Op("min" | "max" | "mul" as name, (a, b)) if expr.dtype == INDEX:
            yield from chain(_postfix(a, names), _postfix(b, names), [name])
        case Op("floordiv" as name, (a, Const(divisor))) if divisor > 0:
            yield from chain(_postfix(a, names), [str(divisor), name])
        case _:
            raise _NoFormulaError
