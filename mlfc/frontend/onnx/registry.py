"""The table of operator definitions, and how a node is bound to one.

A definition's positional parameters take the node's inputs, with None for one that is left out.
Attributes bind by name, so a parameter that became an input in some opset serves both forms.
Some keyword parameters are special: `opset`; `outputs`, the number of outputs that the node has;
`results`, a `Result` for each; and `bound`, that of the last.

A graph attribute arrives as a `Subgraph`. An operator that does arithmetic gets float16 and
bfloat16 inputs as float32, and the importer rounds its results.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from mlfc.errors import ModelError, UnsupportedError
from mlfc.frontend.onnx.values import Value

Definition = Callable[..., Value | Sequence[Value]]
_Function = TypeVar("_Function", bound=Definition)
_DEFINITIONS: dict[tuple[str, str], Definition] = {}
_signature = lru_cache(maxsize=1 << 8)(inspect.signature)


class Result(NamedTuple):
    """An output of a node, and the largest shape that the user gave it."""

    name: str
    bound: tuple[int, ...] | None


Results = Sequence[Result]


def onnx_op(*names: str, domain: str = "") -> Callable[[_Function], _Function]:
    """A decorator that makes a function the definition of the named operators."""

    def register(definition: _Function) -> _Function:
        for name in names:
            _DEFINITIONS[domain, name] = definition
        return definition

    return register


def definition_of(domain: str, name: str) -> Definition | None:
    """The function that is registered for an operator, if any."""
    return _DEFINITIONS.get((domain, name))


def apply_definition(
    definition: Definition,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
    *,
    opset: int,
    outputs: int,
    results: Results = (),
) -> Sequence[Value]:
    """A node's outputs, from calling its definition with the special parameters that it takes."""
    signature = _signature(definition)
    takes_any = any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())
    for name in attributes:
        if name not in signature.parameters and not takes_any:
            raise UnsupportedError(
                f"the attribute {name} is not supported; export the model without it"
            )
    bound = results[-1].bound if results else None
    context = {"opset": opset, "outputs": outputs, "results": results, "bound": bound}
    keywords = {**{k: v for k, v in context.items() if k in signature.parameters}, **attributes}
    try:
        signature.bind(*inputs, **keywords)
    except TypeError as error:
        raise ModelError(f"its inputs and attributes do not fit the operator: {error}") from None
    result = definition(*inputs, **keywords)
    return [result] if isinstance(result, Value) else result
