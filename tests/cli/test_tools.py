"""`mlfc quantize`, `inspect` and `verify`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import mlfc
from tests.models import Net, normal


@pytest.fixture
def model(cli):
    net = Net()
    x = net.MatMul(net.input(normal(1, 16), "x"), normal(16, 16), name="first")
    x = net.Tanh(x, name="squash\x1b[2J")
    net.Relu(net.MatMul(x, normal(16, 4), name="second"), name="last")
    onnx.save(net.model(), "m.onnx")


def test_quantize_then_verify(cli, model):
    np.save("données 1.npy", normal(20, 16).astype(float))
    result = cli("quantize m.onnx --calibration 'données 1.npy' -o q.onnx")
    assert f"q.onnx: {Path('q.onnx').stat().st_size:,} bytes" in result.out
    assert "worst layers" in result.out and "\x1b" not in result.out and not result.err
    assert "agrees" in cli("verify q.onnx").out
    cli("quantize m.onnx --calibration x.npy -o q.onnx --skip-conv-layers first", status=2)


def test_quantize_within_a_bound(cli, model):
    np.save("x.npy", normal(40, 16))
    np.save("labels.npy", np.arange(40) % 4)
    result = cli(
        "quantize m.onnx --calibration x.npy --labels labels.npy --max-error .01 -o q.onnx"
    )
    assert "accuracy: " in result.out and "more flash" in result.out and "trial 1: " in result.err
    cli(
        "quantize m.onnx --mode weights --evaluation x.npy --labels labels.npy -o labels.npy",
        status=1,
    )


def test_quantize_writes_no_ruined_model(cli, model):
    np.save("loud.npy", normal(40, 16) * 1000)
    np.save("x.npy", normal(40, 16, seed=1))
    result = cli("quantize m.onnx --calibration loud.npy --evaluation x.npy -o q.onnx", status=1)
    assert result.err.count("ruins") == 1 and not Path("q.onnx").exists()


def test_without_onnxruntime(cli, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "mlfc[onnxruntime]" in cli("verify m.onnx", status=1).err


@pytest.mark.parametrize("only_when_fused", [False, True])
def test_verify_names_the_first_wrong_node(cli, model, monkeypatch, only_when_fused):
    build = mlfc.build

    def miscompile(source, **options):
        wrong = onnx.load_from_string(source.SerializeToString())
        if not only_when_fused or len(wrong.graph.output) == 1:
            wrong.graph.node[1].op_type = "Sigmoid"
        return build(wrong, **options)

    monkeypatch.setitem(vars(mlfc), "build", miscompile)
    result = cli("verify m.onnx", status=1)
    assert "DIFFERS" in result.out and "first at the Tanh node 'squash" in result.err


def test_verify_takes_the_flags_of_compile(cli):
    net = Net()
    x = net.input(normal(2, 5), "x", ("n", "m"))
    net.Log(net.ReduceSum(x, net.input(np.array([1]), "axes")))
    onnx.save(net.model(), "m.onnx", save_as_external_data=True, size_threshold=0)
    np.savez("c.npz", axes=[1])
    np.savez("in.npz", x=[[1.0, 2, 3], [-1, -2, -3], [0, 0, 0]])
    assert "agrees" in cli("verify m.onnx --dim n=1:4 --dim m=3 --constants c.npz -i in.npz").out


def test_inspect(cli, model):
    library = mlfc.build("m.onnx")
    library.export("m.tar.gz")
    text = cli("inspect m.tar.gz").out
    assert "x: float32 [1, 16], 64 bytes" in text and r"squash\x1b[2J" in text
    (report,) = json.loads(cli("inspect m.tar.gz --json").out)["modules"]
    assert report["workspace_bytes"] == library.module.workspace_bytes
    assert (report["outputs"][0]["shape"], report["problem"]) == ([1, 4], None)
    nodes = {node for kernel in report["kernels"] for node in kernel["nodes"]}
    assert nodes == {"first", "squash\x1b[2J", "second", "last"}


def test_the_page_shows_the_plan_and_keeps_names_as_text(cli):
    net = Net()
    x = net.MatMul(net.input(normal(3, 16), "<b>x"), normal(16, 32), name="</title><script>")
    net.MatMul(net.MatMul(x, normal(32, 8)), normal(8, 2))
    mlfc.build(net.model(), target="c").export("m.tar")
    (report,) = json.loads(cli("inspect m.tar --json --html m.html").out)["modules"]
    products = [3 * 16 * 32, 3 * 32 * 8, 3 * 8 * 2]
    assert [x["calls"] for x in report["kernels"]] == [[0], [1], [2]]
    assert [x["operations"] for x in report["kernels"]] == pytest.approx(products, rel=0.15)
    buffers = report["buffers"]
    assert {(3 * 32 * 4, 0, 1), (3 * 8 * 4, 1, 2)} <= {
        (x["size"], x["first"], x["last"]) for x in buffers
    }
    assert max(x["offset"] + x["size"] for x in buffers) <= report["workspace_bytes"]
    page = Path("m.html").read_text()
    assert page.count('class="buffer"') == len(buffers) and "at call 1" in page
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;" in page


def test_a_profile_reaches_the_terminal_and_the_page(cli, model):
    cli("compile m.onnx -o m.tar --threads 2")
    titles, *rows, summary = cli(
        "run m.tar --profile --save-profile p.json --threads 2"
    ).out.splitlines()
    assert titles.split()[:4] == ["ms", "share", "of", "peak"] and "on 2 threads" in summary
    assert sum(float(row.split()[1].rstrip("%")) for row in rows) == pytest.approx(100, abs=0.5)
    (report,) = json.loads(cli("inspect m.tar --profile p.json --json --html m.html").out)[
        "modules"
    ]
    times, page = report["profile"]["kernels"], Path("m.html").read_text()
    assert list(times) == [kernel["name"] for kernel in report["kernels"]]
    assert page.count("<meter") == len(rows) and summary in page
    assert all(f">{x['milliseconds']:.4f}" in page for x in times.values())
    assert summary in cli("inspect m.tar --profile p.json").out

    cli("compile m.onnx -o other.tar --module-name other")
    assert "take a new one" in cli("inspect other.tar --profile p.json", status=1).err
    assert "is not a profile" in cli("inspect m.tar --profile m.onnx", status=1).err
    assert "drop --save" in cli("run m.tar --board rv32 --save-profile p.json", status=1).err


def test_inspect_needs_no_onnx_and_no_working_code(cli, model):
    mlfc.build("m.onnx", target="llvm -mtriple=aarch64-linux-gnu").export("arm.tar")
    code = "import sys, mlfc.cli; sys.modules['onnx'] = mlfc.Model.__init__ = None; mlfc.cli.main()"
    assert b"aarch64" in subprocess.check_output([sys.executable, "-c", code, "inspect", "arm.tar"])


@pytest.mark.parametrize("version", [5, 6, 7])
def test_inspect_reads_the_archives_of_tvm(cli, shared, version):
    text = (shared / f"mlf-samples/metadata-v{version}.json").read_text()
    Path("metadata.json").write_text(text)
    document = json.loads(text)
    (entry,) = document.get("modules", {"": document}).values()
    functions = entry["memory"]["functions"]
    result = cli("inspect . --html m.html")
    assert f"{functions['main'][0]['workspace_size_bytes']:,} bytes of workspace" in result.out
    assert all(x["function_name"] in result.out for x in functions["operator_functions"])
    assert "not written by mlfc" in result.err


def test_inspect_does_not_count_inputs_and_outputs_twice(cli, model):
    cli("compile m.onnx -o apart.tar --target c")
    cli("compile m.onnx -o pooled.tar --target c --io-in-workspace")
    assert "inputs and outputs take 80" in cli("inspect apart.tar").out
    assert "holds the inputs and outputs too" in cli("inspect pooled.tar").out
    assert json.loads(cli("inspect pooled.tar --json").out)["modules"][0]["io_in_workspace"]


def test_every_command_reads_a_target_from_a_file(cli, model):
    Path("target.json").write_text('{"kind": "llvm"}')
    assert "agrees" in cli("verify m.onnx --target target.json").out
    assert "calls" in cli("tune m.onnx --tasks list --target target.json").out


def test_the_device_flag_of_tvmc_must_suit_the_archive(cli, model):
    cli("compile m.onnx -o cpu.tar")
    cli("run cpu.tar --device cpu")
    assert "is for cpu" in cli("run cpu.tar --device cuda", status=1).err
    cli("compile m.onnx -o gpu.tar --target opencl")
    assert "is for opencl" in cli("run gpu.tar --device cpu", status=1).err


def test_an_unknown_workspace_is_refused(cli, model):
    assert "'static' or 'caller'" in cli("compile m.onnx --workspace heap", status=1).err
