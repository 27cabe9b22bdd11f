"""The table of operator definitions, and how a node is bound to one.

A definition's positional parameters take the node's inputs, with None for one that is left out.
Attributes bind by name, so a parameter that became an input in some opset serves both forms.
Two keyword parameters are special: `opset`, and `outputs`, the number of outputs that the node has.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import onnx

from mlfc.errors import ModelError, UnsupportedError
from mlfc.relay_ir.tensor import Tensor

Definition = Callable[..., Tensor | Sequence[Tensor]]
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
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
    *,
    opset: int,
    outputs: int,
) -> Sequence[Tensor]:
    signature = inspect.signature(definition)
    for name in attributes:
        if name not in signature.parameters:
            raise UnsupportedError(
                f"the attribute {name} is not supported; export the model without it"
            )
    context = {"opset": opset, "outputs": outputs}
    keywords = {**attributes, **{k: v for k, v in context.items() if k in signature.parameters}}
    try:
        signature.bind(*inputs, **keywords)
    except TypeError as error:
        raise ModelError(f"its inputs and attributes do not fit the operator: {error}") from None
    result = definition(*inputs, **keywords)
    return [result] if isinstance(result, Tensor) else result


def check_against_schema(
    node: onnx.NodeProto, inputs: Sequence[Tensor | None], schema: onnx.defs.OpSchema
) -> None:
    """Refuse a node that ONNX does not allow, so that no definition has to."""
    for attribute in node.attribute:
        allowed = schema.attributes.get(attribute.name)
        if allowed is None or allowed.type.value != attribute.type:  # type: ignore[attr-defined]
            raise ModelError(f"the operator has no attribute {attribute.name} of that type")
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ModelError(f"the operator does not take {len(inputs)} inputs")
    types = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
    chosen: dict[str, str] = {}
    for position, tensor in enumerate(inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if tensor is None:
            if formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
                raise ModelError(f"the input {formal.name} is missing")
            continue
        dtype = str(tensor.dtype)
        spelled = f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype, dtype) })"
        if spelled not in types.get(formal.type_str, [formal.type_str]):
            raise ModelError(f"the input {formal.name} cannot be {dtype}")
        if formal.is_homogeneous and chosen.setdefault(formal.type_str, dtype) != dtype:
            raise ModelError(f"the input {formal.name} is {dtype}, not {chosen[formal.type_str]}")
