"""Imports lists of nodes: a model's graph, a function's body, or a node's subgraph."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from mlfc.errors import Error, ModelError, UnsupportedError
from mlfc.frontend.common.arguments import UnboundedSizeError
from mlfc.frontend.common.folder import DataFolder
from mlfc.frontend.common.open_sizes import note_bound
from mlfc.frontend.onnx import schemas
from mlfc.frontend.onnx.choices import (
    MAX_DECISIONS,
    Decisions,
    decided,
    joined,
    on_both_sides,
    rejoined,
)
from mlfc.frontend.onnx.protos import array_of, attribute_value, initializers
from mlfc.frontend.onnx.registry import Result, apply_definition, definition_of
from mlfc.frontend.onnx.structure import (
    Functions,
    called_function,
    names_read,
    needed_nodes,
    output_names,
)
from mlfc.frontend.onnx.values import Choice, Value
from mlfc.relay_ir.graph import Origin, Role
from mlfc.relay_ir.tensors.dim import is_dynamic
from mlfc.relay_ir.tensors.dynamic import limited
from mlfc.relay_ir.tensors.operations import cast
from mlfc.relay_ir.tensors.sizes import sizes_in
from mlfc.relay_ir.tensors.tensor import Tensor, constant, current_builder
from mlfc.tir.dtype import FLOAT32

_ROLES = {
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], Role.CONVERSION),
    **dict.fromkeys(["DynamicQuantizeLinear", "DynamicQuantizeMatMul"], Role.DYNAMIC_QUANTIZATION),
    **dict.fromkeys(["Softmax", "QLinearSoftmax"], Role.SOFTMAX),
    **dict.fromkeys(["ReduceMean", "GlobalAveragePool"], Role.MEAN),
    **dict.fromkeys(["QLinearReduceMean", "QLinearGlobalAveragePool"], Role.MEAN),
}

Attributes = Mapping[str, tuple[onnx.AttributeProto, "Scope"]]
"""Each with the scope that it was written in, whose names a graph may read."""


@dataclass(frozen=True)
class Scope:
    """What the names in a list of nodes mean."""

    opsets: Mapping[str, int]
    functions: Functions
    folder: DataFolder | None
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    """None is an input that a function's caller left out."""
    attributes: Attributes = field(default_factory=dict)
    """In a function, those of the call."""
    path: str = ""
    """Goes before the names of nodes, to make them unique in the model."""
    iterations: Iterator[int] = field(default_factory=itertools.count)
    """Counts the unrolled iterations of all the model's loops."""
    bounds: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The user's largest shapes, by the name of the tensor."""
    decisions: Decisions = field(default_factory=dict)

    def lookup(self, name: str) -> Value | None:
        if name and name not in self.values:
            raise ModelError(f"nothing defines the tensor {name!r}; export the model again")
        value = self.values[name] if name else None
        return value and decided(value, self.decisions)

    def inner(self, values: Mapping[str, Value | None]) -> Scope:
        return replace(self, values=self.values.new_child(dict(values)))


class Subgraph:
    """A graph in its scope. Each call adds its stages to the active builder once more."""

    def __init__(
        self, graph: onnx.GraphProto, scope: Scope, path: str = "", outputs: Sequence[str] = ()
    ) -> None:
        self.graph, self.scope, self._path = graph, scope, path
        self._outputs = outputs or output_names(graph)
        self._nodes = needed_nodes(graph.node, self._outputs)
        self._used = _names_used(self._nodes, self._outputs)
        self._weights: dict[str, Tensor] = {}
        self._calls = 0

    def __call__(self, *inputs: Value) -> list[Value]:
        names = [info.name for info in self.graph.input]
        if len(inputs) > len(names) or not set(names[len(inputs) :]) <= {*initializers(self.graph)}:
            raise ModelError(f"its subgraph takes {len(names)} inputs, not {len(inputs)}")
        outputs = self.branch(dict(zip(names, inputs, strict=False)))
        return [joined(x, in_loop=True) for x in outputs]

    def given(self, inputs: Mapping[str, Value]) -> list[Value]:
        """The outputs, for inputs by name."""
        return list(map(joined, self.branch(inputs)))

    def again(self) -> Subgraph:
        """The same graph, whose nodes have the names of a first call."""
        other = Subgraph(self.graph, self.scope, self._path, self._outputs)
        other._weights = self._weights
        return other

    def branch(self, inputs: Mapping[str, Value]) -> list[Value]:
        """Like `given`, but an output may be a `Choice`."""
        for name, tensor in initializers(self.graph).items():
            if name in self._used and name not in inputs and name not in self._weights:
                self._weights[name] = constant(array_of(tensor, self.scope.folder))
        path = f"{self._path}{self._calls}/" if self._calls else self._path
        self._calls += 1
        scope = replace(self.scope.inner({**self._weights, **inputs}), path=path)
        _import_nodes(self._nodes, self._used, scope)
        outputs = [scope.lookup(name) for name in self._outputs]
        if any(output is None for output in outputs):
            raise ModelError("an output of the graph has no value; export the model again")
        return [output for output in outputs if output is not None]


def _names_used(nodes: Mapping[str, onnx.NodeProto], outputs: Sequence[str]) -> set[str]:
    return {*outputs, *(name for node in nodes.values() for name in names_read(node))}


def _import_nodes(nodes: Mapping[str, onnx.NodeProto], used: Container[str], scope: Scope) -> None:
    builder = current_builder()
    caller = builder.origin
    try:
        for name, node in nodes.items():
            builder.origin = Origin(
                node.op_type, scope.path + name, _ROLES.get(node.op_type, Role.OTHER)
            )
            results = _import_node(node, used, scope)
            for output, result in itertools.zip_longest(node.output, results):
                if output and result is not None:
                    scope.values[output] = _settled(result, scope.bounds.get(output))
                elif output in used:
                    raise UnsupportedError(
                        f"its output {output!r} is not supported; export the model for inference"
                    )
    except Error as error:
        if isinstance(error, UnboundedSizeError) and "bounds=" not in str(error):
            option = f"bounds={{{node.output[-1]!r}: (...)}} (--bounds)"
            tensors = "its result, or of a later tensor that grows with it,"
            error.args = (f"{error}, or the largest shape of {tensors} given with {option}",)
        error.args = (f"the {node.op_type} node {name!r}: {error}",)
        raise
    finally:
        builder.origin = caller


def _settled(value: Value, bound: tuple[int, ...] | None) -> Value:
    """The value within its bound, and as a constant if it is a part of a shape that is fixed."""
    if isinstance(value, Choice):
        # A bound is for the side that has its rank.
        sides = (
            _settled(x, None if isinstance(x, Tensor) and x.rank != len(bound or ()) else bound)
            for x in (value.taken, value.other)
        )
        return Choice(value.condition, *sides)
    if not isinstance(value, Tensor):
        return value
    if bound is not None:
        note_bound(value.shape, bound)
        return limited(value, bound)
    # A size has no negative zero, so floats stay as they are.
    if value.dtype.is_float or value.buffer in current_builder().constants:
        return value
    if (found := sizes_in(value)) is None or is_dynamic(*found):
        return value
    return constant(np.reshape(found, value.shape), value.dtype)


def _import_node(
    node: onnx.NodeProto, used: Container[str], scope: Scope
) -> Sequence[Value | None]:
    inputs = [scope.lookup(name) for name in node.input]
    if len(scope.decisions) == MAX_DECISIONS:
        inputs = [x and joined(x) for x in inputs]
    if choice := next((x for x in inputs if isinstance(x, Choice)), None):

        def side(holds: bool) -> Sequence[Value | None]:
            decisions = {**scope.decisions, choice.condition: holds}
            return _import_node(node, used, replace(scope, decisions=decisions))

        return on_both_sides(choice.condition, side, rejoined)
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = _attributes(node, scope)
    node = _as_called(node, inputs, attributes)
    wanted = [name in used for name in node.output]
    if (function := called_function(node, scope.functions)) is not None:
        return _call(function, inputs, attributes, wanted, scope)

    schema, domain = schemas.schema_of(node, scope.opsets), schemas.domain_of(node)
    if schema:
        schemas.check_against_schema(node, inputs, schema)
    definition = definition_of(domain, node.op_type)
    if definition is None:
        if schema is None or not schemas.has_function_body(node):
            raise UnsupportedError("it is not supported; define it with mlfc.register_op (--ops)")
        function = schemas.function_body(node, inputs, schema, scope.opsets[domain])
        return _call(function, inputs, attributes, wanted, scope)

    keywords = {name: _attribute_value(name, *bound) for name, bound in attributes.items()}
    context: dict[str, Any] = {"opset": scope.opsets[domain], "outputs": len(node.output)}
    context["results"] = [Result(name, scope.bounds.get(name)) for name in node.output]
    if not schema or not schemas.computes_in_halves(inputs, schema):
        return apply_definition(definition, inputs, keywords, **context)
    # One rounding for the whole node: its steps would overflow, and its epsilons vanish, in halves.
    dtypes = schemas.output_types(node, inputs, schema)
    wide = [cast(x, FLOAT32) if isinstance(x, Tensor) and schemas.is_half(x) else x for x in inputs]
    results = apply_definition(definition, wide, keywords, **context)
    return [
        cast(x, dtypes[name]) if isinstance(x, Tensor) and name in dtypes else x
        for name, x in zip(node.output, results, strict=False)
    ]


def _attributes(node: onnx.NodeProto, scope: Scope) -> Attributes:
    """A reference to an attribute that the function's caller did not give is no attribute."""
    found = {
        x.name: scope.attributes.get(x.ref_attr_name) if x.ref_attr_name else (x, scope)
        for x in node.attribute
    }
    return {name: bound for name, bound in found.items() if bound is not None}


def _as_called(
    node: onnx.NodeProto, inputs: Sequence[Value | None], attributes: Attributes
) -> onnx.NodeProto:
    """The node without references to attributes, or to inputs that a caller left out."""
    names = ["" if x is None else name for name, x in zip(node.input, inputs, strict=False)]
    if names == node.input and not any(x.ref_attr_name for x in node.attribute):
        return node
    called = onnx.NodeProto(op_type=node.op_type, domain=node.domain, overload=node.overload)
    called.input.extend(names)
    called.output.extend(node.output)
    for name, (attribute, _) in attributes.items():
        called.attribute.append(attribute)
        called.attribute[-1].name = name
    return called


def _attribute_value(name: str, attribute: onnx.AttributeProto, scope: Scope) -> Any:
    if attribute.type == onnx.AttributeProto.GRAPH:
        return Subgraph(attribute.g, scope, f"{current_builder().origin.name}/{name}/")
    return attribute_value(attribute, scope.folder)


def _call(
    function: onnx.FunctionProto,
    inputs: Sequence[Value | None],
    attributes: Attributes,
    wanted: Sequence[bool],
    caller: Scope,
) -> list[Value | None]:
    if len(inputs) > len(function.input) or any(wanted[len(function.output) :]):
        raise ModelError(
            f"its function has {len(function.input)} inputs and {len(function.output)} outputs"
        )
    defaults = {x.name: (x, caller) for x in function.attribute_proto}
    if unknown := attributes.keys() - {*function.attribute, *defaults}:
        raise ModelError(f"its function has no attribute {min(unknown)}")
    scope = replace(
        caller,
        opsets={**caller.opsets, **schemas.opsets_of(function)},
        values=ChainMap(dict(itertools.zip_longest(function.input, inputs))),
        attributes={**defaults, **attributes},
        path=f"{current_builder().origin.name}/",
    )
    outputs = [name if want else "" for name, want in zip(function.output, wanted, strict=False)]
    nodes = needed_nodes(function.node, outputs)
    _import_nodes(nodes, _names_used(nodes, list(filter(None, outputs))), scope)
    return [scope.lookup(name) for name in outputs]
