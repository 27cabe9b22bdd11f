"""Gives a quantised model int8 inputs and outputs, for firmware with no floats."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from mlfc.frontend.onnx.quantizer.editing import Draft, Node, readers_of
from mlfc.frontend.onnx.quantizer.static import Ranges
from mlfc.frontend.onnx.reference import Model


class IntegerPorts:
    """The scales and zero points of a model's float ports, and the conversions that they give."""

    def __init__(self, model: Model, ranges: Ranges) -> None:
        """A port takes those of the rounding beside it in the int8 model, or else its range's."""
        draft = Draft(model)
        self._parameters: dict[str, tuple[np.float32, np.int8]] = {}
        for info in (*draft.inputs, *draft.outputs):
            if info.type.tensor_type.elem_type != TensorProto.FLOAT:
                continue
            if beside := _roundings_beside(draft, info.name):
                scale, zero = map(draft.array, beside[0].input[1:])
            else:
                low, high = min(ranges[info.name][0], 0), max(ranges[info.name][1], 0)
                scale = np.array((high - low) / 255 or 1)
                zero = np.rint(-128 - low / scale)
            self._parameters[info.name] = np.float32(scale), np.int8(zero)

    def attached(self, model: Model) -> Model:
        """The model with int8 in place of each float port."""
        draft = Draft(model)
        inputs = {x.name for x in draft.inputs}
        inner = {name: f"{name}/float" for name in self._parameters}
        draft.rename(inner)
        for name, (scale, zero) in self._parameters.items():
            both = [
                draft.constant(f"{name}/{what}", np.asarray(value))
                for what, value in (("scale", scale), ("zero_point", zero))
            ]
            if name in inputs:
                draft.add("DequantizeLinear", [name, *both], inner[name])
            else:
                draft.add("QuantizeLinear", [inner[name], *both], name)
        draft.retype(self._parameters, TensorProto.INT8)
        return draft.finished()

    def quantized(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs as the ports take them."""
        result = dict(inputs)
        for name in inputs.keys() & self._parameters.keys():
            scale, zero = self._parameters[name]
            result[name] = np.asarray(
                np.clip(np.rint(inputs[name] / scale) + zero, -128, 127), np.int8
            )
        return result

    def dequantized(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """The floats that the outputs stand for."""
        result = dict(outputs)
        for name in outputs.keys() & self._parameters.keys():
            scale, zero = self._parameters[name]
            result[name] = (outputs[name].astype(np.float32) - zero) * scale
        return result


def _roundings_beside(draft: Draft, name: str) -> list[Node]:
    readers = readers_of(draft.nodes)[name]
    found = [x for x in readers if x.op_type == "QuantizeLinear"]
    return found or [x for x in draft.nodes if x.op_type == "DequantizeLinear" and name in x.output]
