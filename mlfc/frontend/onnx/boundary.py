"""Rewrites a model that takes or gives sequences and optionals into one of tensors only."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from mlfc.errors import InputError, UnsupportedError
from mlfc.frontend.onnx.ops.sequence import fixed_items
from mlfc.frontend.onnx.protos import initializers
from mlfc.frontend.onnx.reader import ModelFile
from mlfc.frontend.onnx.values import TensorSequence, Value, describe
from mlfc.relay_ir.tensors.tensor import Tensor
from mlfc.tir.dtype import Array

Parts = Mapping[str, list[str] | None]
"""For each output that is a sequence, the names of its tensors. For an empty optional, None."""


class StructuredOutputError(UnsupportedError):
    """Some outputs are sequences or optionals. `parts` says how to make tensors of them."""

    def __init__(self, outputs: Mapping[str, Value]) -> None:
        name, value = next(iter(outputs.items()))
        super().__init__(
            f"the output {name!r} is {describe(value)}; export the model with tensor outputs only"
        )
        self.parts: Parts = {
            name: _part_names(name, len(fixed_items(x))) if isinstance(x, TensorSequence) else None
            for name, x in outputs.items()
        }


def tensor_outputs(outputs: Mapping[str, Value]) -> dict[str, Tensor]:
    """The same outputs, which must all be tensors."""
    if others := {name: x for name, x in outputs.items() if not isinstance(x, Tensor)}:
        raise StructuredOutputError(others)
    return {name: x for name, x in outputs.items() if isinstance(x, Tensor)}


def _part_names(name: str, count: int) -> list[str]:
    return [f"{name}[{n}]" for n in range(count)]


def _copy(file: ModelFile) -> ModelFile:
    model = onnx.ModelProto()
    model.CopyFrom(file.model)
    return replace(file, model=model)


def flatten_inputs(feeds: Mapping[str, Any]) -> dict[str, Array]:
    """The feeds as arrays by name: one for each item of a list, and none for None."""
    arrays: dict[str, Array] = {}
    for name, value in feeds.items():
        if isinstance(value, list):
            arrays |= dict(zip(_part_names(name, len(value)), map(np.asarray, value), strict=True))
        elif value is not None:
            arrays[name] = np.asarray(value)
    return arrays


def with_flat_inputs(file: ModelFile, feeds: Mapping[str, Any]) -> ModelFile:
    """A model that takes what `flatten_inputs` gives. A feed overrides an initializer."""
    flat = _copy(file)
    graph, weights = flat.model.graph, initializers(file.model.graph)
    del graph.input[:]
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name in feeds:
            del graph.initializer[at]
    for info in file.model.graph.input:
        name, described = info.name, info.type
        if name not in feeds:
            if name not in weights:
                raise InputError(f"the input {name!r} is missing")
            continue
        value, is_optional = feeds[name], described.HasField("optional_type")
        described = described.optional_type.elem_type if is_optional else described
        if value is None and is_optional:
            graph.node.append(helper.make_node("Optional", [], [name], type=described))
        elif value is None or isinstance(value, list) != described.HasField("sequence_type"):
            raise InputError(
                f"the input {name!r} is a {type(value).__name__}; give an array for a tensor, "
                "and a list for a sequence"
            )
        elif isinstance(value, list):
            item, names = described.sequence_type.elem_type, _part_names(name, len(value))
            code = item.tensor_type.elem_type
            graph.input.extend(helper.make_tensor_value_info(x, code, None) for x in names)
            graph.node.append(
                helper.make_node("SequenceConstruct", names, [name])
                if names
                else helper.make_node("SequenceEmpty", [], [name], dtype=code)
            )
        else:
            graph.input.append(helper.make_value_info(name, described))
    return flat


def with_flat_outputs(file: ModelFile, parts: Parts) -> ModelFile:
    """A copy of the model that gives the tensors of each sequence, and no empty optional."""
    flat = _copy(file)
    graph = flat.model.graph
    del graph.output[:]
    graph.output.extend(info for info in file.model.graph.output if info.name not in parts)
    given = {info.name for info in graph.input}
    for sequence, names in parts.items():
        for at, name in enumerate(names or ()):
            graph.output.add(name=name)
            if name not in given:
                position = f"{name} position"
                graph.initializer.append(onnx.numpy_helper.from_array(np.array(at), position))
                graph.node.append(helper.make_node("SequenceAt", [sequence, position], [name]))
    return flat
