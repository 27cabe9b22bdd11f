"""`metadata.json` as mlfc writes it, and as TVM wrote it."""

import json

import pytest

from mlfc.errors import ArchiveError
from mlfc.mlf.metadata import TensorSize, read_modules, summarize, write_metadata
from tests.mlf.modules import module


def document(**changes):
    return json.loads(write_metadata([module(**changes)], 0))


def test_version_7_fields():
    written = document()
    entry = written["modules"].pop("default")
    assert written == {"version": 7, "modules": {}}
    assert entry.pop("mlfc")["format_version"] == 1
    main = {
        "device": 1,
        "workspace_size_bytes": 192,
        "constants_size_bytes": 1000,
        "io_size_bytes": 28,
        "inputs": {"z:0": {"dtype": "float32", "size": 12}, "a": {"dtype": "int64", "size": 8}},
        "outputs": {"logits": {"dtype": "float32", "size": 8}},
    }
    kernel = {
        "function_name": "tvmgen_default_fused_add",
        "workspace": [{"device": 1, "workspace_size_bytes": 16}],
    }
    assert entry == {
        "model_name": "default",
        "export_datetime": "1970-01-01 00:00:00Z",
        "style": "full-model",
        "executors": ["aot"],
        "target": ["llvm -keys=cpu"],
        "memory": {"functions": {"main": [main], "operator_functions": [kernel]}},
    }


def test_a_storage_is_as_large_as_its_largest_entry():
    graph = {
        "nodes": [
            {"op": op, "name": name, "inputs": [], "attrs": {"func_name": name}}
            for op, name in (("null", "x"), ("tvm_op", "split"), ("null", "p0"), ("tvm_op", "add"))
        ],
        "heads": [[3, 0, 0]],
        "arg_nodes": [0, 2],
        "node_row_ptr": [0, 1, 3, 4, 5],
        "attrs": {
            "storage_id": ["list_int", [0, 1, 2, 3, 1]],
            "shape": ["list_shape", [[2, 3], [5], [1], [2], [7]]],
            "dltype": ["list_str", ["float32", "float32", "float32", "int64", "uint8"]],
        },
    }
    files = {"executor-config/graph/default.graph": json.dumps(graph).encode()}
    assert document(executor="graph", files=files)["modules"]["default"]["memory"]["sids"] == [
        {"storage_id": 0, "size_bytes": 24, "input_binding": "x"},
        {"storage_id": 1, "size_bytes": 20},
        {"storage_id": 2, "size_bytes": 4},
        {"storage_id": 3, "size_bytes": 16, "input_binding": "p0"},
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2, "inputs": "redesigned"}, "upgrade mlfc"),
        ({"threads": "2"}, r"mlfc\.threads is of the wrong type"),
        ({"workspace_bytes": -1}, "out of range"),
        ({"inputs": [{"name": "x", "shape": [1], "dtype": "object"}]}, r"inputs\[0\]\.dtype"),
        ({"linkage": {}}, r"linkage\.triple is missing"),
    ],
)
def test_a_wrong_description_is_refused(change, message):
    written = document()
    written["modules"]["default"]["mlfc"] |= change
    with pytest.raises(ArchiveError, match=message):
        read_modules(json.dumps(written).encode())


@pytest.mark.parametrize("read", [read_modules, summarize])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"version": 8}', "version 8.*upgrade"),
        (b'{"version": 4}', "version 4"),
        (b'{"version": 7, "modules": {}}', "no module"),
        (b'{"version": 7, "modules": {"a": 1}}', "does not describe"),
        (b'{"name": "a package"}', "'version' is missing"),
        (b"\xff", "does not describe"),
        pytest.param(b"[" * 100_000, "does not describe", id="deep"),
    ],
)
def test_foreign_metadata(read, text, message):
    with pytest.raises(ArchiveError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("version", "workspace", "constants", "io"),
    [(5, 23664, 0, 1964), (6, 8384, 0, 11900), (7, 8192, 63064, 12444)],
)
def test_tvms_own_metadata(shared, version, workspace, constants, io):
    data = (shared / f"mlf-samples/metadata-v{version}.json").read_bytes()
    (summary,) = summarize(data)
    assert (summary.name, summary.version, summary.executors) == ("default", version, ("aot",))
    assert (summary.workspace_bytes, summary.constants_bytes) == (workspace, constants)
    assert summary.io_bytes == io and summary.targets[0].startswith("c -keys=")
    assert summary.inputs == ({"input0": TensorSize("float32", 3136)} if version == 7 else {})
    assert len(summary.operator_workspaces) == data.count(b"function_name")
    with pytest.raises(ArchiveError, match="not written by mlfc"):
        read_modules(data)


def test_operator_style_metadata_is_flat():
    flat = {
        "version": 7,
        "model_name": "add",
        "export_datetime": "2024-01-01 00:00:00Z",
        "target": ["c"],
        "executors": [],
        "style": "operator",
        "memory": {"add": [{"size_bytes": 8, "shape": [2], "dtype": "float32"}]},
    }
    (summary,) = summarize(json.dumps(flat).encode())
    assert (summary.name, summary.operator_workspaces) == ("add", {"add": 0})
