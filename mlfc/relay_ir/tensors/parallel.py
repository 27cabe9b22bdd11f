"""What the data-parallel forms of sorts, scans and scatters have in common.

Such a form is for a GPU. It is made of procedures like any other, whose independent loops are
offered to blocks and threads, and so it is also a valid sequential program. Positions that it reads
from memory are clamped, since a kernel may run on what a failed or skipped one has left.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from mlfc.relay_ir.tensors.dim import capacity, is_dynamic
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, current_builder
from mlfc.tir.dtype import INDEX, INT32, INT64, DType
from mlfc.tir.expr import Expr, Operand, cast, op
from mlfc.tir.indexing import unravel
from mlfc.tir.procedure import Writer
from mlfc.tir.stmt import LoopKind
from mlfc.tir.visit import conjunction


def is_for_gpu(*operands: Tensor) -> bool:
    """Whether an operator on these should take its data-parallel form.

    The sequential one is quicker to fold, and it alone has to deal with tensors that are empty.
    """
    builder = current_builder()
    varies = any(x.buffer not in builder.constants for x in operands)
    return builder.for_gpu and varies and all(x.buffer.size for x in operands)


@contextmanager
def each(code: Writer, shape: Sequence[int]) -> Iterator[Index]:
    """One loop over the points of `shape`, whose iterations are independent."""
    room = tuple(map(capacity, shape))
    with code.loop(math.prod(room), kind=LoopKind.PARALLEL) as number:
        index = unravel(number, room)
        with code.when(_is_inside(index, shape)):
            yield index


def offer_if(is_worthwhile: bool) -> LoopKind:
    """The kind of a loop whose iterations are independent, but may be too little work to share."""
    return LoopKind.PARALLEL if is_worthwhile else LoopKind.SERIAL


def independent_loops(code: Writer, shape: Sequence[int]) -> AbstractContextManager[Index]:
    """`each` for a GPU, and for a CPU a nest of loops, which needs no division."""
    return each(code, shape) if current_builder().for_gpu else code.loops(shape)


def listed(shape: Sequence[int], element: Callable[[Index], Expr], filler: Operand) -> Tensor:
    """The elements at the points of the capacity of `shape` in a row, and `filler` outside it."""
    room = tuple(map(capacity, shape))

    def at(i: Index) -> Expr:
        index = unravel(i[0], room)
        return op("guard", _is_inside(index, shape), element(index), filler)

    return compute([math.prod(room)], at)


def _is_inside(index: Index, shape: Sequence[int]) -> Expr:
    return conjunction([i < n for i, n in zip(index, shape, strict=True) if is_dynamic(n)])


def clamped(value: Expr, count: int) -> Expr:
    """An integer as a position among `count`.

    It is clamped in its own type too, so that the kernel may have indices of 32 bits.
    """
    value = op("min", op("max", value, 0), count - 1)
    return op("min", op("max", cast(value, INDEX), 0), count - 1)


def counting_type(most: int) -> DType:
    """A type in which to store counts up to `most`."""
    return INT32 if most < 2**31 else INT64
