"""What ONNX's own description of an operator says about a node."""

from collections.abc import Mapping, Sequence

import onnx
from onnx.defs import OpSchema

from mlfc.errors import ModelError, UnsupportedError
from mlfc.frontend.onnx.protos import element_type
from mlfc.frontend.onnx.values import Value, describe, spelling, type_of
from mlfc.relay_ir.tensors.tensor import Tensor
from mlfc.tir.dtype import DType

ML = "ai.onnx.ml"
"""The domain of the operators for classical machine learning."""
OLDEST_OPSET = 7
"""Before it, broadcasting meant something else."""
_EARLY = {"LayerNormalization": 17, "ThresholdedRelu": 10}
"""onnxruntime and old converters write these into models of the opsets before ONNX had them."""
_REDEFINED = {"MeanVarianceNormalization": 9}
"""Before these opsets the name was that of an experimental operator, whose schema is gone."""


def domain_of(entry: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    """The entry's domain, with both spellings of ONNX's own as the empty string."""
    return "" if entry.domain == "ai.onnx" else entry.domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """The imported version of each domain. An opset that is newer than `onnx` is refused."""
    opsets = {domain_of(entry): entry.version for entry in owner.opset_import}
    if isinstance(owner, onnx.ModelProto) and opsets:
        opsets = _implied_opsets() | opsets
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, and the installed onnx knows none after {newest}; "
            "upgrade onnx, or export the model with an older opset"
        )
    return opsets


def _implied_opsets() -> dict[str, int]:
    """onnxruntime takes the newest version of its own domains, if a model imports none."""
    newest = {"": onnx.defs.onnx_opset_version(), ML: onnx.defs.onnx_ml_opset_version()}
    return newest | {"com.microsoft": 1}


def schema_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> OpSchema | None:
    """ONNX's description of the node's operator in its opset, or None if it is not ONNX's."""
    name, domain = node.op_type, domain_of(node)
    if domain not in opsets:
        raise ModelError(f"the model imports no opset for {domain or 'ONNX'}; export it again")
    if not onnx.defs.has(name, domain) or (not domain and opsets[""] < _REDEFINED.get(name, 0)):
        return None
    if not domain and name in _EARLY:
        return onnx.defs.get_schema(name, max(opsets[domain], _EARLY[name]))
    if not onnx.defs.has(name, opsets[domain], domain):
        raise ModelError(f"opset {opsets[domain]} has no such operator")
    schema = onnx.defs.get_schema(name, opsets[domain], domain)
    is_old = not domain and opsets[""] < OLDEST_OPSET
    if is_old and schema.since_version != onnx.defs.get_schema(name, OLDEST_OPSET).since_version:
        raise UnsupportedError(
            f"it had another meaning in opset {opsets['']}; export the model with opset "
            f"{OLDEST_OPSET} or later, or convert it with onnx.version_converter"
        )
    return schema


def _formal(formals: Sequence[OpSchema.FormalParameter], at: int) -> OpSchema.FormalParameter:
    return formals[min(at, len(formals) - 1)]


def _allowed(schema: OpSchema, formal: OpSchema.FormalParameter) -> Sequence[str]:
    types = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
    return types.get(formal.type_str, [formal.type_str])


def check_against_schema(
    node: onnx.NodeProto, inputs: Sequence[Value | None], schema: OpSchema
) -> None:
    """Refuse a node that ONNX does not allow, so that no definition has to."""
    for attribute in node.attribute:
        allowed = schema.attributes.get(attribute.name)
        if allowed is None or allowed.type.value != attribute.type:  # type: ignore[attr-defined]
            raise ModelError(f"the operator has no attribute {attribute.name} of that type")
    for name in schema.attributes.keys() - {attribute.name for attribute in node.attribute}:
        if schema.attributes[name].required:
            raise ModelError(f"the attribute {name} is missing")
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ModelError(f"the operator does not take {len(inputs)} inputs")
    chosen: dict[str, str] = {}
    for position, value in enumerate(inputs):
        formal = _formal(schema.inputs, position)
        if value is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise ModelError(f"the input {formal.name} is missing")
            continue
        spelled, found = spelling(type_of(value)), describe(value)
        if {spelled, f"optional({spelled})"}.isdisjoint(_allowed(schema, formal)):
            raise ModelError(f"the input {formal.name} cannot be {found}")
        if formal.is_homogeneous and chosen.setdefault(formal.type_str, found) != found:
            raise ModelError(f"the input {formal.name} is {found}, not {chosen[formal.type_str]}")


def is_half(value: Value | None) -> bool:
    """Whether the value is a tensor of float16 or bfloat16."""
    return isinstance(value, Tensor) and value.dtype.is_float and value.dtype.bits == 16


def computes_in_halves(inputs: Sequence[Value | None], schema: OpSchema) -> bool:
    """Whether results come of arithmetic on 16-bit floats. What takes strings only moves them."""
    results = {formal.type_str for formal in schema.outputs}
    formals = (_formal(schema.inputs, at) for at, value in enumerate(inputs) if is_half(value))
    return any(
        x.type_str in results and "tensor(string)" not in _allowed(schema, x) for x in formals
    )


def output_types(
    node: onnx.NodeProto, inputs: Sequence[Value | None], schema: OpSchema
) -> dict[str, DType]:
    """The element type of each of the node's outputs that ONNX can infer, by name."""
    types = {name: type_of(x) for name, x in zip(node.input, inputs, strict=False) if x is not None}
    for described in types.values():
        described.tensor_type.ClearField("shape")
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(str(error)) from error
    codes = {name: x.tensor_type.elem_type for name, x in inferred.items()}
    return {name: element_type(code) for name, code in codes.items() if code}


def has_function_body(node: onnx.NodeProto) -> bool:
    """Whether ONNX defines the node's operator by other operators, in some opset."""
    name, domain = node.op_type, domain_of(node)
    return onnx.defs.has(name, domain) and bool(_body_versions(onnx.defs.get_schema(name, domain)))


def _body_versions(schema: OpSchema) -> list[int]:
    return sorted(schema.all_function_opset_versions)  # type: ignore[attr-defined]


def function_body(
    node: onnx.NodeProto, inputs: Sequence[Value | None], schema: OpSchema, opset: int
) -> onnx.FunctionProto:
    """The operator in terms of others, with the schema's defaults for its attributes."""
    versions, data = _body_versions(schema), b""
    if versions:
        # A body imports its own opset, so one that was written for a later opset serves too.
        version = max((x for x in versions if x <= opset), default=versions[0])
        if version in schema.function_opset_versions:  # type: ignore[attr-defined]
            data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
        else:
            types = (b"" if x is None else type_of(x).SerializeToString() for x in inputs)
            build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
            try:
                data = build(version, node.SerializeToString(), list(types))
            except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
                raise ModelError(f"ONNX defines no result for it: {error}") from error
    if not data:
        raise UnsupportedError(
            f"ONNX gives no body for it in opset {opset} with these inputs and attributes; "
            "check them, or export the model with a later opset"
        )
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(x for x in defaults if x.name)
    return function
