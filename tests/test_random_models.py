"""Random graphs give onnxruntime's answers, whatever the processor and its threads."""

from unittest import mock

import pytest

import mlfc
from mlfc.boards import run_on_board
from mlfc.relay_ir.passes.compression import decoders
from mlfc.tir.analysis import caches
from tests.external import tool
from tests.models import TARGETS, assert_same, check, reference
from tests.random_models import random_case, random_model, with_random_state
from tests.sampling import seeds
from tests.stateful import Case

HELIUM, SMLAD = "c -mcpu=cortex-m55", "c -mcpu=cortex-m4"
INTEGER_KINDS = ("quantized", "quantized", "quantized", "int32")


@pytest.mark.parametrize("seed", seeds(60, 1500))
def test_agrees_with_onnxruntime(seed):
    check(*random_model(seed), target=TARGETS[seed // 2 % len(TARGETS)], threads=1 + seed % 2)


@pytest.mark.parametrize("seed", seeds(12, 600))
def test_with_state(seed):
    model, state, feeds = with_random_state(seed)
    options = [{}, {"target": "c"}, {"executor": "graph"}, {"target": "c", "max_ram": 1 << 24}]
    case = Case(model, state, [feeds] * 4)
    case.check(case.load(**options[seed % 4]))


def check_case(case, tolerance, **options):
    compiled = mlfc.load(mlfc.build(case.model, dims=case.dims, **options))
    for feeds in case.runs:
        assert_same(compiled.run(feeds), reference(case.model, feeds), tolerance)


@pytest.mark.parametrize("seed", seeds(12, 600))
def test_floats_of_an_open_size(seed):
    case = random_case(seed, "float", open_size=True)
    check_case(case, 1e-4, target=TARGETS[seed // 2 % len(TARGETS)], threads=1 + seed % 2)


@pytest.mark.parametrize("seed", seeds(6, 400))
def test_attention(seed):
    targets = [*TARGETS, "c", HELIUM]
    target = targets[seed // 2 % len(targets)]
    case = random_case(seed, "attention", open_size=seed % 2)
    check_case(case, 1e-4, target=target, threads=1 + seed % 3 * (target in TARGETS))


def check_compressed(seed, **options):
    """Even the smallest weights are kept compressed, so that all shapes are tried."""
    with mock.patch.object(decoders, "_MIN_WEIGHTS", 2):
        check_case(random_case(seed, "compressed", open_size=seed % 2), 1e-4, **options)


@pytest.mark.parametrize("seed", seeds(12, 600))
def test_compressed_weights(seed):
    targets = [*TARGETS, "c", HELIUM]
    target = targets[seed // 2 % len(targets)]
    check_compressed(seed, target=target, threads=1 + (seed % 3 > 0 and target in TARGETS))


@pytest.mark.parametrize("open_size", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("seed", seeds(8, 400))
def test_integers(seed, open_size):
    """The source for a microcontroller runs here through its fallbacks."""
    tool("cc")
    case = random_case(seed, INTEGER_KINDS[seed % 4], open_size=open_size)
    check_case(case, 0, target=[HELIUM, SMLAD, HELIUM, "llvm", HELIUM][seed % 5])


@pytest.mark.slow
@pytest.mark.parametrize("board", ["cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("seed", seeds(3, 100))
def test_integers_on_a_board(seed, board):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm")
    model, (feeds,), _ = random_case(1000 + seed, INTEGER_KINDS[seed % 4])
    module = mlfc.build(model, target=f"c -mcpu={board}").module
    assert_same(run_on_board(module, board, feeds).outputs, reference(model, feeds), 0)


@pytest.mark.parametrize("seed", [115 + n for n in seeds(2, 200)])
def test_rows_that_are_stored_longer(monkeypatch, seed):
    """Only large tensors need that, so here every one that varies gets it."""
    monkeypatch.setattr(caches, "_WAY_BYTES", 1)
    monkeypatch.setattr(caches, "_MIN_ROWS", 2)
    monkeypatch.setenv("MLFC_CACHE", "off")
    check_case(random_case(seed, "float", open_size=True), 1e-4, threads=1 + seed % 2)
