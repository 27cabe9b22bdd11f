"""Runs a model on onnxruntime, and shows the tensors inside it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx
from onnx import numpy_helper

from mlfc.errors import Error, OptionError, UnsupportedError
from mlfc.frontend.onnx.extent import check_extent
from mlfc.frontend.onnx.external import external_tensors
from mlfc.frontend.onnx.protos import array_of, initializers
from mlfc.frontend.onnx.reader import ModelSource, read_onnx
from mlfc.frontend.onnx.registered import Runner, registered_nodes, run_in_parts
from mlfc.frontend.onnx.structure import functions_of, needed_nodes, output_names
from mlfc.support.forking import fork_waits

Model = onnx.ModelProto
"""ONNX's type of a model, for the folders that may not import `onnx`."""
_ROUNDING = (
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
    *("QLinear", "QGemm", "MatMulInteger", "ConvInteger"),
)


@contextmanager
def using_onnxruntime(action: str) -> Iterator[Any]:
    """Gives the module. Its errors have no common base, so all are put down to the model."""
    try:
        with fork_waits():
            import onnxruntime  # type: ignore[import-untyped]
    except ImportError:
        raise OptionError("this needs onnxruntime; pip install 'mlfc[onnxruntime]'") from None
    try:
        yield onnxruntime
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"onnxruntime cannot {action}: {str(error).strip()}; check the model and its inputs"
        ) from error


def self_contained(source: ModelSource) -> Model:
    """A copy that holds its weights, and whose nodes are in order and named as messages do."""
    file, model = read_onnx(source), Model()
    check_extent("the model", file.model.graph, functions_of(file.model))
    model.CopyFrom(file.model)
    for tensor in external_tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, file.folder), tensor.name))
    nodes = needed_nodes(model.graph.node, output_names(model.graph))
    for name, node in nodes.items():
        node.name = name
    model.graph.ClearField("node")
    model.graph.node.extend(nodes.values())
    return model


def with_outputs(model: Model, names: Iterable[str]) -> Model:
    """A copy of the model whose outputs are just the named tensors."""
    copy = Model()
    copy.CopyFrom(model)
    copy.graph.ClearField("output")
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    return copy


def open_session(model: Model, optimized_path: str = "") -> Any:
    """An onnxruntime session of the model on the CPU.

    With a path, it saves the model there as simplified within standard ONNX.
    """
    saving = f", or find room for a copy in {optimized_path}" if optimized_path else ""
    with using_onnxruntime(f"load the model{saving}") as ort:
        options, levels = ort.SessionOptions(), ort.GraphOptimizationLevel
        options.log_severity_level = 4
        # It would share one buffer among tensors whose sizes have one name, although they differ.
        options.enable_mem_reuse = False
        # Weights that are stored as integers then fold like any other constant.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # Idle threads would spin, and slow the NumPy that runs between calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.optimized_model_filepath = optimized_path
        options.graph_optimization_level = (
            levels.ORT_ENABLE_BASIC if optimized_path else levels.ORT_DISABLE_ALL
        )
        return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def reference_runner(model: Model) -> Runner:
    """A function from inputs to outputs, which runs each node as written, with no optimisation.

    Operators from `register_op`, which onnxruntime lacks, are evaluated with NumPy.
    """
    if registered := registered_nodes(model):
        return run_in_parts(model, registered, _session_runner)
    return _session_runner(model)


def _session_runner(model: Model) -> Runner:
    session, names = open_session(model), output_names(model.graph)

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        with using_onnxruntime("run the model"):
            return dict(zip(names, session.run(names, dict(inputs)), strict=True))

    return run


def is_quantized(model: Model) -> bool:
    """Whether it rounds activations, and not only weights."""
    weights = initializers(model.graph)
    return any(
        x.op_type.startswith(_ROUNDING) and x.input[0] not in weights for x in model.graph.node
    )
