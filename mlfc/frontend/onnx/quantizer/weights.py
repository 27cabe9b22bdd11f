"""Quantises a model's weights, which needs no samples.

Activations stay float, or are rounded in each run to the range that they then have. onnxruntime's
quantisers for this round a whole tensor to one range, and leave out convolutions and tables of
bytes, so the forms are written here.
"""

from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from mlfc.frontend.onnx.quantizer.editing import CONTRIBUTED, Draft, Node, attributes_of
from mlfc.frontend.onnx.quantizer.layers import channel_axes
from mlfc.frontend.onnx.quantizer.variants import FLOAT, Precision, Precisions
from mlfc.frontend.onnx.reference import Model

_BLOCK = 32
_BITS_WITH_SCALE = 4 + 36 / _BLOCK
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85)
"""Shares of a block's range. Fifteen steps are so few that cutting off its ends often pays."""
_BYTE_ACTIVATIONS = 4
"""The `accuracy_level` that lets a product round its input to bytes."""
_UINT4_IR_VERSION = 10
_AXES_INPUT_OPSET = 18
_LEAST_STEP = 1e-30


class CompressedModel:
    """The `Variants` of the modes `"dynamic"` and `"weights"`."""

    def __init__(self, original: Model, *, bits: int, dynamic: bool) -> None:
        draft = Draft(original)
        for node in list(draft.nodes):
            _split_gemm(draft, node)
        self._original = draft.finished()
        self._draft = draft = Draft(self._original)
        self.layers: dict[str, list[Precision]] = {}
        self._forms: dict[tuple[str, str], Node] = {}
        """By layer and precision, the node that gives its result."""
        layers = [(x, axes) for x in draft.nodes if (axes := channel_axes(x, draft.constants))]
        for node, axes in layers:
            size = sum(draft.array(node.input[at]).size for at in axes)
            is_dense = node.op_type == "MatMul" and axes == {1: 1}
            forms = {}
            if bits == 4 and (is_dense or node.op_type == "Gather"):
                forms["int4"] = _in_blocks(draft, node, dynamic), int(size * _BITS_WITH_SCALE / 8)
            forms["int8"] = (
                (_integer_product if dynamic and is_dense else _in_bytes)(draft, node),
                size,
            )
            forms[FLOAT] = node, 4 * size
            least = min(cost for _, cost in forms.values())
            self.layers[node.name] = [Precision(x, y - least, 0) for x, (_, y) in forms.items()]
            self._forms |= {(node.name, x): form for x, (form, _) in forms.items()}

    def model(self, precisions: Precisions) -> Model:
        """The model with those precisions."""
        draft = Draft(self._original)
        chosen = {name: precisions.get(name, x[0].name) for name, x in self.layers.items()}
        draft.nodes = [*self._draft.nodes, *map(self._forms.__getitem__, chosen.items())]
        draft.constants = self._draft.constants
        model = draft.finished()
        if "int4" in chosen.values():
            model.ir_version = max(model.ir_version, _UINT4_IR_VERSION)
        return model


def _split_gemm(draft: Draft, node: Node) -> None:
    """Writes a dense layer as a MatMul and an Add, since only those have quantised forms."""
    if node.op_type != "Gemm" or node.input[1] not in draft.constants:
        return
    given, (x, weights, *bias), result = attributes_of(node), node.input, node.output[0]
    if given.get("transA") or (any(bias) and given.get("beta", 1) != 1):
        return
    matrix = draft.array(weights) * np.float32(given.get("alpha", 1))
    weights = draft.constant(f"{result}/weights", matrix.T if given.get("transB") else matrix)
    product = f"{result}/product" if any(bias) else result
    draft.add("MatMul", [x, weights], product, name=node.name)
    if any(bias):
        draft.add("Add", [product, *bias], result, name=f"{node.name}/bias")


def _rounded_channels(weights: NDArray[Any], axis: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Symmetric int8 values, and a scale for each channel."""
    others = tuple(x for x in range(weights.ndim) if x != axis)
    scale = _nonzero(np.abs(weights).max(others, keepdims=True) / np.float32(127))
    return np.rint(weights / scale).astype(np.int8), scale.ravel()


def _in_bytes(draft: Draft, node: Node) -> Node:
    """The node on int8 weights."""
    result = deepcopy(node)
    for at, axis in channel_axes(node, draft.constants).items():
        name = f"{node.input[at]}/int8_{axis}"
        values, scale = _rounded_channels(draft.array(node.input[at]), axis)
        parts = [
            draft.constant(name, values),
            draft.constant(f"{name}/scale", scale),
            draft.constant(f"{name}/zero_point", np.zeros(scale.size, np.int8)),
        ]
        result.input[at] = draft.add("DequantizeLinear", parts, f"{name}/float", axis=axis)
    return result


def _integer_product(draft: Draft, node: Node) -> Node:
    """A MatMul of bytes. Each row of its input is `low + step * bytes`, with a range of its own.

    One range for all rows, as DynamicQuantizeLinear has, would let one token's huge values, or the
    padding, or another sample in the batch, cost every token its precision.
    """
    (x, source), result = node.input, node.output[0]
    values, scale = _rounded_channels(draft.array(source), 1)
    low, high = (_along_rows(draft, op, x) for op in ("ReduceMin", "ReduceMax"))

    def number(value: float) -> str:
        return draft.constant(f"dynamic/{value}", np.array(value, np.float32))

    span = draft.add("Sub", [high, low], f"{x}/span")
    step = draft.add("Mul", [span, number(1 / 255)], f"{x}/exact_step")
    step = draft.add("Max", [step, number(_LEAST_STEP)], f"{x}/step")
    inverse = draft.add("Div", [number(1), step], f"{x}/inverse")
    steps = draft.add("Mul", [draft.add("Sub", [x, low], f"{x}/raised"), inverse], f"{x}/steps")
    steps = draft.add("Round", [steps], f"{x}/rounded")
    data = draft.add("Cast", [steps], f"{x}/bytes", to=TensorProto.UINT8)
    # With signed weights, onnxruntime's sums saturate on x86 processors that lack VNNI.
    weights = draft.constant(f"{source}/uint8", values.view(np.uint8) ^ 128)
    zero = draft.constant("dynamic/zero_point", np.array(128, np.uint8))
    sums = draft.add("MatMulInteger", [data, weights, "", zero], f"{result}/sums")
    sums = draft.add("Cast", [sums], f"{result}/floats", to=TensorProto.FLOAT)
    columns = draft.constant(f"{source}/column_sums", values.sum(axis=0).astype(np.float32))
    terms = [
        draft.add("Mul", [sums, step], f"{result}/of_steps"),
        draft.add("Mul", [low, columns], f"{result}/of_low"),
    ]
    total = draft.add("Add", terms, f"{result}/unscaled")
    factors = [total, draft.constant(f"{source}/scale", scale)]
    return helper.make_node("Mul", factors, [result], name=node.name)


def _along_rows(draft: Draft, op: str, x: str) -> str:
    if draft.opset < _AXES_INPUT_OPSET:
        return draft.add(op, [x], f"{x}/{op}", axes=[-1])
    return draft.add(op, [x, draft.constant("dynamic/axes", np.array([-1]))], f"{x}/{op}")


def _in_blocks(draft: Draft, node: Node, dynamic: bool) -> Node:
    """A product or a table with four bits for each weight, and a scale for each block of a row."""
    is_table = node.op_type == "Gather"
    source = node.input[0 if is_table else 1]
    rows, name = draft.array(source), f"{source}/int4_{node.op_type}"
    rows = rows if is_table else rows.T
    (count, width), (codes, scales, zeros) = rows.shape, _rounded_blocks(rows)
    if is_table:
        uint4 = helper.tensor_dtype_to_np_dtype(TensorProto.UINT4)
        codes, zeros = codes.reshape(count, -1)[:, :width].astype(uint4), zeros.astype(uint4)
    else:
        codes, scales, zeros = _packed(codes), scales.ravel(), _packed(zeros).ravel()
    data = draft.constant(name, codes)
    rest = draft.constant(f"{name}/scale", scales), draft.constant(f"{name}/zero_point", zeros)
    shared: dict[str, Any] = {"name": node.name, "domain": CONTRIBUTED, "block_size": _BLOCK}
    if is_table:
        inputs = [data, node.input[1], *rest]
        return helper.make_node("GatherBlockQuantized", inputs, node.output, **shared)
    shared |= {"K": width, "N": count, "bits": 4, "accuracy_level": _BYTE_ACTIVATIONS * dynamic}
    return helper.make_node("MatMulNBits", [node.input[0], data, *rest], node.output, **shared)


def _rounded_blocks(rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The codes from 0 to 15 by row and block, and each block's scale and zero point."""
    blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % _BLOCK)]).reshape(len(rows), -1, _BLOCK)
    low = blocks.min(2, keepdims=True, initial=0)
    whole = _nonzero((blocks.max(2, keepdims=True, initial=0) - low) / np.float32(15))
    zeros = np.rint(-low / whole)

    def codes(scales: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.clip(np.rint(blocks / scales) + zeros, 0, 15))

    tried = np.array([whole * np.float32(share) for share in _CLIPPINGS])
    errors = [np.square((codes(x) - zeros) * x - blocks).sum(2, keepdims=True) for x in tried]
    scales = np.choose(np.argmin(errors, axis=0), tried)
    return codes(scales).astype(np.uint8), scales[..., 0], zeros[..., 0].astype(np.uint8)


def _packed(codes: NDArray[Any]) -> NDArray[Any]:
    """Two to a byte along the last axis, the first in the low bits."""
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return np.asarray(even[..., ::2] | even[..., 1::2] << 4)


def _nonzero(scales: NDArray[Any]) -> NDArray[Any]:
    return np.where(scales < np.finfo(np.float32).tiny, np.float32(1), scales)
