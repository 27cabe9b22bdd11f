"""Which nodes are layers with weights, and along which axis the scales of those vary."""

from collections.abc import Iterator, Mapping

from onnx import TensorProto

from mlfc.frontend.onnx.protos import initializers
from mlfc.frontend.onnx.quantizer.editing import Node, attributes_of
from mlfc.frontend.onnx.reference import Model
from mlfc.frontend.onnx.structure import subgraphs

RECURRENT = ("LSTM", "GRU", "RNN")
PRODUCTS = ("Conv", "Gemm", "MatMul")


def channel_axes(node: Node, constants: Mapping[str, TensorProto]) -> dict[int, int]:
    """The node's inputs that are float weights, each with the axis of the channels it gives."""
    stored = {at: constants[x] for at, x in enumerate(node.input) if x in constants}
    floats = {at: x.dims for at, x in stored.items() if x.data_type == TensorProto.FLOAT}
    shapes = {at: dims for at, dims in floats.items() if len(dims) > 1 and all(dims)}
    if node.domain or not shapes:
        return {}
    given, axes = attributes_of(node), {}
    match node.op_type:
        case "Conv":
            axes = {1: 0}
        case "ConvTranspose" if 1 in shapes:
            # The second axis has only one group's channels, and a depthwise layer's is 1.
            axes = {1: 0 if given.get("group", 1) > shapes[1][1] else 1}
        case "Gemm":
            axes = {0: 1 if given.get("transA") else 0, 1: 0 if given.get("transB") else 1}
        case "MatMul":
            axes = {at: len(dims) - 2 + at for at, dims in shapes.items()}
        case "Gather" if not given.get("axis") and len(shapes[0]) == 2:
            axes = {0: 0}
        case op if op in RECURRENT:
            axes = {1: 1, 2: 1}
    return {at: axis for at, axis in axes.items() if at in shapes}


def dense_layers(model: Model) -> list[str]:
    """The products with constant weights, and the additions of their biases."""
    weights, nodes = initializers(model.graph).keys(), model.graph.node
    weighted = [node for node in nodes if not weights.isdisjoint(node.input)]
    products = {x.output[0]: x.name for x in weighted if x.op_type in ("Gemm", "MatMul")}
    biases = (x.name for x in weighted if x.op_type == "Add" and products.keys() & set(x.input))
    return [*products.values(), *biases]


def nodes_around_layers(model: Model) -> list[Node]:
    """The branches and loops that hold layers. No quantiser enters those."""
    layers = (*PRODUCTS, *RECURRENT)
    return [x for x in model.graph.node if any(y.op_type in layers for y in _nodes_within(x))]


def _nodes_within(node: Node) -> Iterator[Node]:
    for inner in (x for graph in subgraphs(node) for x in graph.node):
        yield inner
        yield from _nodes_within(inner)
