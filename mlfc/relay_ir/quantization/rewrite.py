"""The pass. It adds integer stages, and leaves the float ones that they replace to die."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from mlfc.errors import OptionError
from mlfc.relay_ir.constants import Constants
from mlfc.relay_ir.graph import Graph, Node, Origin, merge_origins
from mlfc.relay_ir.passes.dead_code import remove_dead_code
from mlfc.relay_ir.quantization.fixed import Reader, Term
from mlfc.relay_ir.quantization.reductions import integer_reduce
from mlfc.relay_ir.quantization.requantize import ROUNDINGS, Request
from mlfc.relay_ir.quantization.scope import Scope
from mlfc.relay_ir.quantization.softmax import integer_softmax
from mlfc.tir.dtype import FLOAT64, INDEX, DType
from mlfc.tir.expr import Buffer, Expr, Load, Op, cast, op
from mlfc.tir.patterns import is_view, points
from mlfc.tir.stage import Axis, Map, Reduce, Stage, element_of
from mlfc.tir.visit import replace_node, rewrite_loads, walk

log = logging.getLogger("mlfc")

_MAX_NODES = 200
_NAMES_SHOWN = 20
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


def fuse_quantization(graph: Graph, rounding: str) -> Graph:
    if not isinstance(rounding, str) or rounding not in ROUNDINGS:
        raise OptionError(f"rounding is {rounding!r}; choose {' or '.join(map(repr, ROUNDINGS))}")
    if not any(
        node.origins[0].op in _CONVERSIONS or _quantized(node.stage) for node in graph.nodes
    ):
        return graph
    rewriter = _Rewriter(graph, rounding)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            rewriter.add(node)
    constants = {**graph.constants, **rewriter.made}
    graph = remove_dead_code(replace(graph, constants=constants, nodes=tuple(rewriter.nodes)))
    rewriter.report_floats(graph)
    return graph


def _quantized(stage: Stage) -> tuple[Expr, Expr, Expr] | None:
    """The value, scale and zero point of a stage that quantises."""
    match stage.values:
        case (Op("cast", (Op("add", (Op("round", (Op("div", (x, scale)),)), zero)),)) as result,):
            if isinstance(stage, Map) and result.dtype.kind in ("int", "uint"):
                return (x, scale, zero) if result.dtype.bits <= 16 else None
    return None


class _Rewriter:
    def __init__(self, graph: Graph, rounding: str) -> None:
        self.nodes: list[Node] = []
        self.made: dict[Buffer, np.ndarray] = {}
        self._round = ROUNDINGS[rounding]
        self._known = Constants(graph.constants)
        # Each float tensor that depends only on integers and constants, as one expression of those.
        self._inlined: dict[Buffer, Node] = {}
        self._ranges: dict[Buffer, tuple[int, int]] = {}
        self._sums: set[Buffer] = set()
        self._softmaxes: dict[Origin, Stage] = {}
        self._last = {node.origins[0]: node for node in graph.nodes}
        self._conversions: set[Buffer] = set()
        self._has_activations = False

    def add(self, node: Node) -> None:
        stage = node.stage
        constant = self._known.consider(stage)
        inlined = self._inline(node) if stage.outputs and points(stage) else None
        if _quantized(stage) and not constant:
            self._has_activations = True
            self._conversions.add(stage.output)
            if inlined and (value := self._quantize(inlined.stage)) is not None:
                node = Node(replace(stage, values=(value,)).simplified(), inlined.origins)
        elif inlined and stage.output.dtype.is_float:
            if isinstance(stage, Map):
                self._inlined[stage.output] = inlined
            elif isinstance(inlined.stage, Reduce) and len(stage.values) == 1 and not constant:
                node = self._reduce(node, inlined.stage, inlined.origins)
        self.nodes.append(node)
        if self._last[origin := node.origins[0]].stage is stage and origin in self._softmaxes:
            self._inlined[stage.output] = Node(self._softmaxes[origin], node.origins)

    def _inline(self, node: Node) -> Node | None:
        floats = [x for x in node.stage.inputs if x.dtype.is_float]
        if not all(x in self._inlined or x in self._known for x in floats):
            return None

        def expand(load: Load) -> Expr:
            source = self._inlined.get(load.buffer)
            return element_of(source.stage, load.indices) if source else load

        stage = node.stage.map_exprs(partial(rewrite_loads, rule=expand)).simplified()
        if sum(1 for _ in walk(*stage.exprs)) > _MAX_NODES:
            return None
        sources = [self._inlined[x] for x in floats if x in self._inlined]
        origins = [x for x in merge_origins(sources) if x.op not in _CONVERSIONS]
        return Node(stage, tuple(dict.fromkeys([*origins, *node.origins])))

    def _reader(self, stage: Stage) -> Reader:
        return Reader(Scope(stage.all_axes, self._known, self.made), self._ranges)

    def _dequantized(self, stage: Stage, term: Term, scope: Scope, dtype: DType) -> Map:
        """The float tensor that `stage` defines, computed from its integer form in `dtype`."""
        real = cast(term.centred(scope), dtype) * scope.expr(term.scale, dtype)
        self._ranges |= dict.fromkeys(term.steps.buffers, (term.low, term.high))
        return Map(stage.outputs, stage.axes, (cast(real, stage.output.dtype),))

    def _reduce(self, node: Node, stage: Reduce, origins: tuple[Origin, ...]) -> Node:
        reader = self._reader(stage)
        if node.origins[0].op == "Softmax" and isinstance(node.stage, Reduce):
            if stage.reducer == "max" and (logits := reader.term(stage.value)):
                self._softmax(node.origins[0], node.stage, logits, reader.scope)
            return node
        found = integer_reduce(stage, reader)
        if found is None:
            return node
        self._has_activations = True
        self.nodes.append(Node(found.stage.simplified(), origins))
        if stage.reducer == "add" and len(found.stage.loads) == 1:
            self._sums.add(found.stage.output)
        # A quantiser further on should see the scale unrounded; float code should not need doubles.
        exact = self._dequantized(stage, found.result, reader.scope, FLOAT64)
        self._inlined[stage.output] = Node(exact, node.origins)
        self._conversions.add(stage.output)
        return node.with_stage(
            self._dequantized(stage, found.result, reader.scope, stage.output.dtype)
        )

    def _softmax(self, origin: Origin, peak: Reduce, logits: Term, scope: Scope) -> None:
        """Only a quantiser reads this form: it lacks the precision that small floats have."""
        if found := integer_softmax(peak, logits, scope):
            self.nodes += [Node(stage.simplified(), (origin,)) for stage in found.stages]
            result = replace(found.stages[-1], outputs=self._last[origin].stage.outputs)
            self._softmaxes[origin] = self._dequantized(result, found.result, scope, FLOAT64)

    def _quantize(self, stage: Stage) -> Expr | None:
        reader, parts = self._reader(stage), _quantized(stage)
        if parts is None or not all(map(reader.scope.is_constant, parts[1:])):
            return None
        scope, dtype = reader.scope, stage.output.dtype
        x, scale, zero = parts
        steps, zeros = scope.array(scale).astype(np.float64), scope.array(zero).astype(np.int64)
        least, greatest = map(int, dtype.limits)
        if not steps.min() > 0:
            return None

        def direct(value: Expr) -> Expr:
            return cast(op("round", value / scale) + zero, dtype)

        def convert(value: Expr, low: int, high: int) -> Expr | None:
            """Quantising keeps order, so it passes through `min` and `max` as well as guards."""
            match value:
                case _ if scope.is_constant(value):
                    return scope.expr(scope.array(direct(value)).clip(low, high), dtype)
                case Op("guard" | "select" as name, (test, *arms)) if not test.buffers:
                    a, b = (convert(arm, low, high) for arm in arms)
                    return None if a is None or b is None else op(name, test, a, b)
                case Op("min" | "max" as name, (a, b)) if scope.is_constant(b):
                    limit = scope.array(direct(b)).clip(low, high)
                    if limit.size == 1 and not np.isnan(scope.array(b)).any():
                        ends = (limit.item(), high) if name == "max" else (low, limit.item())
                        return convert(a, *ends)
            fixed = reader.fixed(value)
            if fixed and (fixed := fixed.divided(steps)).is_finite:
                request = Request(fixed, scope, zeros, greatest - least + 1, self._sums)
                if rounded := self._round(request):
                    result = rounded.value + scope.expr(zeros, rounded.value.dtype)
                    if rounded.low + zeros.min() < low:
                        result = op("max", result, low)
                    if rounded.high + zeros.max() > high:
                        result = op("min", result, high)
                    return cast(result, dtype)
            return _looked_up(op("min", op("max", direct(value), low), high), scope)

        return convert(x, least, greatest)

    def report_floats(self, graph: Graph) -> None:
        left = [
            node
            for node in graph.nodes
            if node.origins[0].op not in _CONVERSIONS
            and not is_view(node.stage)
            and any(x.dtype.is_float and x not in self._known for x in node.stage.inputs)
            and self._conversions.isdisjoint(node.stage.outputs)
        ]
        names = [f"{origin.op} {origin.name!r}" for origin in merge_origins(left)]
        if names and self._has_activations:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            log.warning("these nodes stay in float: %s%s", ", ".join(names[:_NAMES_SHOWN]), more)


def _looked_up(value: Expr, scope: Scope) -> Expr | None:
    """Any function of one 8-bit element, from a table of its 256 results."""
    elements = [x for x in walk(value) if isinstance(x, Load) and not scope.is_constant(x)]
    if len(elements) != 1 or elements[0].dtype.bits != 8 or elements[0].dtype.kind == "bool":
        return None
    element, entry = elements[0], Axis("entry", 256)
    least = int(element.dtype.limits[0])
    function = replace_node(value, element, cast(entry + least, element.dtype))
    if function.vars != {entry}:
        return None
    results = replace(scope, axes=[entry]).array(function)
    table = scope.table(np.broadcast_to(results, 256), value.dtype)
    return table[cast(element, INDEX) - least]
