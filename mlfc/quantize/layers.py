"""The layers that a user skips, and what is said of a model that has no others."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping

from mlfc.errors import OptionError, UnsupportedError
from mlfc.frontend.onnx.quantizer.layers import nodes_around_layers
from mlfc.frontend.onnx.quantizer.variants import Variants
from mlfc.frontend.onnx.quantizer.weights import CompressedModel
from mlfc.frontend.onnx.reference import Model
from mlfc.support.wording import first_few

log = logging.getLogger("mlfc")

_NAMES_SHOWN = 5
_FUSED = "/MatMulAddFusion"
"""What onnxruntime adds to the name of a MatMul that it makes a Gemm."""


def operators_of(model: Model) -> dict[str, str]:
    """By node, in order. Users know the nodes of their file, which simplifying changes."""
    return {x.name: x.op_type for x in model.graph.node}


def convolutions(operators: Mapping[str, str], numbers: Iterable[int]) -> list[str]:
    """The names of those with these numbers."""
    names = dict(enumerate(name for name, op in operators.items() if op == "Conv"))
    try:
        return [names[number] for number in numbers]
    except (KeyError, TypeError):
        raise OptionError(
            f"cannot skip the convolutions {numbers!r}: the model has {len(names)}; give a list of "
            "their numbers, counted from 0"
        ) from None


def matching(model: Model, before: Mapping[str, str], patterns: Iterable[str]) -> Iterator[str]:
    """The nodes with such an operator, now or `before`, or such a name or part before a slash."""
    nodes = [(x.name, x.op_type) for x in model.graph.node]
    nodes += [(x, before.get(x.partition(_FUSED)[0], op)) for x, op in nodes]
    for text in [patterns] if isinstance(patterns, str) else patterns:
        if found := _matches(nodes, text):
            yield from found
        elif _matches(before.items(), text):
            raise OptionError(
                f"cannot skip {text!r}, which simplifying has folded or replaced; skip a layer "
                "beside it, or a name from layer_errors"
            )
        else:
            raise OptionError(f"no node to skip matches {text!r}; give a name or an operator")


def _matches(nodes: Iterable[tuple[str, str]], text: str) -> list[str]:
    return [name for name, op in nodes if text == op or f"{name}/".startswith(f"{text}/")]


def check_layers(model: Model, variants: Variants, skipped: Collection[str]) -> None:
    """Refuses a model of which nothing would be quantised, and warns of layers out of reach."""
    around = [f"{x.op_type} {x.name!r}" for x in nodes_around_layers(model)]
    nested = f"the layers inside {first_few(around, _NAMES_SHOWN)} stay in float" if around else ""
    if not variants.layers:
        raise UnsupportedError(f"the model has nothing to quantise{_why_nothing(model, nested)}")
    if not variants.layers.keys() - {*skipped}:
        raise UnsupportedError("the model has nothing to quantise but what is skipped; skip less")
    if nested:
        log.warning("%s", nested)


def _why_nothing(model: Model, nested: str) -> str:
    if CompressedModel(model, bits=8, dynamic=False).layers:
        return ' in static mode; the mode "weights" (--mode weights) makes its weights smaller'
    if nested:
        return f": {nested}; export it without control flow, or compile it as it is"
    operators = first_few(list(dict.fromkeys(x.op_type for x in model.graph.node)), _NAMES_SHOWN)
    return (
        f": none of its operators ({operators}) is a Conv, Gemm, MatMul or recurrent layer with a "
        "matrix of weights; compile it as it is"
    )
