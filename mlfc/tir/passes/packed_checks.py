"""The checks that a packed function makes of its arguments."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mlfc.tir.dtype import INT32, POINTER, DType
from mlfc.tir.expr import FALSE, TRUE, Buffer, Expr, Var, as_expr, call, const, op, string
from mlfc.tir.passes import packed_abi as abi
from mlfc.tir.passes.packed_abi import ARGS, CODES, COUNT, is_null, read
from mlfc.tir.stmt import Evaluate, Function, If, Let, Return, Stmt, branch, seq
from mlfc.tir.visit import conjunction

_NUMBER, _FIRST, _TENSOR = Var("number"), Var("first"), Var("tensor", POINTER)
_FAILURE = Return(const(-1, INT32))


@dataclass
class ArgumentChecks:
    """Writes the statements with which the packed functions of a module refuse wrong arguments.

    Tensors of one shape and dtype share a function, which keeps code small and quick to compile.

    Each check reads only what those before it have shown to exist.
    """

    device_type: int
    labels: Mapping[Buffer, str]
    lenient: bool
    functions: list[Function] = field(default_factory=list)
    _made: dict[tuple[tuple[int, ...], DType], tuple[str, list[str]]] = field(default_factory=dict)

    def of(self, function: Function) -> Iterator[Stmt]:
        count, name = len(function.params), function.name
        counted = op("ne", COUNT, 0) if self.lenient else TRUE
        yield self._refuse(op("ne", COUNT, count) & counted, f"{name} takes {count} arguments")
        if count:
            missing = is_null(ARGS) | (FALSE if self.lenient else is_null(CODES))
            yield self._refuse(missing, f"{name} needs its arguments and their type codes")
        first = next((n for n, x in enumerate(function.params) if isinstance(x, Buffer)), 0)
        for number, param in enumerate(function.params):
            label = self.labels.get(param, param.name) if isinstance(param, Buffer) else param.name
            must = f"{name}: argument {number} ('{label}') must"
            if isinstance(param, Var):
                _, wanted = abi.scalar_form(param.dtype)
                wrong = op("ne", read("type_code", CODES, number), wanted)
                refusal = self._refuse(wrong, f"{must} have the type code {wanted}")
                yield branch(~self._uncoded, refusal)
                continue
            checker, demands = self._checker(param, name)
            messages = (string(f"{must} {demand}") for demand in demands)
            places = as_expr(number), as_expr(first)
            status = call(checker, INT32, ARGS, CODES, COUNT, *places, *messages)
            yield If(op("ne", status, 0), _FAILURE)

    @property
    def _uncoded(self) -> Expr:
        return op("eq", COUNT, 0) | is_null(CODES) if self.lenient else FALSE

    def _checker(self, buffer: Buffer, stem: str) -> tuple[str, list[str]]:
        """The function's name, and what each of the messages that it takes should demand."""
        key = buffer.shape, buffer.dtype
        if key not in self._made:
            name, messages = f"{stem}_check{len(self._made)}", dict[str, Var]()
            body = self._tensor_checks(buffer, messages)
            params = ARGS, CODES, COUNT, _NUMBER, _FIRST, *messages.values()
            self.functions.append(Function(name, params, body))
            self._made[key] = name, list(messages)
        return self._made[key]

    def _tensor_checks(self, buffer: Buffer, messages: dict[str, Var]) -> Stmt:
        def must(demand: str, unless: Expr) -> Stmt:
            return self._refuse(unless, messages.setdefault(demand, Var("message", POINTER)))

        def differs(**wanted: int) -> Expr:
            return ~conjunction([op("eq", read(name, _TENSOR), x) for name, x in wanted.items()])

        shape, dtype = buffer.shape, "uint8" if buffer.dtype.kind == "bool" else buffer.dtype.numpy
        form = [
            must(f"have rank {len(shape)}", differs(rank=len(shape))),
            must(f"have dtype {dtype}", differs(**abi.dtype_fields(buffer.dtype))),
        ]
        if shape:
            extents, demand = read("shape", _TENSOR), f"have shape {list(shape)}"
            form.append(must(demand, is_null(extents)))
            form.append(must(demand, _differs(extents, dict(enumerate(shape)))))
        # A stride is never applied along an axis of one element, so any will do there.
        dense = {axis: math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape) if n > 1}
        if dense and buffer.size:
            strides = read("strides", _TENSOR)
            form.append(If(~is_null(strides), must("have dense strides", _differs(strides, dense))))
        device, first = self.device_type, read("device_id", read("handle", ARGS, _FIRST))
        elsewhere = op("ne", read("device_id", _TENSOR), first)
        form.append(must(f"have device type {device}", differs(device_type=device)))
        form.append(must("have the device id of the other tensors", elsewhere))

        coded = "have the type code of a tensor"
        if self.lenient:
            stated = If(differs(rank=0, bits=0), seq(*form))
            form = [If(self._uncoded, must(coded, differs(rank=0)), stated)]
        form.append(must("have a byte offset of 0", differs(byte_offset=0)))
        # With neither a count nor codes, a handle may point to the data pointer alone.
        whole = op("ne", COUNT, 0) | ~is_null(CODES) if self.lenient else TRUE
        checks = [must("not be null", is_null(_TENSOR)), branch(whole, seq(*form))]
        data = read("data", _TENSOR)
        if buffer.size:
            checks.append(must("have data", is_null(data)))
        if buffer.size and buffer.dtype.bytes > 1:
            checks.append(must("be aligned", abi.is_misaligned(data, buffer.dtype)))
        code = read("type_code", CODES, _NUMBER)
        others = [op("ne", code, x) for x in (abi.HANDLE, abi.NULL, abi.TENSOR, abi.NDARRAY)]
        return seq(
            branch(~self._uncoded, must(coded, conjunction(others))),
            Let(_TENSOR, read("handle", ARGS, _NUMBER), seq(*checks)),
        )

    def _refuse(self, condition: Expr, message: str | Expr) -> Stmt:
        text = string(message) if isinstance(message, str) else message
        report = call("offer_error" if self.lenient else "report_error", INT32, text)
        return If(condition, seq(Evaluate(report), _FAILURE))


def _differs(array: Expr, wanted: Mapping[int, int]) -> Expr:
    return ~conjunction([op("eq", read("extent", array, at), x) for at, x in wanted.items()])
