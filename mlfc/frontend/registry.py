"""The table of operator definitions, and how a node is bound to one.

A definition's positional parameters take the node's inputs, with None for one that is left out.
Attributes bind by name, so a parameter that became an input in some opset serves both forms.
Two keyword parameters are special: `opset`, and `outputs`, the number of outputs that the node has.

A graph attribute arrives as a `Subgraph`. An operator that does arithmetic gets float16 and
bfloat16 inputs as float32, and the importer rounds its results.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from mlfc.errors import ModelError, UnsupportedError
from mlfc.frontend.values import Value

Definition = Callable[..., Value | Sequence[Value]]
_Function = TypeVar("_Function", bound=Definition)
_DEFINITIONS: dict[tuple[str, str], Definition] = {}


def onnx_op(*names: str, domain: str = "") -> Callable[[_Function], _Function]:
    def register(definition: _Function) -> _Function:
        for name in names:
            _DEFINITIONS[domain, name] = definition
        return definition

    return register


def definition_of(domain: str, name: str) -> Definition | None:
    return _DEFINITIONS.get((domain, name))


def apply_definition(
    definition: Definition,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
    *,
    opset: int,
    outputs: int,
    bound: Sequence[int] | None = None,
) -> Sequence[Value]:
    signature = inspect.signature(definition)
    for name in attributes:
        if name not in signature.parameters:
            raise UnsupportedError(
                f"the attribute {name} is not supported; export the model without it"
            )
    context = {"opset": opset, "outputs": outputs, "bound": bound}
    keywords = {**{k: v for k, v in context.items() if k in signature.parameters}, **attributes}
    try:
        signature.bind(*inputs, **keywords)
    except TypeError as error:
        raise ModelError(f"its inputs and attributes do not fit the operator: {error}") from None
    result = definition(*inputs, **keywords)
    return [result] if isinstance(result, Value) else result
