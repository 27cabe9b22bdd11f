"""Finds the tensors of a model whose data is in other files."""

import os
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto


def external_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Those of its graph, its functions, and their subgraphs at every depth."""
    training = (graph for x in model.training_info for graph in (x.initialization, x.algorithm))
    bodies: list[Any] = [model.graph, *model.functions, *training]
    for body in bodies:
        dense = list(getattr(body, "initializer", ()))
        sparse = list(getattr(body, "sparse_initializer", ()))
        attributes = (x for node in body.node for x in node.attribute)
        for x in (*attributes, *getattr(body, "attribute_proto", ())):
            bodies += (*x.graphs, *[x.g] * x.HasField("g"))
            dense += (*x.tensors, *[x.t] * x.HasField("t"))
            sparse += (*x.sparse_tensors, *[x.sparse_tensor] * x.HasField("sparse_tensor"))
        dense += (part for x in sparse for part in (x.values, x.indices))
        yield from (x for x in dense if x.data_location == TensorProto.EXTERNAL)


def data_locations(model: onnx.ModelProto) -> frozenset[str]:
    """The names of their files."""
    entries = (x for tensor in external_tensors(model) for x in tensor.external_data)
    locations = (os.fsdecode(x.value) for x in entries if x.key == "location")
    return frozenset(x for x in locations if "\0" not in x)
