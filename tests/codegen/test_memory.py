"""Plans never let two live buffers share a byte."""

import itertools
import random

import pytest

import mlfc
from mlfc.codegen.memory import Lifetime, plan_constants, plan_workspace
from mlfc.tir.dtype import UINT8
from mlfc.tir.expr import Buffer
from tests.models import Net, normal
from tests.sampling import seeds


def assert_apart(pool, pairs, alignment):
    for buffer, offset in pool.offsets.items():
        assert offset % alignment == 0
        assert 0 <= offset <= pool.size - buffer.nbytes
    for a, b in pairs:
        end = min(pool.offsets[x] + x.nbytes for x in (a, b))
        assert end <= max(pool.offsets[a], pool.offsets[b])


@pytest.mark.parametrize("seed", seeds(30, 500))
def test_random_lifetimes(seed):
    pick = random.Random(seed)
    alignment, spans = pick.choice([1, 8, 64]), {}
    for _ in range(pick.randint(0, 40)):
        buffer = Buffer("x", (pick.choice([0, 1, 64, pick.randrange(999)]),), UINT8)
        first = pick.randint(-1, 20)
        spans[buffer] = Lifetime(first, first + pick.choice([0, 1, 1, 2, 9]))
    pairs = list(itertools.combinations(spans, 2))
    steps = {buffer: set(range(first, last + 1)) for buffer, (first, last) in spans.items()}
    pool = plan_workspace(spans, alignment)
    assert pool.offsets.keys() == spans.keys()
    assert_apart(pool, [(a, b) for a, b in pairs if steps[a] & steps[b]], alignment)
    assert_apart(plan_constants(spans, alignment), pairs, alignment)


def test_a_chain_needs_two_buffers_however_long():
    net = Net()
    x = net.input(normal(16, 64))
    for seed in range(8):
        x = net.MatMul(x, normal(64, 64, seed=seed))
    assert mlfc.build(net.model(), threads=1).module.workspace_bytes == 2 * 16 * 64 * 4
