"""What can be told about a model from its names alone: which nodes matter, and in what order."""

import graphlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import onnx

from mlfc.errors import ModelError, UnsupportedError
from mlfc.frontend.onnx.protos import initializers
from mlfc.frontend.onnx.registry import definition_of
from mlfc.frontend.onnx.schemas import domain_of, has_function_body
from mlfc.support.wording import first_few

Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]
"""A model's own functions, by domain, name and overload."""

_NAMES_SHOWN = 5


def functions_of(model: onnx.ModelProto) -> Functions:
    """The model's own functions, by domain, name and overload."""
    return {(domain_of(x), x.name, x.overload): x for x in model.functions}


def called_function(node: onnx.NodeProto, functions: Functions) -> onnx.FunctionProto | None:
    """The model's own function that the node calls, if any.

    A definition in Python comes first, so that a user can replace a function with a kernel.
    """
    domain = domain_of(node)
    is_defined = definition_of(domain, node.op_type) is not None
    return None if is_defined else functions.get((domain, node.op_type, node.overload))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The graphs among the node's attributes, without those nested in them."""
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs read from around them."""
    return [*filter(None, node.input), *(x for g in subgraphs(node) for x in outer_names(g))]


def outer_names(graph: onnx.GraphProto) -> list[str]:
    own = {*initializers(graph), *(x.name for x in graph.input)}
    own.update(name for node in graph.node for name in node.output)
    read = [*(name for node in graph.node for name in names_read(node)), *output_names(graph)]
    return [name for name in dict.fromkeys(read) if name not in own]


def output_names(graph: onnx.GraphProto) -> list[str]:
    """The names of the tensors that the graph gives, in order."""
    return [info.name for info in graph.output]


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> dict[str, onnx.NodeProto]:
    """The nodes that the outputs depend on, each after those that it reads, under unique names."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise ModelError(f"two nodes define {name!r}; export the model again")
    reads: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (position := pending.pop()) not in reads:
            reads[position] = [producers[x] for x in names_read(nodes[position]) if x in producers]
            pending += reads[position]
    order = sorted(reads)
    if any(source >= position for position in order for source in reads[position]):
        try:
            order = list(graphlib.TopologicalSorter(reads).static_order())
        except graphlib.CycleError as error:
            where = _name_of(nodes[error.args[1][0]])
            raise ModelError(
                f"the graph has a cycle, through the node {where!r}; export the model again"
            ) from None
    named: dict[str, onnx.NodeProto] = {}
    for position in order:
        name = _name_of(nodes[position])
        named[f"{name} #{position}" if name in named else name] = nodes[position]
    return named


def _name_of(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output))


def refuse_unsupported(model: onnx.ModelProto, rewritten: Container[tuple[str, str]] = ()) -> None:
    """Name every operator that is missing at once, those in subgraphs and functions too.

    Those that are `rewritten`, by domain and name, need no definition in the main graph.
    """
    functions = functions_of(model)
    missing: dict[str, list[str]] = defaultdict(list)
    visited: set[int] = set()

    def visit(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], path: str) -> None:
        for name, node in needed_nodes(nodes, outputs).items():
            for graph in subgraphs(node):
                visit(graph.node, output_names(graph), f"{path}{name}/")
            if (function := called_function(node, functions)) is not None:
                if id(function) not in visited:
                    visited.add(id(function))
                    visit(function.node, function.output, f"{path}{name}/")
            elif not path and (domain_of(node), node.op_type) in rewritten:
                continue
            elif not definition_of(domain_of(node), node.op_type) and not has_function_body(node):
                missing[f"{domain_of(node)}.{node.op_type}".lstrip(".")].append(repr(path + name))

    visit(model.graph.node, output_names(model.graph), "")
    if missing:
        lines = [
            f"  {op}: {first_few(names, _NAMES_SHOWN)}" for op, names in sorted(missing.items())
        ]
        remedy = "Export the model without them, or define them with mlfc.register_op (--ops)."
        raise UnsupportedError("\n".join(["these operators are not supported:", *lines, remedy]))
