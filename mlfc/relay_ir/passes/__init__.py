"""The passes that rewrite a graph of stages, in order."""

from collections.abc import Callable
from functools import partial

from mlfc.relay_ir.graph import Graph
from mlfc.relay_ir.passes.attention import prepare_attention
from mlfc.relay_ir.passes.clamp_accesses import clamp_accesses
from mlfc.relay_ir.passes.compression import keep_compressed
from mlfc.relay_ir.passes.cut_tails import cut_tails
from mlfc.relay_ir.passes.dead_code import remove_dead_code
from mlfc.relay_ir.passes.fold_constants import fold_constants
from mlfc.relay_ir.passes.fold_scales import fold_scales
from mlfc.relay_ir.passes.guard_states import guard_states
from mlfc.relay_ir.passes.inline import inline_maps
from mlfc.relay_ir.passes.layout import assign_layouts
from mlfc.relay_ir.passes.narrow_products import narrow_products, round_operands
from mlfc.relay_ir.passes.repeated_checks import drop_repeated_checks
from mlfc.relay_ir.passes.sink_cache_scales import sink_cache_scales
from mlfc.relay_ir.passes.sink_widening import sink_widening
from mlfc.relay_ir.passes.sparse import use_sparsity
from mlfc.relay_ir.passes.split_sums import split_sums
from mlfc.relay_ir.passes.stop_loops import stop_loops
from mlfc.relay_ir.passes.unsigned_activations import unsigned_activations
from mlfc.relay_ir.passes.windows import move_windows
from mlfc.relay_ir.passes.winograd import use_winograd
from mlfc.target import Goal, Machine
from mlfc.tir.dtype import DType
from mlfc.tir.instructions.matrix import MATRIX_PRODUCTS


def optimize(
    graph: Graph,
    machine: Machine,
    goal: Goal,
    after: Callable[[str, Graph], Graph],
    precision: str | None = None,
) -> Graph:
    """A faster graph with the same results, but for products in the `precision` that is allowed.

    `after` is given each pass's name and result.
    """
    fast, narrow = goal is Goal.SPEED, machine.gpu.tensor_types if machine.gpu else ()
    rounded = [x for x in machine.matrix_products if str(MATRIX_PRODUCTS[x].data) == precision]
    round_products = partial(round_operands, instructions=rounded)
    has_tiles = any(MATRIX_PRODUCTS[x].shape.has_tiles for x in rounded)
    passes: list[Callable[[Graph], Graph]] = [
        *[sink_widening] * bool(machine.narrow_floats),
        partial(keep_compressed, machine=machine, goal=goal),
        partial(prepare_attention, machine=machine),
        fold_constants,
        *[clamp_accesses, stop_loops] * bool(machine.gpu),
        sink_cache_scales,
        *[move_windows] * (not machine.gpu),
        assign_layouts,
        *[partial(use_sparsity, machine=machine)] * fast,
        partial(split_sums, machine=machine),
        *[partial(narrow_products, dtype=DType.of(x)) for x in narrow if x == precision],
        inline_maps,
        *[unsigned_activations] * (not (machine.vector_bytes or machine.gpu)),
        drop_repeated_checks,
        *[guard_states] * bool(machine.gpu),
        fold_scales,
        *[cut_tails] * bool(machine.vector_bytes),
        # Winograd's method needs 32 bits. Only AMX gains more than it does.
        *[round_products] * has_tiles,
        *[partial(use_winograd, machine=machine)] * fast,
        *[round_products] * (bool(rounded) and not has_tiles),
    ]
    graph = remove_dead_code(graph)
    for run in passes:
        graph = after(getattr(run, "func", run).__name__, remove_dead_code(run(graph)))
    return graph
