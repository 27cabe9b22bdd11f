"""The pass manager, and the passes that whole schedules do not pin down."""

import numpy as np
import pytest

from mlfc.tir.dtype import FLOAT32, FLOAT64, INDEX, UINT8
from mlfc.tir.expr import ONE, ZERO, Buffer, Call, Var, const, op
from mlfc.tir.instructions import intrinsics
from mlfc.tir.passes import HoistGuards, LowerIntrinsics, PlanScratch, generic_passes
from mlfc.tir.passes.manager import run_passes
from mlfc.tir.stmt import (
    SLOT,
    Allocate,
    For,
    Function,
    If,
    Let,
    LoopKind,
    LoopModule,
    Store,
    seq,
    statements,
)
from mlfc.tir.text import module_text
from tests.backends import run_functions


def test_observer_sees_the_module_after_each_pass():
    y, i = Buffer("y", (2, 4), INDEX), Var("i")
    loop = For(i, ZERO, const(4), Store(y, (ONE, i), i), LoopKind.VECTORIZED)
    dumps = []
    module = LoopModule((Function("f", (y,), loop),))
    result = run_passes(module, generic_passes(), lambda *dump: dumps.append(dump))
    titles = ["as lowered", *(f"after {type(x).__name__}" for x in generic_passes())]
    assert [title for title, _ in dumps] == titles
    texts = {title: text() for title, text in dumps}
    assert "y[i + 4] = i" in texts["after FlattenBuffers"]
    assert "ramp<indexx4>(4, 1)" in texts["after Vectorize"]
    assert dumps[-1][1]() == module_text(result)


def test_a_flag_is_tested_outside_a_loop_only_if_every_turn_reads_it():
    x, flag, i = Buffer("x", (4,), FLOAT32), Buffer("flag", (1,), INDEX), Var("i")
    flagged = x[i] + op("guard", flag[0] > 0, x[i], 1)

    def hoisted(value):
        loop = For(i, ZERO, const(4), Store(x, (i,), value))
        return HoistGuards().run(Function("f", (x, flag), loop)).body

    assert hoisted(flagged).otherwise.body.value is x[i] + 1
    assert isinstance(hoisted(op("guard", i < 2, flagged, 0) * 2), For)


def lowered(value, *keys):
    y = Buffer("y", (1,), value.dtype)
    return LowerIntrinsics(keys).run(Function("f", (y,), Store(y, (ZERO,), value))).body.value


def test_intrinsics_fall_back_to_the_default_rule(monkeypatch):
    monkeypatch.setattr(intrinsics, "_RULES", {k: dict(v) for k, v in intrinsics._RULES.items()})
    intrinsics.intrinsic("log", "board")(lambda x: x - 1 if x.dtype == FLOAT32 else None)
    single, double = Var("x", FLOAT32), Var("x", FLOAT64)
    assert lowered(op("log", single), "board", "default") is single - 1
    assert lowered(op("log", double), "board", "default").name == "log"
    assert lowered(op("sin", single), "board", "default").name == "sinf"
    assert lowered(op("log", single), "default").name == "logf"
    assert lowered(op("sqrt", single), "board", "default") is op("sqrt", single)
    assert not isinstance(lowered(op("exp", single), "llvm", "default"), Call)
    assert isinstance(lowered(op("exp", double), "llvm", "default"), Call)


def allocate(size, body=None):
    buffer = Buffer(f"b{size}", (size,), UINT8)
    return Allocate(buffer, body or Store(buffer, (ZERO,), const(0, UINT8)))


def planned(body, threads):
    function = PlanScratch(threads, 64, 100).run(Function("f", (), body))
    found = [x for x in statements(function.body) if isinstance(x, Allocate)]
    return function, {x.buffer.size: x.pointer.offset for x in found if x.pointer is not None}


def test_small_buffers_stay_on_the_stack():
    function, offsets = planned(allocate(100), 2)
    assert (function.scratch, function.params, offsets) == (None, (), {})


def test_buffers_that_do_not_live_together_share_scratch():
    function, offsets = planned(allocate(101, seq(allocate(200), allocate(300))), 2)
    assert offsets == {101: ZERO, 200: const(128), 300: const(128)}
    assert function.params == (function.scratch,)
    assert function.scratch.size == 128 + 320


@pytest.mark.parametrize(("threads", "slot"), [(1, ZERO), (3, SLOT)])
def test_only_the_outer_parallel_loop_multiplies_scratch(threads, slot):
    def parallel(body):
        return For(Var("i"), ZERO, const(8), body, LoopKind.PARALLEL)

    body = allocate(101, parallel(allocate(200, parallel(allocate(300)))))
    function, offsets = planned(body, threads)
    assert offsets == {101: ZERO, 200: slot * 576 + 128, 300: slot * 576 + 384}
    assert function.scratch.size == 128 + 576 * threads
    kinds = [x.kind for x in statements(function.body) if isinstance(x, For)]
    assert kinds.count(LoopKind.PARALLEL) == (threads > 1)


@pytest.mark.parametrize("source", ["if", "let", "for"])
def test_a_store_ends_what_was_known_of_a_load(source):
    x, y, old = Buffer("x", (1,), INDEX), Buffer("y", (1,), INDEX), Var("old")
    bump = Store(x, (ZERO,), x[0] + 10)

    def answer(condition):
        return seq(bump, Store(y, (ZERO,), op("select", condition, 1, 2)))

    body = {
        "if": If(x[0] < 5, answer(x[0] < 5)),
        "let": Let(old, x[0], answer(x[0] <= old)),
        "for": For(old, x[0], const(1), answer(x[0] <= old)),
    }[source]
    _, held = run_functions([Function("f", (x, y), body)], {x: np.zeros(1, np.int64)})
    assert (held[x], held[y]) == (10, 2)


def test_a_loop_reloads_what_it_stores():
    x, y, i = Buffer("x", (1,), INDEX), Buffer("y", (4,), INDEX), Var("i")
    step = seq(Store(y, (i,), x[0]), Store(x, (ZERO,), x[0] * 2))
    body = seq(Store(y, (ZERO,), x[0]), For(i, ONE, const(4), step))
    _, held = run_functions([Function("f", (x, y), body)], {x: np.ones(1, np.int64)})
    assert held[y].tolist() == [1, 1, 2, 4]
