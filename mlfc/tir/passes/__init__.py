"""Passes over modules of loop functions, and the order in which they run."""

from collections.abc import Sequence

from mlfc.tir.passes.flatten import FlattenBuffers
from mlfc.tir.passes.hoist_guards import HoistGuards
from mlfc.tir.passes.lower_intrinsics import LowerIntrinsics
from mlfc.tir.passes.manager import Pass
from mlfc.tir.passes.plan_scratch import PlanScratch
from mlfc.tir.passes.simplify import Simplify
from mlfc.tir.passes.unroll import Unroll
from mlfc.tir.passes.vectorize import Vectorize


def generic_passes(lanes: int | None = None) -> list[Pass]:
    """The passes that every target runs first. `lanes` is its only length of vector, if any."""
    return [FlattenBuffers(), Simplify(), HoistGuards(), Vectorize(lanes), Unroll(), Simplify()]


def target_passes(keys: Sequence[str], *, threads: int, alignment: int, stack: int) -> list[Pass]:
    """The passes that follow on a CPU: they plan scratch memory, and apply the rules of `keys`."""
    return [PlanScratch(threads, alignment, stack), LowerIntrinsics(tuple(keys))]
