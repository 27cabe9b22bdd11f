"""Intrinsic rules for CUDA, HIP and OpenCL C. None names a fast approximation."""

from functools import partial

from mlfc.tir.dtype import FLOAT32, INT32
from mlfc.tir.expr import Expr, Load, Op, call
from mlfc.tir.instructions.intrinsics import intrinsic
from mlfc.tir.primitives import LIBRARY_FUNCTIONS

OPENCL_FUNCTIONS = {
    **{name: name for name in (*sorted(LIBRARY_FUNCTIONS), "sqrt", "floor", "ceil", "fma")},
    "abs": "fabs",
    "round": "rint",
    "rem": "fmod",
}
"""OpenCL has one name for each function of floats, whatever their width."""


def _of_floats(single: str, double: str, *args: Expr) -> Expr | None:
    dtype = args[0].dtype
    return call(single if dtype.bits == 32 else double, dtype, *args) if dtype.is_float else None


for _name, _function in OPENCL_FUNCTIONS.items():
    intrinsic(_name, "opencl")(partial(_of_floats, _function, _function))

# OpenCL rounds these two correctly only for doubles, so the source has its own for floats.
intrinsic("sqrt", "opencl")(partial(_of_floats, "rounded_sqrt", "sqrt"))
intrinsic("div", "opencl")(
    lambda a, b: call("rounded_div", FLOAT32, a, b) if a.dtype == FLOAT32 else None
)

# The rest of their library has C's names, which the default rules give.
for _kind in ("cuda", "rocm"):
    intrinsic("fma", _kind)(partial(_of_floats, "fmaf", "fma"))
# Unlike `*`, these are never fused with an addition, whatever options the compiler is given.
intrinsic("mul", "cuda")(partial(_of_floats, "__fmul_rn", "__dmul_rn"))


@intrinsic("add", "rocm")
def _accumulate(total: Expr, term: Expr) -> Expr | None:
    """LLVM would regroup a tile's sums of integers, and spill the products that then wait."""
    match total, term:
        case Load(), Op("mul", (a, b)) if total.dtype == INT32:
            return call("multiply_add", INT32, a, b, total)
    return None


def _in_float32(name: str, *args: Expr) -> Expr | None:
    return call(name, FLOAT32, *args) if args[0].dtype == FLOAT32 else None


intrinsic("min", "cuda")(partial(_in_float32, "min_or_nan"))
intrinsic("max", "cuda")(partial(_in_float32, "max_or_nan"))
