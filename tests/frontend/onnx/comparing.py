"""Compares single nodes with onnxruntime, both compiled and folded."""

import pytest
from onnx import helper

from mlfc.frontend import Binding, import_model
from mlfc.relay_ir.constants import Constants
from tests.models import Net, assert_same, elementwise_results, reference, run


def single_node(op, *operands, opset=19, fed=1, domain=None, **attributes):
    """A model and its feeds. The first `fed` operands are inputs. `domain` has its version."""
    net = Net(opset)
    net.node(op, *map(net.input, operands[:fed]), *operands[fed:], **attributes)
    model = net.model()
    if domain:
        model.graph.node[0].domain = domain[0]
        model.opset_import.append(helper.make_opsetid(*domain))
    return model, net.feeds


def result(op, *operands, **options):
    """The first output of a single node."""
    return next(iter(run(*single_node(op, *operands, **options)).values()))


class Cases(list):
    def add(self, op, *operands, **options):
        self.append(pytest.param(*single_node(op, *operands, **options), id=op))

    @property
    def operators(self):
        return {case.id for case in self}


def assert_compiled_and_folded(model, feeds):
    expected, relative = reference(model, feeds), elementwise_results(model)
    assert_same(run(model, feeds), expected, relative=relative)
    folded = import_model(model, Binding(constants=feeds))
    values = Constants(folded.constants)
    for node in folded.nodes:
        values.consider(node.stage)
    outputs = {port.name: values[port.buffer] for port in folded.outputs}
    assert_same(outputs, expected, relative=relative)
