"""Rewrites a model that has strings or maps into one of numbers only.

Classical models only choose, move and look up their strings. So a string becomes its position in a
vocabulary, which all the tensors that exchange strings share. A map becomes a row of its values.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mlfc.errors import Error, ModelError, UnsupportedError
from mlfc.frontend.onnx.schemas import ML, domain_of, opsets_of
from mlfc.frontend.onnx.structure import names_read, needed_nodes, output_names
from mlfc.relay_ir.graph import Graph, Port

REWRITTEN = {(ML, "ZipMap"), (ML, "CategoryMapper"), (ML, "DictVectorizer")}
"""The operators that have no definition, since none of their nodes is left."""

_FIRST, _ALL = slice(1), slice(None)
_MOVED = {
    **dict.fromkeys(["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"], _FIRST),
    **dict.fromkeys(["Transpose", "Expand", "Tile", "Slice", "Split", "Compress"], _FIRST),
    **dict.fromkeys(["Gather", "GatherElements", "GatherND", "ArrayFeatureExtractor"], _FIRST),
    "Concat": _ALL,
    "Where": slice(1, None),
}
"""For each operator that only moves elements, the inputs from which it takes them."""
_CLASS_LISTS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
_LABEL_ENCODER_OPSET = 2
"""The first in which it maps integers to integers."""


@dataclass
class _Vocabulary:
    tensors: list[str]
    words: dict[bytes, int] = field(default_factory=dict)

    def positions(self, words: Iterable[bytes]) -> list[int]:
        return [self.words.setdefault(word, len(self.words)) for word in words]


@dataclass(frozen=True)
class Numbered:
    """A model of numbers, and what those of its inputs and outputs stand for."""

    model: onnx.ModelProto
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    keys: Mapping[str, tuple[str, ...] | tuple[int, ...]] = field(default_factory=dict)

    def described(self, graph: Graph) -> Graph:
        """The model's graph, with the labels and the keys on its ports."""

        def port(x: Port) -> Port:
            if x.sizes:
                return x
            keys = self.keys.get(x.name, ())
            if keys and (len(x.shape) > 2 or x.shape[-1:] != (len(keys),) or any(x.dims[-1:])):
                raise ModelError(f"{x.name!r} has {len(keys)} keys for values of shape {x.shape}")
            return x._replace(labels=self.labels.get(x.name, ()), keys=keys)

        inputs, outputs = (tuple(map(port, ports)) for ports in (graph.inputs, graph.outputs))
        return replace(graph, inputs=inputs, outputs=outputs)


def numbered(model: onnx.ModelProto) -> Numbered:
    """The model without strings and maps, which is a copy if it had any."""
    graph = model.graph
    attributes = (x for node in graph.node if node.domain == ML for x in node.attribute)
    if not (
        any(x.strings or x.t.string_data for x in attributes)
        or any((node.domain, node.op_type) in REWRITTEN for node in graph.node)
        or any(True for _ in _string_constants(graph))
        or (any(map(_has_strings, graph.input)) and any(x.domain == ML for x in graph.node))
    ):
        return Numbered(model)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return _Rewriter(copy).rewritten()


def _has_strings(info: onnx.ValueInfoProto) -> bool:
    return bool(info.type.tensor_type.elem_type == TensorProto.STRING)


def _string_constants(graph: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    tensors = [(x.name, x) for x in graph.initializer]
    nodes = (node for node in graph.node if node.op_type == "Constant" and node.output)
    tensors += [(node.output[0], x.t) for node in nodes for x in node.attribute]
    return (pair for pair in tensors if pair[1].data_type == TensorProto.STRING)


def _get(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(x) for x in node.attribute if x.name == name)
    return next(found, default)


def _take(node: onnx.NodeProto, name: str) -> list[Any] | None:
    """Remove an attribute, and give the strings or integers that it lists."""
    for at, x in enumerate(node.attribute):
        if x.name == name:
            one = [x.s] if x.type == x.STRING else [x.i] if x.type == x.INT else []
            values = [*x.strings, *x.t.string_data] or [*x.ints] or one
            del node.attribute[at]
            return values
    return None


def _put(node: onnx.NodeProto, name: str, value: Any) -> None:
    _take(node, name)
    if value != []:
        node.attribute.append(helper.make_attribute(name, value))


def _become(node: onnx.NodeProto, op: str, domain: str = "", **attributes: Any) -> None:
    node.op_type, node.domain = op, domain
    node.ClearField("attribute")
    for name, value in attributes.items():
        _put(node, name, value)


def _lists_strings(node: onnx.NodeProto, prefix: str) -> bool:
    found = (x.strings or x.t.string_data for x in node.attribute if x.name.startswith(prefix))
    return node.domain == ML and any(found)


def _decoded(words: Iterable[bytes]) -> tuple[str, ...]:
    return tuple(word.decode(errors="replace") for word in words)


class _Rewriter:
    """It follows the strings first. They are numbered once it is known which tensors share them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._vocabularies: dict[str, _Vocabulary] = {}
        self._free: set[str] = set()
        """The tensors of the caller's strings, which may be in no vocabulary."""
        self._keys: dict[str, tuple[str, ...] | tuple[int, ...]] = {}

    def rewritten(self) -> Numbered:
        graph = self._model.graph
        constants = dict(_string_constants(graph))
        for info in graph.input:
            if _has_strings(info):
                info.type.tensor_type.elem_type = TensorProto.INT64
                self._share([info.name])
                self._free.update({info.name} - constants.keys())
        for name in constants:
            self._share([name])
        nodes = needed_nodes(graph.node, output_names(graph))
        for name, node in nodes.items():
            try:
                self._follow(node)
            except Error as error:
                error.args = (f"the {node.op_type} node {name!r}: {error}",)
                raise
        for node in nodes.values():
            self._number(node)
        for name, tensor in constants.items():
            if min(tensor.dims, default=0) < 0 or len(tensor.string_data) != np.prod(tensor.dims):
                raise ModelError(f"the tensor {name!r} is damaged: its strings do not fill it")
            codes = np.array(self._vocabularies[name].positions(tensor.string_data), np.int64)
            tensor.CopyFrom(numpy_helper.from_array(codes.reshape(tensor.dims), tensor.name))
        version = max(opsets_of(self._model).get(ML, 0), _LABEL_ENCODER_OPSET)
        self._model.opset_import.append(helper.make_opsetid(ML, version))
        return Numbered(self._model, self._labels(), self._keys)

    def _labels(self) -> dict[str, tuple[str, ...]]:
        graph = self._model.graph
        ports = [x.name for x in (*graph.input, *graph.output) if x.name in self._vocabularies]
        for name in filter(self._free.__contains__, output_names(graph)):
            raise UnsupportedError(
                f"the output {name!r} may hold any string, and mlfc has only those that a model "
                "lists; export the model with numbers in their place"
            )
        # An input that nothing looks up needs a label too, to be known as one of strings.
        return {name: _decoded(self._vocabularies[name].words) or ("",) for name in ports}

    def _share(self, tensors: Iterable[str]) -> None:
        names = [*filter(None, tensors)]
        groups = (self._vocabularies.get(name, _Vocabulary([name])).tensors for name in names)
        joined = _Vocabulary([*dict.fromkeys(name for group in groups for name in group)])
        self._vocabularies |= dict.fromkeys(joined.tensors, joined)

    def _expect_strings(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._vocabularies:
                raise ModelError(f"its input {name!r} must have strings")

    def _follow(self, node: onnx.NodeProto) -> None:
        """Note which of the node's results are strings, and whose vocabulary they share."""
        op = node.op_type if domain_of(node) in ("", ML) else None
        strings = [name for name in names_read(node) if name in self._vocabularies]
        if not self._keys.keys().isdisjoint(names_read(node)):
            raise UnsupportedError("it reads a map; export the model with a tensor in its place")
        if node.domain == ML:
            if not node.input:
                raise ModelError("its input is missing")
            self._simplify(node)
            op = node.op_type
        if op == "Cast" and strings and _get(node, "to") == TensorProto.STRING:
            _become(node, op := "Identity")

        if op in _CLASS_LISTS and _lists_strings(node, "classlabels_"):
            self._share(node.output[:1])
        if op == "LabelEncoder" and _lists_strings(node, "values_"):
            self._share(node.output)
        if _lists_strings(node, "keys_") or _lists_strings(node, "cats_"):
            self._expect_strings(node.input)
        elif strings and op in _MOVED:
            sources = node.input[_MOVED[op]]
            self._expect_strings(sources)
            if len(strings) > len(sources):
                raise ModelError("only its data can be strings")
            self._share([*sources, *node.output])
            self._free.update(node.output if self._free.intersection(sources) else ())
        elif strings and op == "Equal" and not self._free.issuperset(node.input):
            self._expect_strings(node.input)
            self._share(node.input)
        elif strings and op not in ("Shape", "Size"):
            raise UnsupportedError(
                "it computes with strings, which mlfc can only choose, move and look up; "
                "export the model with numbers in their place"
            )

    def _simplify(self, node: onnx.NodeProto) -> None:
        """Make a map's operator an Identity, and every table of strings today's LabelEncoder."""
        if node.op_type == "ZipMap":
            self._note_keys(node.output[0], node, "classlabels_strings", "classlabels_int64s")
        elif node.op_type == "DictVectorizer":
            self._note_keys(node.input[0], node, "string_vocabulary", "int64_vocabulary")
            self._take_as_row(node.input[0])
        elif node.op_type == "CategoryMapper":
            words, numbers = _take(node, "cats_strings"), _take(node, "cats_int64s")
            self._encode(node, words or [], numbers or [])
        elif node.op_type == "LabelEncoder" and (words := _take(node, "classes_strings")):
            self._encode(node, words, [*range(len(words))])

    def _note_keys(self, name: str, node: onnx.NodeProto, strings: str, integers: str) -> None:
        words, numbers = _take(node, strings) or [], _take(node, integers) or []
        if {*map(type, words)} != {bytes} and (words or {*map(type, numbers)} != {int}):
            raise ModelError("it lists no keys")
        self._keys[name] = _decoded(words) or tuple(numbers)
        _become(node, "Identity")

    def _take_as_row(self, name: str) -> None:
        found = (x for x in self._model.graph.input if x.name == name)
        info = next(found, onnx.ValueInfoProto())
        code = info.type.map_type.value_type.tensor_type.elem_type
        if code in (TensorProto.UNDEFINED, TensorProto.STRING):
            raise UnsupportedError("only an input of the model that maps to numbers is supported")
        info.CopyFrom(helper.make_tensor_value_info(name, code, [1, len(self._keys[name])]))

    def _encode(self, node: onnx.NodeProto, words: list[bytes], numbers: list[int]) -> None:
        if node.input[0] in self._vocabularies:
            table: dict[str, Any] = {"keys_strings": words, "values_int64s": numbers}
            table["default_int64"] = _get(node, "default_int64", -1)
        else:
            table = {"keys_int64s": numbers, "values_strings": words}
            table["default_string"] = _get(node, "default_string", b"_Unused")
        _become(node, "LabelEncoder", ML, **table)

    def _number(self, node: onnx.NodeProto) -> None:
        """Put positions in place of the strings in the node's attributes."""

        def renumber(tensor: str, new: str, *old: str) -> None:
            words = [word for name in old for word in _take(node, name) or ()]
            vocabulary = self._vocabularies.get(tensor, _Vocabulary([]))
            _put(node, new, vocabulary.positions(_as_words(words)))

        if node.op_type in _CLASS_LISTS and _lists_strings(node, "classlabels_"):
            renumber(node.output[0], _CLASS_LISTS[node.op_type], "classlabels_strings")
        if _lists_strings(node, "cats_"):
            renumber(node.input[0], "cats_int64s", "cats_strings")
        if _lists_strings(node, "keys_"):
            renumber(node.input[0], "keys_int64s", "keys_strings", "keys_tensor")
        if node.op_type == "LabelEncoder" and _lists_strings(node, "values_"):
            renumber(node.output[0], "values_int64s", "values_strings", "values_tensor")
            default = _take(node, "default_tensor") or _take(node, "default_string") or [b"_Unused"]
            positions = self._vocabularies[node.output[0]].positions(_as_words(default[:1]))
            _put(node, "default_int64", *positions)


def _as_words(values: list[Any]) -> list[bytes]:
    if not all(isinstance(x, bytes) for x in values):
        raise ModelError("an attribute has numbers where strings belong")
    return values
