"""Operators that a user defines in Python."""

import functools
import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx

import mlfc.frontend.onnx.ops  # noqa: F401  (registers the definitions that a user may not replace)
from mlfc.errors import Error, ModelError, OptionError
from mlfc.frontend.common.fingerprint import custom_domains
from mlfc.frontend.onnx.registry import definition_of, onnx_op
from mlfc.relay_ir.tensors import tensor
from mlfc.tensor import Tensor, TensorType
from mlfc.tensor.values import unwrapped, wrapped

_Computation = TypeVar("_Computation", bound=Callable[..., Any])
TypeRelation = Callable[..., TensorType | Sequence[TensorType]]


def register_op(
    name: str, *, domain: str = "", type_relation: TypeRelation | None = None
) -> Callable[[_Computation], _Computation]:
    """Decorate a function of `mlfc.tensor` tensors, to make it the operator `name`.

    Its positional parameters are the inputs, and its keyword-only ones the attributes.
    docs/custom-operators.md has the rest.
    """
    if not isinstance(name, str) or not isinstance(domain, str):
        raise OptionError('register_op takes names: write @register_op("Name", domain="...")')
    domain = "" if domain == "ai.onnx" else domain
    # Others may be built in by a later release, which must not break the user's own.
    is_standard = not domain and onnx.defs.has(name) and not onnx.defs.get_schema(name).deprecated
    if is_standard and not isinstance(definition_of(domain, name), _Custom | None):
        raise OptionError(f"{name} is built in; register yours under a domain of your own")

    def register(computation: _Computation) -> _Computation:
        custom_domains.add(domain)
        onnx_op(name, domain=domain)(_Custom(computation, type_relation))
        return computation

    return register


def is_registered(domain: str, name: str) -> bool:
    """Whether the operator's definition is a user's."""
    return isinstance(definition_of(domain, name), _Custom)


class _Custom:
    """A definition that holds a user's function to its type relation."""

    def __init__(self, computation: Callable[..., Any], relation: TypeRelation | None) -> None:
        self._computation, self._relation = computation, relation
        self.__signature__ = inspect.signature(computation)

    def __call__(self, /, *inputs: Any, **attributes: Any) -> list[tensor.Tensor]:
        inputs = wrapped(inputs)
        if not all(isinstance(x, Tensor | None) for x in inputs):
            raise ModelError("its inputs must be tensors")
        bound = self.__signature__.bind(*inputs, **attributes)
        bound.apply_defaults()
        expected = self._expected(self._relation, bound) if self._relation else None
        returned = _calling(self._computation, *inputs, **attributes)
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        if not all(isinstance(x, Tensor) for x in results):
            raise ModelError("its computation must return a tensor, or a tuple of them")
        if expected is not None and (found := [*map(_type_of, results)]) != expected:
            raise ModelError(
                f"its computation gives {_text(found)}, but its type relation {_text(expected)}"
            )
        return list(unwrapped(results))

    def _expected(self, relation: TypeRelation, bound: inspect.BoundArguments) -> list[TensorType]:
        @functools.wraps(relation)
        def relate() -> list[TensorType]:
            types = [_type_of(x) if isinstance(x, Tensor) else x for x in bound.args]
            result = relation(*types, **bound.kwargs)
            results = [result] if isinstance(result, TensorType) else result
            return [TensorType(tuple(x.shape), str(x.dtype)) for x in results]

        return _calling(relate)


_Result = TypeVar("_Result")


def _calling(function: Callable[..., _Result], /, *args: Any, **keywords: Any) -> _Result:
    """Whatever a user's code raises becomes an error that can name the node."""
    try:
        return function(*args, **keywords)
    except Error as error:
        error.args = (f"{error}{_place(error, function)}",)
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}{_place(error, function)}"
        raise ModelError(f"its definition raised {cause}") from error


def _place(error: Exception, function: Callable[..., Any]) -> str:
    """The last line on the way to the error that is in the function's own file."""
    own = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)
    lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == own]
    return f" ({own}, line {lines[-1]})" if lines else ""


def _type_of(x: Tensor) -> TensorType:
    return TensorType(x.shape, str(x.dtype))


def _text(types: Sequence[TensorType]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in types)
