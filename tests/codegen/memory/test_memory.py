"""Placement never lets two buffers clash, whatever the clashes are."""

import itertools
import random

import pytest

from mlfc.codegen.memory import Lifetime, plan_constants
from mlfc.codegen.memory.placement import place
from mlfc.codegen.program import ByteRange
from mlfc.tir.dtype import UINT8
from mlfc.tir.expr import Buffer
from tests.sampling import seeds


def assert_placed(pool, clashes, alignment):
    for buffer, offset in pool.offsets.items():
        assert offset % alignment == 0
        assert 0 <= offset <= pool.size - buffer.nbytes
    for (a, b), spans in clashes.items():
        assert not any(start < pool.offsets[a] - pool.offsets[b] < stop for start, stop in spans)


def apart(pairs):
    return {(a, b): {ByteRange(-a.nbytes, b.nbytes)} for a, b in pairs if a.nbytes and b.nbytes}


@pytest.mark.parametrize("seed", seeds(30, 500))
def test_random_clashes(seed):
    pick = random.Random(seed)
    alignment, spans = pick.choice([1, 8, 64]), {}
    for _ in range(pick.randint(0, 40)):
        buffer = Buffer("x", (pick.choice([0, 1, 64, pick.randrange(999)]),), UINT8)
        first = pick.randint(-1, 20)
        spans[buffer] = Lifetime(first, first + pick.choice([0, 1, 1, 2, 9]))
    pairs = list(itertools.combinations(spans, 2))
    alive = {x: set(range(first, last + 1)) for x, (first, last) in spans.items()}
    clashes = apart((a, b) for a, b in pairs if alive[a] & alive[b])
    for pair, ((start, stop),) in clashes.items():
        narrower = ByteRange(*sorted(pick.sample(range(start, stop + 1), 2)))
        clashes[pair] = pick.choice(
            [clashes[pair], {narrower}, {ByteRange(start, 0), ByteRange(0, stop)}]
        )
    pool = place(spans, clashes, alignment)
    assert pool.offsets.keys() == spans.keys()
    assert_placed(pool, clashes, alignment)
    assert_placed(plan_constants(spans, alignment), apart(pairs), alignment)


@pytest.mark.parametrize(("length", "size"), [(5, 1400), (11, 2000), (200, 2000)])
def test_a_chain_of_overlaps_drifts_no_further_than_two_buffers(length, size):
    chain = [Buffer("x", (1000,), UINT8) for _ in range(length)]
    spans = {buffer: Lifetime(step, step + 1) for step, buffer in enumerate(chain)}
    clashes = {(result, arg): {ByteRange(-100, 1000)} for arg, result in itertools.pairwise(chain)}
    pool = place(spans, clashes, 4)
    assert_placed(pool, clashes, 4)
    assert pool.size == size
