"""Brings a model to the form that the quantisers work on: float32 layers with constant weights."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from mlfc.errors import UnsupportedError
from mlfc.frontend.onnx.protos import initializers
from mlfc.frontend.onnx.quantizer.editing import Draft, Node, attributes_of
from mlfc.frontend.onnx.reference import (
    Model,
    open_session,
    reference_runner,
    using_onnxruntime,
    with_outputs,
)
from mlfc.frontend.onnx.registered import described, registered_nodes
from mlfc.frontend.onnx.schemas import ML, domain_of, opsets_of
from mlfc.frontend.onnx.structure import names_read, output_names, refuse_unsupported, subgraphs
from mlfc.support.arrays import Arrays

_PER_CHANNEL_OPSET = 13
_OTHER_FLOATS = (TensorProto.DOUBLE, TensorProto.FLOAT16)
_TRANSFORMS = {b"NONE": "Identity", b"SOFTMAX": "Softmax", b"LOGISTIC": "Sigmoid"}


def standardized(model: Model, *, plain_ports: bool) -> Model:
    """With its layers as ONNX's own operators on float32.

    With `plain_ports`, doubles, halves and maps at the ports become tensors of float32 too.
    """
    draft = Draft(model)
    # Old exporters list weights as inputs, which keeps them from being folded.
    draft.inputs = [x for x in draft.inputs if x.name not in initializers(model.graph)]
    for node in list(draft.nodes):
        if node.domain == ML and node.op_type in ("LinearClassifier", "LinearRegressor"):
            _spell_out_linear_model(draft, node)
        elif node.op_type == "ZipMap" and plain_ports:
            _give_rows(draft, node)
        elif node.op_type == "Normalizer" and attributes_of(node).get("norm") == b"L1":
            softmaxes = (x.output[0] for x in draft.nodes if x.op_type == "Softmax")
            if node.input[0] in softmaxes:
                draft.add("Identity", node.input, node.output[0], name=node.name)
    _in_float32(draft, plain_ports)
    model = draft.finished()
    model.ir_version = max(model.ir_version, 7)
    if not any(domain_of(x) == "" for x in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", _PER_CHANNEL_OPSET))
    return model


def simplified(model: Model, sample: Arrays | None) -> Model:
    """With constants folded, and batch norms and biases joined to their layers.

    That takes types. Of what a user's operators and scikit-learn's give, only a run tells them.
    """
    registered = registered_nodes(model)
    if registered and sample is None:
        return model
    opaque = [x for x in model.graph.node if x.name in registered or x.domain == ML]
    given = [name for node in opaque for name in node.output if name]
    with _naming_unknown_operators(model):
        results = reference_runner(with_outputs(model, given))(sample) if given and sample else {}
        types = {x: described(x, y) for x, y in results.items() if isinstance(y, np.ndarray)}
        cut = _without(model, registered, types)
        _declare(cut, types.values())
        draft = Draft(_folded(cut))
    for node in list(draft.nodes):
        _give_plain_bias(draft, node)
    draft.constants = {x.name: x for x in model.graph.initializer} | draft.constants
    draft.inputs, draft.outputs = list(model.graph.input), list(model.graph.output)
    draft.nodes += registered.values()
    result = draft.finished()
    _declare(result, types.values())
    return result


@contextmanager
def _naming_unknown_operators(model: Model) -> Iterator[None]:
    """If onnxruntime fails on a model that mlfc would refuse too, ours is the better message."""
    try:
        yield
    except UnsupportedError:
        refuse_unsupported(model, {(ML, x.op_type) for x in model.graph.node if x.domain == ML})
        raise


def _declare(model: Model, types: Iterable[onnx.ValueInfoProto]) -> None:
    ports = {x.name for x in (*model.graph.input, *model.graph.output)}
    model.graph.value_info.extend(x for x in types if x.name not in ports)


def _give_plain_bias(draft: Draft, node: Node) -> None:
    """onnxruntime's quantiser loses a Gemm's `beta`, and takes only a bias for each column."""
    if node.op_type != "Gemm" or (name := "".join(node.input[2:])) not in draft.constants:
        return
    given, result, weights = attributes_of(node), node.output[0], draft.constants.get(node.input[1])
    bias = draft.array(name)
    bias = (bias * given.get("beta", 1)).astype(bias.dtype)
    node.ClearField("attribute")
    node.attribute.extend(helper.make_attribute(*x) for x in given.items() if x[0] != "beta")
    if weights and bias.shape[:-1] in ((), (1,)):
        row = np.broadcast_to(bias.ravel(), weights.dims[0 if given.get("transB") else 1])
        node.input[2] = draft.constant(f"{result}/bias", row)
    else:
        del node.input[2]
        node.output[0] = f"{result}/product"
        terms = [node.output[0], draft.constant(f"{result}/bias", bias)]
        draft.add("Add", terms, result, name=f"{node.name}/bias")


def _folded(model: Model) -> Model:
    with using_onnxruntime("simplify the model"), tempfile.TemporaryDirectory() as folder:
        if opsets_of(model).get("", _PER_CHANNEL_OPSET) < _PER_CHANNEL_OPSET:
            model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        path = Path(folder, "simple.onnx")
        open_session(model, str(path))
        result = onnx.load(path)
    # onnxruntime adds every domain that it knows.
    result.ClearField("opset_import")
    result.opset_import.extend(model.opset_import)
    return result


def _without(
    model: Model, nodes: Mapping[str, Node], types: Mapping[str, onnx.ValueInfoProto]
) -> Model:
    """What the nodes read becomes outputs, and what they give becomes inputs."""
    if not nodes:
        return model
    draft = Draft(model)
    draft.nodes = [x for x in draft.nodes if x.name not in nodes]
    given = {name: types[name] for node in nodes.values() for name in node.output if name}
    draft.inputs += given.values()
    made = {name for node in draft.nodes for name in node.output}
    read = [*output_names(model.graph), *(x for node in nodes.values() for x in names_read(node))]
    declared = {x.name: x for x in draft.outputs}
    draft.outputs = [
        declared.get(name, onnx.ValueInfoProto(name=name))
        for name in dict.fromkeys(read)
        if name in made or name in given
    ]
    return draft.finished()


def _spell_out_linear_model(draft: Draft, node: Node) -> None:
    """scikit-learn's linear models hold their weights in attributes, where no quantiser looks."""
    given, scores = attributes_of(node), node.output[-1]
    classes = given.get("classlabels_ints") or given.get("classlabels_strings") or []
    count = len(classes) or given.get("targets", 1)
    bias = np.array(given.get("intercepts", ()), np.float32)
    transform = _TRANSFORMS.get(given.get("post_transform", b"NONE"))
    # Two classes may share one row of weights, and then have rules of their own.
    if not transform or len(bias) != count or not all(node.output):
        return
    weights = np.array(given["coefficients"], np.float32).reshape(count, -1)
    x = draft.add("Cast", node.input, f"{scores}/floats", to=TensorProto.FLOAT)
    shape = draft.constant(f"{scores}/shape", np.array([-1, weights.shape[1]]))
    x = draft.add("Reshape", [x, shape], f"{scores}/rows")
    operands = draft.constant(f"{scores}/weights", weights), draft.constant(f"{scores}/bias", bias)
    y = draft.add("Gemm", [x, *operands], f"{scores}/raw", transB=1, name=node.name)
    draft.add(transform, [y], scores)
    if classes:
        best = draft.add("ArgMax", [y], f"{scores}/best", axis=1, keepdims=0)
        table = np.array(classes, object if isinstance(classes[0], bytes) else np.int64)
        draft.add("Gather", [draft.constant(f"{scores}/classes", table), best], node.output[0])
    draft.nodes.remove(node)


def _give_rows(draft: Draft, node: Node) -> None:
    """A row of scores takes the place of each map from a class to its score."""
    name, classes = node.output[0], max(len(x.ints) + len(x.strings) for x in node.attribute)
    draft.add("Identity", node.input, name, name=node.name)
    scores = helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, classes])
    draft.outputs = [scores if x.name == name else x for x in draft.outputs]


def _in_float32(draft: Draft, ports_too: bool) -> None:
    """skl2onnx writes doubles when it is shown NumPy's default arrays."""
    if any(True for node in draft.nodes for _ in subgraphs(node)):
        return
    for name, tensor in list(draft.constants.items()):
        if tensor.data_type in _OTHER_FLOATS:
            draft.constant(name, draft.array(name).astype(np.float32))
    for attribute in (x for node in draft.nodes for x in node.attribute):
        if attribute.t.data_type in _OTHER_FLOATS:
            array = numpy_helper.to_array(attribute.t).astype(np.float32)
            attribute.t.CopyFrom(numpy_helper.from_array(array))
        elif attribute.name in ("to", "dtype") and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
    for maps in (x.type.sequence_type.elem_type.map_type for x in draft.outputs):
        if maps.value_type.tensor_type.elem_type in _OTHER_FLOATS:
            maps.value_type.tensor_type.elem_type = TensorProto.FLOAT
    types = {x.name: x.type.tensor_type.elem_type for x in (*draft.inputs, *draft.outputs)}
    inner = {name: f"{name}/float32" for name, code in types.items() if code in _OTHER_FLOATS}
    if ports_too:
        draft.retype(inner, TensorProto.FLOAT)
        return
    draft.rename(inner)
    inputs = {x.name for x in draft.inputs}
    for name, other in inner.items():
        if name in inputs:
            draft.add("Cast", [name], other, to=TensorProto.FLOAT)
        else:
            draft.add("Cast", [other], name, to=types[name])
