"""Runs a model that has a user's own operators: those with NumPy, and the rest on an engine."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx
from onnx import helper

from mlfc.errors import UnsupportedError
from mlfc.frontend.common.binding import Binding
from mlfc.frontend.onnx.custom import is_registered
from mlfc.frontend.onnx.importer import import_onnx
from mlfc.frontend.onnx.reader import ModelFile
from mlfc.frontend.onnx.schemas import domain_of
from mlfc.frontend.onnx.structure import (
    called_function,
    functions_of,
    names_read,
    needed_nodes,
    output_names,
    subgraphs,
)
from mlfc.relay_ir.constants import Constants

Runner = Callable[[Mapping[str, Any]], dict[str, Any]]
"""A function from a model's inputs to its outputs, by name."""


def registered_nodes(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """By name, the nodes that are, or hold, an operator from `register_op`."""
    functions = functions_of(model)

    def holds_one(node: onnx.NodeProto) -> bool:
        inner = [x for graph in subgraphs(node) for x in graph.node]
        if called := called_function(node, functions):
            inner += called.node
        return is_registered(domain_of(node), node.op_type) or any(map(holds_one, inner))

    return {node.name: node for node in model.graph.node if holds_one(node)}


def described(name: str, array: Any) -> onnx.ValueInfoProto:
    """A tensor of the array's type and rank, with any sizes."""
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, [None] * array.ndim)


def run_in_parts(
    model: onnx.ModelProto,
    registered: Mapping[str, onnx.NodeProto],
    engine: Callable[[onnx.ModelProto], Runner],
) -> Runner:
    """Cuts the model wherever it passes between the registered nodes and the others."""
    results = output_names(model.graph)
    nodes = needed_nodes(model.graph.node, results).values()
    parts = [list(part) for _, part in groupby(nodes, lambda x: x.name in registered)]
    weights = {x.name: x for x in model.graph.initializer}
    runners: dict[int, Runner] = {}

    def submodel(at: int, feeds: Mapping[str, Any]) -> onnx.ModelProto:
        wanted = {*results, *(name for part in parts[at + 1 :] for name in _read_by(part))}
        graph = helper.make_graph(
            parts[at],
            "part",
            [described(name, array) for name, array in feeds.items()],
            [onnx.ValueInfoProto(name=x) for node in parts[at] for x in node.output if x in wanted],
            [weights[x] for x in _read_by(parts[at]) if x in weights and x not in feeds],
        )
        return onnx.ModelProto(
            ir_version=model.ir_version,
            opset_import=model.opset_import,
            functions=model.functions,
            graph=graph,
        )

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(inputs)
        for at, part in enumerate(parts):
            feeds = {x: np.asarray(values[x]) for x in _read_by(part) if x in values}
            if at not in runners:
                start = _evaluator if part[0].name in registered else engine
                runners[at] = start(submodel(at, feeds))
            values |= runners[at](feeds)
        return {name: values[name] for name in results}

    return run


def _read_by(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in names_read(node)))


def _evaluator(model: onnx.ModelProto) -> Runner:
    """With its inputs as constants, a model folds to its results."""

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        graph = import_onnx(ModelFile(model), Binding(constants=inputs))
        known = Constants(graph.constants)
        for node in graph.nodes:
            known.consider(node.stage)
        if not all(x.buffer in known for x in graph.outputs):
            raise UnsupportedError(
                f"the node {model.graph.node[0].name!r} cannot run without being compiled, as one "
                "that calls a packed function cannot; split the model there"
            )
        return {x.name: np.reshape(known[x.buffer], x.shape) for x in graph.outputs}

    return run
