"""A math library for a target that has none, in terms of integers, sums and products.

Vulkan lets its own `sin` be off by 5e-4, and its quotients by 2.5 ulp.
"""

import functools
import inspect

from mlfc.tir.dtype import DType
from mlfc.tir.expr import Var
from mlfc.tir.procedure import Writer
from mlfc.tir.routines import circular, exponential, quotients  # noqa: F401  (each registers)
from mlfc.tir.routines.registry import ROUTINES
from mlfc.tir.stmt import Function, Return


@functools.cache
def routine(name: str, dtype: DType) -> Function:
    """The function that a call of `name` means. It returns its value in place of a status."""
    define, code = ROUTINES[name.removesuffix(f"_{dtype}")], Writer()
    params = [Var(x, dtype) for x in list(inspect.signature(define).parameters)[1:]]
    code.add(Return(define(code, *params)))
    return Function(name, tuple(params), code.finish())
