"""Builds a graph from an ONNX model."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import mlfc.frontend.onnx.ops  # noqa: F401  (registers the definitions)
from mlfc.frontend.common.binding import Binding, BlanketBound
from mlfc.frontend.common.input_shapes import (
    blaming_shapes,
    check_names,
    checked_bounds,
    with_named_ranges,
)
from mlfc.frontend.common.open_sizes import OpenSizes
from mlfc.frontend.common.ports import Ports, naming_inputs
from mlfc.frontend.onnx.boundary import tensor_outputs
from mlfc.frontend.onnx.extent import check_extent
from mlfc.frontend.onnx.inputs import declared_shape, defined_names, input_type
from mlfc.frontend.onnx.labels import REWRITTEN, numbered
from mlfc.frontend.onnx.protos import initializers
from mlfc.frontend.onnx.reader import ModelFile
from mlfc.frontend.onnx.schemas import opsets_of
from mlfc.frontend.onnx.scope import Scope, Subgraph
from mlfc.frontend.onnx.state_sizes import Dims, with_state_sizes
from mlfc.frontend.onnx.structure import functions_of, output_names, refuse_unsupported
from mlfc.relay_ir.graph import Graph
from mlfc.relay_ir.tensors.boundary import Boundary
from mlfc.relay_ir.tensors.tensor import GraphBuilder, Shape, Tensor
from mlfc.target import Cores

log = logging.getLogger("mlfc")


def import_onnx(
    file: ModelFile, binding: Binding, *, for_gpu: bool = False, cores: Cores | None = None
) -> Graph:
    """The model's graph, with the types that the model gives its tensors."""
    declared = {info.name: declared_shape(info) for info in file.model.graph.input}
    binding = with_named_ranges(binding, declared)
    with blaming_shapes(binding.shapes, declared):
        return _import(file, binding, for_gpu=for_gpu, cores=cores)


def _import(file: ModelFile, binding: Binding, *, for_gpu: bool, cores: Cores | None) -> Graph:
    shapes, dims, constants, bounds, _ = binding
    constants = {} if constants is None else constants
    graph = file.model.graph
    functions = functions_of(file.model)
    check_extent("the model", graph, functions)
    limits = checked_bounds(bounds, defined_names(graph))
    refuse_unsupported(file.model, REWRITTEN)
    numbers = numbered(file.model)
    graph, opsets = numbers.model.graph, opsets_of(numbers.model)

    # An input with an initializer is a weight, unless the user gives it another value.
    weights = initializers(graph)
    check_names("constants", constants, (info.name for info in graph.input), "inputs")
    inputs = [info for info in graph.input if info.name in constants or info.name not in weights]
    declared = {info.name: declared_shape(info) for info in inputs}
    ports = Ports(binding, declared, {x.name: input_type(x) for x in inputs}, output_names(graph))

    def started(builder: GraphBuilder, dims: Dims) -> tuple[Scope, Boundary, dict[str, Tensor]]:
        boundary, values = ports.start(builder, dims)
        return Scope(opsets, functions, file.folder, bounds=limits), boundary, values

    def shapes_of(dims: Dims, names: list[str]) -> dict[str, Shape]:
        with GraphBuilder().active() as builder, OpenSizes().active():
            builder.is_trial = True
            scope, _, values = started(builder, dims)
            results = Subgraph(graph, scope, outputs=names).given(values)
            outputs = tensor_outputs(dict(zip(names, results, strict=True)))
            return {name: outputs[name].shape for name in names}

    def imported(dims: Dims, open_sizes: OpenSizes) -> Graph:
        with GraphBuilder(for_gpu=for_gpu, cores=cores).active() as builder, open_sizes.active():
            scope, boundary, values = started(builder, dims)
            with naming_inputs(boundary):
                results = Subgraph(graph, scope).given(values)
                outputs = tensor_outputs(dict(zip(output_names(graph), results, strict=True)))
            return ports.finish(boundary, outputs)

    with _each_message_once():
        settled = {*weights, *constants, *(shapes if isinstance(shapes, Mapping) else ())}
        sizes = with_state_sizes(
            {} if dims is None else dims, graph, ports.pairs, settled, shapes_of
        )
        default = bounds.limit if isinstance(bounds, BlanketBound) else None
        first = OpenSizes(None if limits else {}, default)
        result = imported(sizes, first)
        if limits and (solved := first.solved()):
            result = imported(sizes, OpenSizes(solved))
    return numbers.described(result)


@contextmanager
def _each_message_once() -> Iterator[None]:
    seen: set[tuple[int | None, str]] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add((record.thread, record.getMessage()))
        return len(seen) > count

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
