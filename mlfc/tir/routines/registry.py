"""The routines, by the primitive that each computes."""

from collections.abc import Callable

from mlfc.tir.expr import Expr, call
from mlfc.tir.instructions.intrinsics import intrinsic

Definition = Callable[..., Expr]
"""Takes a `Writer` and the operands, which have the type of the result."""
ROUTINES: dict[str, Definition] = {}


def computes(primitive: str) -> Callable[[Definition], Definition]:
    """A decorator. Under the key `routines`, that primitive of floats becomes a call."""

    def called(*args: Expr) -> Expr | None:
        dtype = args[0].dtype
        return call(f"{primitive}_{dtype}", dtype, *args) if dtype.is_float else None

    def register(define: Definition) -> Definition:
        ROUTINES[primitive] = define
        intrinsic(primitive, "routines")(called)
        return define

    return register
