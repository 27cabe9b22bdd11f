"""What the quantiser's rewrites share: adding to a graph, and putting it in order afterwards."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from copy import deepcopy
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from mlfc.frontend.onnx.reference import Model
from mlfc.frontend.onnx.schemas import opsets_of
from mlfc.frontend.onnx.structure import names_read, needed_nodes, subgraphs

Node = onnx.NodeProto
CONTRIBUTED = "com.microsoft"


def readers_of(nodes: Iterable[Node]) -> defaultdict[str, list[Node]]:
    """By tensor, the nodes that read it."""
    readers = defaultdict(list)
    for node in nodes:
        for name in dict.fromkeys(names_read(node)):
            readers[name].append(node)
    return readers


def attributes_of(node: Node) -> dict[str, Any]:
    """Its attributes as Python values, by name."""
    return {x.name: helper.get_attribute_value(x) for x in node.attribute}


class Draft:
    """A model in the making. Nodes may come in any order, and what nothing reads is dropped."""

    def __init__(self, model: Model) -> None:
        self._model, self.opset = model, opsets_of(model).get("", 0)
        self.inputs, self.outputs = (
            [*map(deepcopy, x)] for x in (model.graph.input, model.graph.output)
        )
        self.nodes = [*map(deepcopy, model.graph.node)]
        self.constants = {x.name: x for x in model.graph.initializer}

    def constant(self, name: str, array: NDArray[Any]) -> str:
        """Adds a constant, and gives its name."""
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def add(self, op: str, inputs: Iterable[str], result: str, **attributes: Any) -> str:
        """Adds a node, and gives its result's name."""
        attributes.setdefault("name", f"{result}/{op}")
        self.nodes.append(helper.make_node(op, list(inputs), [result], **attributes))
        return result

    def array(self, name: str) -> NDArray[Any]:
        """The elements of a constant."""
        return numpy_helper.to_array(self.constants[name])

    def rename(self, names: Mapping[str, str]) -> None:
        """Gives tensors new names wherever a node has them, in subgraphs too."""
        pending = list(self.nodes)
        for node in pending:
            pending += (x for graph in subgraphs(node) for x in graph.node)
            for listed in (node.input, node.output):
                listed[:] = [names.get(name, name) for name in listed]

    def retype(self, ports: Container[str], code: int) -> None:
        """Declares another element type for some inputs and outputs."""
        for info in (*self.inputs, *self.outputs):
            if info.name in ports:
                info.type.tensor_type.elem_type = code

    def finished(self) -> Model:
        """The model. Where two nodes give one tensor, the later one counts."""
        source, results = self._model, [x.name for x in self.outputs]
        last = {name: at for at, node in enumerate(self.nodes) for name in node.output}
        nodes = [x for at, x in enumerate(self.nodes) if all(last[y] == at for y in x.output if y)]
        named = needed_nodes(nodes, results)
        needed = named.values()
        read = {*results, *(name for node in needed for name in names_read(node))}
        graph = helper.make_graph(
            list(needed),
            source.graph.name,
            self.inputs,
            self.outputs,
            [x for name, x in self.constants.items() if name in read],
            sparse_initializer=source.graph.sparse_initializer,
        )
        for node, unique in zip(graph.node, named, strict=True):
            node.name = unique
        opsets = {x.domain: x.version for x in source.opset_import}
        if any(x.domain == CONTRIBUTED for x in needed):
            opsets.setdefault(CONTRIBUTED, 1)
        return Model(
            ir_version=source.ir_version,
            producer_name=source.producer_name,
            doc_string=source.doc_string,
            metadata_props=source.metadata_props,
            functions=source.functions,
            opset_import=[helper.make_opsetid(*pair) for pair in opsets.items()],
            graph=graph,
        )
