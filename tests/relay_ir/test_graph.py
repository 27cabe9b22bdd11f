"""The text form and the verifier."""

from dataclasses import replace

import numpy as np
import pytest

import mlfc
from mlfc.relay_ir.graph import Origin
from mlfc.relay_ir.tensors.operations import matmul, maximum
from mlfc.relay_ir.tensors.tensor import GraphBuilder, constant
from mlfc.relay_ir.text import graph_text
from mlfc.relay_ir.verify import verify_graph
from mlfc.tir.dtype import FLOAT32, INT32
from mlfc.tir.expr import cast
from mlfc.tir.stage import make_axes
from mlfc.tir.verify import InvalidIRError
from tests.random_models import random_model


def dense():
    with GraphBuilder().active() as builder:
        builder.origin = Origin("Dense", "layer")
        y = matmul(builder.input("x", (2, 3), FLOAT32), constant(np.ones((3, 4)), FLOAT32))
        return builder.finish({"y": maximum(y, 0)})


def with_last_stage(graph, **changes):
    first, last = graph.nodes
    return replace(graph, nodes=(first, last.with_stage(replace(last.stage, **changes))))


def test_text():
    assert graph_text(dense()).splitlines() == [
        "input input: float32[2, 3]  # 'x'",
        "const constant: float32[3, 4]",
        "dense: float32[i0 < 2, i1 < 4] = add(input[i0, r0] * constant[r0, i1] for r0 < 3)"
        "  # Dense 'layer'",
        "dense_1: float32[i0_1 < 2, i1_1 < 4] = max(dense[i0_1, i1_1], float32(0.0))"
        "  # Dense 'layer'",
        "output dense_1 as [2, 4]  # 'y'",
    ]


def test_every_pass_is_dumped_and_the_same_each_time():
    def dumps():
        found = {}
        mlfc.build(model, dump=lambda kind, title, text: found.update({(kind, title): text()}))
        return found

    model, _ = random_model(3)
    first = dumps()
    titles = [title for kind, title in first if kind == "relay"]
    assert (titles[0], *titles[-2:]) == (
        "after import_model",
        "after arrange_memory",
        "as archived",
    )
    assert "after assign_layouts" in titles
    assert dumps() == first


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: replace(g, nodes=g.nodes[::-1]), "read before it is defined"),
        (lambda g: replace(g, nodes=g.nodes * 2), "defined twice"),
        (lambda g: replace(g, nodes=g.nodes[:1]), "holds 'y'"),
        (lambda g: replace(g, constants=dict.fromkeys(g.constants, np.ones(1))), "another shape"),
        (lambda g: with_last_stage(g, axes=make_axes((2, 4))), "not an axis"),
        (lambda g: with_last_stage(g, values=(cast(g.nodes[1].stage.value, INT32),)), "match"),
    ],
)
def test_the_verifier(damage, message):
    verify_graph(dense())
    with pytest.raises(InvalidIRError, match=message):
        verify_graph(damage(dense()))
