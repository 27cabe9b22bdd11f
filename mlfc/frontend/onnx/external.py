"""Finds a model's external data, and keeps it from leading to any other file."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto

_STORE = "blobs"


class DataFolder:
    """The folder of a model's file. If that is a link, its data may be links to the same place."""

    def __init__(self, model: Path) -> None:
        self._folder, self._home = model.parent.resolve(), model.resolve().parent
        self._stores = set(_stores(self._folder / model.name))

    def find(self, location: str) -> Path | None:
        """The file's real path, or None if the model may not read it."""
        path = Path(os.path.realpath(self._folder / location))
        if path.is_relative_to(self._folder):
            return path
        if os.path.isabs(location) or ".." in Path(location).parts:
            return None
        stored = not self._stores.isdisjoint(path.parents[:2])
        return path if stored or path.parent == self._home else None


def _stores(path: Path) -> Iterator[Path]:
    """Where the Hugging Face cache that holds this link keeps its files.

    A snapshot links to `<cache>/models--<name>/blobs/<hash>`. That is the file, or a further link
    to `<cache>/blobs/<prefix>/<hash>`, which repositories share. One model may have both kinds.
    """
    while path.is_symlink():
        target = path.parent / path.readlink()
        path = target.parent.resolve() / target.name
        for store in (x for x in path.parents[:2] if x.name == _STORE):
            yield store
            if "--" in store.parent.name:
                yield store.parent.with_name(_STORE)


def external_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Those of its graph, its functions, and their subgraphs at every depth."""
    training = (graph for x in model.training_info for graph in (x.initialization, x.algorithm))
    bodies: list[Any] = [model.graph, *model.functions, *training]
    for body in bodies:
        dense = list(getattr(body, "initializer", ()))
        sparse = list(getattr(body, "sparse_initializer", ()))
        attributes = (x for node in body.node for x in node.attribute)
        for x in (*attributes, *getattr(body, "attribute_proto", ())):
            bodies += (*x.graphs, *[x.g] * x.HasField("g"))
            dense += (*x.tensors, *[x.t] * x.HasField("t"))
            sparse += (*x.sparse_tensors, *[x.sparse_tensor] * x.HasField("sparse_tensor"))
        dense += (part for x in sparse for part in (x.values, x.indices))
        yield from (x for x in dense if x.data_location == TensorProto.EXTERNAL)


def data_files(model: onnx.ModelProto, folder: DataFolder) -> set[Path]:
    entries = (x for tensor in external_tensors(model) for x in tensor.external_data)
    locations = {os.fsdecode(x.value) for x in entries if x.key == "location"}
    return {path for x in locations if "\0" not in x and (path := folder.find(x))}
