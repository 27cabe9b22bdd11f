"""Builds a graph from an ONNX model, one node at a time."""

import graphlib
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

import onnx
from numpy.typing import ArrayLike

import mlfc.frontend.ops  # noqa: F401  (registers the definitions)
from mlfc.errors import Error, ModelError, UnsupportedError
from mlfc.frontend.arguments import UnknownValueError
from mlfc.frontend.inputs import check_names, fixed_value, input_type, resolve_shapes
from mlfc.frontend.reader import ModelSource, array_of, attribute_value, read_model
from mlfc.frontend.registry import apply_definition, check_against_schema, definition_of
from mlfc.relay_ir.graph import Graph, Origin
from mlfc.relay_ir.tensor import GraphBuilder, Tensor

OLDEST_OPSET = 7
"""Before it, broadcasting meant something else."""
_NAMES_SHOWN = 5


def import_model(
    source: ModelSource,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | range] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
) -> Graph:
    shapes, dims = {} if shapes is None else shapes, {} if dims is None else dims
    constants = {} if constants is None else constants
    model = read_model(source)
    graph = model.graph
    opsets = _opsets(model)
    nodes = _needed_nodes(graph)
    _refuse_unsupported(nodes)

    # An input with an initializer is a weight, unless the user gives it another value.
    weights = {tensor.name: tensor for tensor in graph.initializer}
    check_names("constants", constants, (info.name for info in graph.input), "inputs")
    fixed = {x.name: fixed_value(x, constants[x.name]) for x in graph.input if x.name in constants}
    inputs = [info for info in graph.input if info.name in fixed or info.name not in weights]
    dtypes = {info.name: input_type(info) for info in inputs}
    resolved = resolve_shapes(inputs, shapes, dims, fixed)

    outputs = [info.name for info in graph.output]
    used = {name for node in nodes.values() for name in node.input} | set(outputs)
    with GraphBuilder().active() as builder:
        values = {k: builder.constant(array_of(v)) for k, v in weights.items() if k in used}
        for name, dtype in dtypes.items():
            if name in fixed:
                values[name] = builder.constant(fixed[name])
            else:
                values[name] = builder.input(name, resolved[name], dtype)
        for origin, node in nodes.items():
            builder.origin = origin
            try:
                values |= _import_node(node, values, opsets, used)
            except Error as error:
                error.args = (f"the {origin.op} node {origin.name!r}: {error}",)
                if isinstance(error, UnknownValueError):
                    _name_inputs(error, builder.finish({}))
                raise
        return builder.finish({name: _lookup(values, name) for name in outputs})


def _name_inputs(error: UnknownValueError, graph: Graph) -> None:
    needed = {error.tensor.buffer}
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.stage.outputs):
            needed.update(node.stage.inputs)
    error.inputs = tuple(port.name for port in graph.inputs if port.buffer in needed)
    if error.inputs:
        option = ", ".join(f"{name!r}: ..." for name in error.inputs)
        error.args = (f"{error}; fix what it depends on with constants={{{option}}} (--constants)",)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, and mlfc reads {OLDEST_OPSET} to {newest}; "
            "export it with one of those, or convert it with onnx.version_converter"
        )
    return opsets


def _needed_nodes(graph: onnx.GraphProto) -> dict[Origin, onnx.NodeProto]:
    """The nodes that the outputs depend on, each after those that it reads, under unique names."""
    nodes = list(graph.node)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise ModelError(f"two nodes define {name!r}; export the model again")
    reads: dict[int, list[int]] = {}
    pending = [producers[info.name] for info in graph.output if info.name in producers]
    while pending:
        if (position := pending.pop()) not in reads:
            reads[position] = [producers[x] for x in nodes[position].input if x in producers]
            pending += reads[position]
    order = sorted(reads)
    if any(source >= position for position in order for source in reads[position]):
        try:
            order = list(graphlib.TopologicalSorter(reads).static_order())
        except graphlib.CycleError:
            raise ModelError("the graph has a cycle; export the model again") from None
    named: dict[Origin, onnx.NodeProto] = {}
    for position in order:
        node = nodes[position]
        origin = Origin(node.op_type, node.name or next(filter(None, node.output)))
        named[origin._replace(name=f"{origin.name} #{position}") if origin in named else origin] = (
            node
        )
    return named


def _refuse_unsupported(nodes: Mapping[Origin, onnx.NodeProto]) -> None:
    missing: dict[str, list[str]] = defaultdict(list)
    for origin, node in nodes.items():
        domain = _domain(node.domain)
        if definition_of(domain, node.op_type) is None:
            missing[f"{domain}.{node.op_type}".lstrip(".")].append(repr(origin.name))
    if missing:
        lines = [
            f"  {op}: {', '.join(names[:_NAMES_SHOWN])}"
            + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")
            for op, names in sorted(missing.items())
        ]
        remedy = "Export the model without them, or with others that compute the same."
        raise UnsupportedError("\n".join(["these operators are not supported:", *lines, remedy]))


def _lookup(values: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in values:
        raise ModelError(f"nothing defines the tensor {name!r}; export the model again")
    return values[name]


def _import_node(
    node: onnx.NodeProto,
    values: Mapping[str, Tensor],
    opsets: Mapping[str, int],
    used: Container[str],
) -> dict[str, Tensor]:
    domain = _domain(node.domain)
    if domain not in opsets:
        raise ModelError(f"the model imports no opset for {domain or 'ONNX'}; export it again")
    inputs = [_lookup(values, name) if name else None for name in node.input]
    if onnx.defs.has(node.op_type, domain):
        if not onnx.defs.has(node.op_type, opsets[domain], domain):
            raise ModelError(f"opset {opsets[domain]} has no such operator")
        schema = onnx.defs.get_schema(node.op_type, opsets[domain], domain)
        check_against_schema(node, inputs, schema)
    while inputs and inputs[-1] is None:
        inputs.pop()
    definition = definition_of(domain, node.op_type)
    assert definition is not None
    attributes = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    count = len(node.output)
    results = apply_definition(definition, inputs, attributes, opset=opsets[domain], outputs=count)
    for name in node.output[len(results) :]:
        if name and name in used:
            raise UnsupportedError(
                f"its output {name!r} is not supported; export the model for inference"
            )
    return {name: tensor for name, tensor in zip(node.output, results, strict=False) if name}
