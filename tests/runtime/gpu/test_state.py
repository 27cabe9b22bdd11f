"""States on a GPU, where every kernel runs even after a check has failed."""

import numpy as np
import pytest

import mlfc
from tests.frontend.onnx.open_sizes import parsed
from tests.models import assert_same, i64, normal
from tests.random_models import with_random_state
from tests.runtime.gpu.c_host import CHost
from tests.runtime.gpu.test_host import c_program
from tests.sampling import seeds
from tests.stateful import CASES, Case, grouped_attention, language_model


@pytest.mark.parametrize(
    ("name", "executor"),
    [
        *((x, "aot") for x in ("checked", "swap", "delays", "growing_window", "picked", "loop")),
        *((x, "graph") for x in ("checked", "in_place", "half_cache")),
    ],
)
def test_a_state_gives_what_passing_it_by_hand_does(target, name, executor):
    case = CASES[name]()
    loaded = case.load(target=target, executor=executor)
    for _ in range(2):
        case.check(loaded)
        loaded.reset()


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_random_graphs(target, seed):
    model, state, feeds = with_random_state(seed)
    case = Case(model, state, [feeds] * 4)
    case.check(case.load(target=target, executor=("aot", "graph")[seed % 2]))


def test_a_language_model_has_its_own_cache_which_overflowing_leaves_whole(target):
    case = language_model(counts=(4, 4, 2, 1, 1))
    library = case.build(target=target)
    loaded, other = mlfc.load(library), mlfc.load(library)
    too_many = {"ids": np.ones((1, 4), np.int64), "pick": i64(0)}
    for number, (frame, expected) in enumerate(zip(case.frames, case.expected(), strict=True)):
        if number >= 3:
            with pytest.raises(mlfc.InputError, match="the state is full"):
                loaded.run(too_many)
        assert_same(loaded.run(frame), expected)
    case.check(other)


def test_grouped_attention_takes_only_a_mask_that_suits_its_cache(target):
    case = grouped_attention()
    case.check(case.load(target=target))


def test_noise_is_new_in_each_run_and_is_a_cpus(target):
    model = parsed("(float[50] x) => (y) { y = RandomNormalLike(x) }")
    ours, host = (mlfc.load(mlfc.build(model, target=x)) for x in (target, "llvm"))
    for _ in range(3):
        assert_same(ours.run({"x": normal(50)}), host.run({"x": normal(50)}))


@pytest.mark.parametrize("executor", ["aot", "graph"])
def test_a_c_program_finds_what_its_last_run_left(target, executor, tmp_path):
    case = CASES["checked"]()
    program = c_program(tmp_path, target, executor, model=case.model, state=case.state)
    _, second = case._replace(frames=case.frames[:1] * 2).expected()
    assert_same(program.run(case.frames[0]), second)


def test_the_c_host_keeps_and_resets_the_state(stream_target, tmp_path):
    case = CASES["checked"]()
    host = CHost(case.build(target=stream_target), tmp_path)
    for restart in (host.reset, host.release, host.reset):
        case.check(host)
        restart()
    host.release()
