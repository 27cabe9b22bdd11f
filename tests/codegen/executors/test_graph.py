"""The graph executor and bare kernels: the limits of TVM's C runtime, the metadata, and damage."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import mlfc
from mlfc.mlf import read_archive, read_params, read_summaries, write_params
from mlfc.runtime.code import load_code
from tests.c_programs import SANITIZED, driver
from tests.codegen.executors.test_packed import invoke, tensor
from tests.codegen.test_c_programs import AWKWARD, HOSTILE, network
from tests.models import Net, assert_same, i64, normal, reference
from tests.random_models import random_model
from tests.sampling import seeds

GRAPH, PARAMS = "executor-config/graph/default.graph", "parameters/default.params"


def assert_within_limits(module):
    """Each rule that TVM's C runtime imposes on a writer."""
    text = bytes(module.files[f"executor-config/graph/{module.name}.graph"])
    params = read_params(module.files[f"parameters/{module.name}.params"])
    graph = json.loads(text)
    nodes, rows = graph["nodes"], graph["node_row_ptr"]
    assert b"\\" not in text
    assert list(graph) == ["nodes", "arg_nodes", "heads", "node_row_ptr", "attrs"]
    assert set(graph["attrs"]) == {"dltype", "shape", "storage_id", "device_index"}
    dtypes, shapes, ids = (graph["attrs"][key][1] for key in ("dltype", "shape", "storage_id"))
    assert all(len(dtype) <= 8 and dtype != "bool" for dtype in dtypes)
    assert all(1 <= len(shape) <= 6 for shape in shapes)
    assert set(ids) == set(range(max(ids) + 1)) and max(ids) < len(nodes)
    arguments = {nodes[n]["name"]: ids[rows[n]] for n in graph["arg_nodes"]}
    assert len(arguments) == sum(node["op"] == "null" for node in nodes)
    assert set(params) <= set(list(arguments)[1:])
    assert all(ids.count(storage) == 1 for storage in arguments.values())
    assert all(len(name) <= 79 and array.size for name, array in params.items())
    for node in nodes:
        assert set(node) <= {"op", "name", "inputs", "attrs"} and len(node["name"].encode()) <= 118
        if attributes := node.get("attrs"):
            assert all(len(key) <= 18 and isinstance(x, str) for key, x in attributes.items())
            assert int(attributes["num_inputs"]) + int(attributes["num_outputs"]) <= 9
            assert attributes["flatten_data"] == "0" and len(attributes["func_name"]) <= 118
            glue = next(data for name, data in module.files.items() if "_lib0." in name)
            assert attributes["func_name"].encode() in bytes(glue)
    return graph


def build(model, **options):
    return mlfc.build(model, executor="graph", **options)


@pytest.mark.parametrize("seed", seeds(12, 500))
def test_random_models(seed):
    model, feeds = random_model(40_000 + seed)
    library = build(model, threads=1 + seed % 2)
    assert_within_limits(library.module)
    assert_same(mlfc.load(library).run(feeds), reference(model, feeds))


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_models(name):
    assert_within_limits(build(AWKWARD[name][0], target="c").module)


def test_names_are_kept_where_they_can_be():
    net = Net()
    net.Sum(*(net.input(normal(2), name) for name in HOSTILE), normal(2))
    graph = assert_within_limits(build(net.model(), target="c", name="m" * 64).module)
    names = {node["name"] for node in graph["nodes"]}
    assert {"输入", "a.b", "*/", "p0000000", "p0000001", "back_slash"} <= names


def test_idle_nodes_make_room_for_storage_ids(tmp_path):
    net = Net()
    net.Softmax(net.input(normal(2, 3000)))
    graph = assert_within_limits(build(net.model(), target="c").module)
    assert graph["nodes"][-1]["name"] == "tvmgen_default_nop"
    program = driver(tmp_path, net.model(), "graph", target="c")
    assert_same(program.run(net.feeds), reference(net.model(), net.feeds))


def test_too_many_tensors_suggest_aot(monkeypatch):
    monkeypatch.setattr("mlfc.relay_ir.passes.inline.MAX_OPERANDS", 20)
    net = Net()
    net.Sum(*(net.input(normal(2, seed=n)) for n in range(9)))
    with pytest.raises(mlfc.UnsupportedError, match=r"Sum node .* 10 tensors.* use the AOT"):
        build(net.model())
    net.check()


def test_each_failed_check_has_its_own_message():
    net = Net()
    table = normal(5, 3)
    picks = [net.Gather(table, net.input(i64(0)), name=name) for name in ("first", "second")]
    model = mlfc.load(build(net.model(*picks)))
    for name, feeds in (("first", (5, 0)), ("second", (0, 5))):
        with pytest.raises(mlfc.InputError, match=name):
            model.run(dict(zip(net.feeds, map(i64, feeds), strict=True)))


def test_a_chain_shares_storage_and_states_it(tmp_path):
    net = Net()
    x = net.input(normal(4, 16))
    for seed in range(6):
        x = net.MatMul(x, normal(16, 16, seed=seed))
    build(net.model(), target="c").export(tmp_path / "m.tar")
    (summary,) = read_summaries(tmp_path / "m.tar")
    assert (summary.workspace_bytes, summary.io_bytes) == (2 * 256, 2 * 256)
    assert summary.constants_bytes == 6 * 1024
    graph = json.loads(bytes(read_archive(tmp_path / "m.tar")[0].files[GRAPH]))
    called = {node["attrs"]["func_name"] for node in graph["nodes"] if node["op"] == "tvm_op"}
    assert summary.operator_workspaces.keys() == called and len(called) == 3


@pytest.fixture(scope="module")
def module():
    net = Net()
    net.MatMul(net.MatMul(net.input(normal(2, 3)), normal(3, 5)), normal(5, 1))
    return build(net.model()).module


def run_with(module, member, data):
    library = mlfc.Library(replace(module, files={**module.files, member: data}))
    return mlfc.load(library).run({"x0": normal(2, 3)})["t1"]


def test_the_weights_come_from_the_parameter_file(module):
    doubled = {name: array * 2 for name, array in read_params(module.files[PARAMS]).items()}
    plain = run_with(module, PARAMS, module.files[PARAMS])
    np.testing.assert_array_equal(run_with(module, PARAMS, write_params(doubled)), plain * 4)
    with pytest.raises(mlfc.ArchiveError, match="lacks 'p0000000'"):
        run_with(module, PARAMS, write_params({}))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"heads": [[4, 0', b'"heads": [[4, 1', "no entry"),
        (b'"heads": [[4, 0', b'"heads": [[3, 0', "inputs and outputs that its metadata"),
        (b'"heads"', b'"tails"', "'heads' is missing"),
        (b"}}", b"}", "graph is damaged"),
        (b'"float32"', b'"object"', "dtype is of the wrong type"),
        (b'"func_name": "', b'"func_name": "x', "does not link"),
        (b"[[2, 3]", b"[[3, 2]", r"argument 0 \('input0'\) must have shape \[2, 3\]"),
    ],
)
def test_a_damaged_graph_is_refused(module, old, new, message):
    assert old in module.files[GRAPH]
    with pytest.raises(mlfc.ArchiveError, match=message):
        run_with(module, GRAPH, module.files[GRAPH].replace(old, new))


def test_the_c_runner_refuses_files_that_are_cut_short(tmp_path):
    model, feeds = network()
    program = driver(tmp_path, model, "graph", *SANITIZED, target="c")
    for path in (tmp_path / GRAPH, tmp_path / PARAMS):
        whole = path.read_bytes()
        # What a graph ends with is the list of devices, which nothing needs.
        end = whole.find(b'"device_index"') - 10 if path.suffix == ".graph" else len(whole) - 1
        for size in (*range(0, 100, 13), *range(end, 100, -end // 12)):
            path.write_bytes(whole[:size])
            done = program.start(feeds)
            assert done.returncode == 98 and b"damaged" in done.stderr, (path, size)
        path.write_bytes(whole)
    (tmp_path / GRAPH).write_text(json.dumps(json.loads((tmp_path / GRAPH).read_text()), indent=2))
    assert_same(program.run(feeds), reference(model, feeds))


@pytest.mark.parametrize("target", ["c", "llvm"])
def test_bare_kernels_chain_by_their_metadata(tmp_path, target):
    net = Net()
    net.Softmax(net.MatMul(net.MatMul(net.input(normal(2, 3)), normal(3, 5)), normal(5, 3000)))
    library = mlfc.build(net.model(), target=target, executor="none")
    library.export(tmp_path / "m.tar")
    subprocess.run(["tar", "xf", "m.tar"], cwd=tmp_path, check=True)
    metadata = json.loads((tmp_path / "metadata.json").read_text())
    assert (metadata["style"], metadata["executors"], metadata["version"]) == ("operator", [], 7)
    assert (tmp_path / "src/tir-1.txt").is_file() and [*tmp_path.glob("codegen/host/*/lib0.*")]

    code = load_code(read_archive(tmp_path / "m.tar")[0], list(metadata["memory"]), 1)
    arrays = dict(net.feeds)
    for name, arguments in metadata["memory"].items():
        tensors = []
        for x in arguments:
            array = arrays.setdefault(x["input_binding"], np.empty(x["shape"], x["dtype"]))
            assert array.nbytes == x["size_bytes"]
            tensors.append(tensor(array, **{"code": 1, "bits": 8} if array.itemsize == 1 else {}))
        assert invoke(code, name, [x.ctypes.data for x, _ in tensors], [7] * len(tensors))[0] == 0
    assert_same({"t2": arrays["t2"]}, reference(net.model(), net.feeds))

    with pytest.raises(mlfc.ArchiveError, match="bare kernels"):
        mlfc.load(tmp_path / "m.tar")
    with pytest.raises(mlfc.ArchiveError, match="export it by itself"):
        mlfc.export([library, mlfc.build(net.model(), name="other")], tmp_path / "two.tar")
