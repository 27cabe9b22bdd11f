"""How `mlfc compile` turns flags, tvmc's included, into the arguments of `mlfc.build`."""

from pathlib import Path

import numpy as np
import pytest

import mlfc
from mlfc.cli.shapes import parse_dims, parse_shapes
from mlfc.mlf import read_archive
from mlfc.target import parse_target
from tests.mlf.modules import module


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """Stands in for the compiler, and records its arguments."""
    arguments = {}

    def build(model, **options):
        arguments.update(options, model=model, target=str(parse_target(options["target"])))
        if dump := options["dump"]:
            dump("tir", "lowered", lambda: "one")
            dump("tir", "simplified", lambda: "two")
            dump("asm", "unwanted", lambda: pytest.fail("printed code that nobody asked for"))
        return mlfc.Library(module())

    monkeypatch.setitem(vars(mlfc), "build", build)
    return arguments


def test_every_flag_reaches_build(cli, built):
    np.savez("fixed.npz", axes=[1])
    result = cli(
        "compile m.onnx -o out.tar --target 'c -mcpu=cortex-m4' --executor graph --threads 3 "
        "--input-shapes x:[1,3] --dim n=2 --module-name kws --constants fixed.npz "
        "--interface packed --workspace caller --io-in-workspace --rounding tflite-micro"
        " --precision float16 --state past.*=present.* --workspace-pools fast:16K,slow "
        "--max-ram 32K --tuning-records r.jsonl --bounds y:[9] --output-names tvm --link-params"
    )
    assert built.pop("constants")["axes"].tolist() == [1]
    assert built == {
        "model": Path("m.onnx"),
        "target": "c -keys=cpu -mcpu=cortex-m4",
        "executor": "graph",
        "threads": 3,
        "shapes": {"x": (1, 3)},
        "dims": {"n": 2},
        "name": "kws",
        "interface": "packed",
        "workspace": "caller",
        "io_in_workspace": True,
        "rounding": "tflite-micro",
        "max_ram": 32768,
        "pools": {"fast": 16384, "slow": None},
        "output_names": "tvm",
        "link_params": True,
        "bounds": {"y": (9,)},
        "precision": "float16",
        "state": {"past.*": "present.*"},
        "records": Path("r.jsonl"),
        "dump": None,
    }
    assert result.out.startswith("out.tar: 1,000 bytes of constants") and not result.err
    assert read_archive("out.tar") == [module()]


def test_shape_syntax():
    assert parse_shapes(["input:0:[1, 3],/a b/c[0]: [2,] s:[]", "z:[0]"]) == {
        "input:0": (1, 3),
        "/a b/c[0]": (2,),
        "s": (),
        "z": (0,),
    }
    assert parse_dims(["a=b=1", "sequence=1:512"]) == {"a=b": 1, "sequence": range(1, 513)}


def test_dumps_lie_beside_the_archive(cli):
    Path("module.tar.tir").write_text("stale")
    assert cli("compile m.onnx --dump-code tir,c").err == "note: this build has no c code to dump\n"
    assert Path("module.tar.tir").read_text() == "// lowered\none\n\n// simplified\ntwo\n\n"


def test_a_typical_tvmc_line(cli, built):
    result = cli(
        "compile --target-c-mcpu cortex-m7 m.onnx --target=cmsis-nn,c --runtime=crt --executor=aot "
        "--executor-aot-interface-api=c --executor-aot-unpacked-api=1 --output-format=mlf "
        "--pass-config tir.disable_vectorize=1 --target-cmsis-nn-mcpu=cortex-m7 -O3 -o m.tar"
    )
    assert (built["model"], built["target"]) == (Path("m.onnx"), "c -keys=cpu -mcpu=cortex-m7")
    notes = result.err.splitlines()
    assert len(notes) == 5 and all(note.startswith("note: ") for note in notes)
    assert "note: --pass-config tir.disable_vectorize=1 has no effect in mlfc" in notes


@pytest.mark.parametrize(
    ("flags", "argument", "value"),
    [
        ("--executor-aot-interface-api packed", "interface", "packed"),
        ("--pass-config tir.usmp.use_workspace_io=true", "io_in_workspace", True),
        ("--pass-config tir.usmp.use_workspace_io=0", "io_in_workspace", False),
        ("--runtime-crt-system-lib 1", "interface", "packed"),
        ("--runtime-crt-system-lib 0", "interface", None),
        ("--runtime-crt-system-lib 1 --executor-aot-interface-api c", "interface", "c"),
        ("--runtime-crt-system-lib 1 --interface c", "interface", "c"),
        ("--runtime-crt-system-lib 1 --executor graph", "interface", None),
        ("--runtime-crt-system-lib 1 --target opencl,llvm", "interface", None),
        ("--pass-config tir.usmp.enable=False", "workspace", "allocated"),
        ("--pass-config tir.usmp.enable=1", "workspace", None),
        ("--pass-config tir.usmp.enable=0 --executor graph", "workspace", None),
        ("--pass-config tir.usmp.enable=0 --workspace-pools sram", "workspace", "caller"),
        ("--executor graph --executor-graph-link-params 1", "link_params", True),
        ("--executor graph --executor-graph-link-params 0", "link_params", False),
        (
            "--target cmsis-nn,c --target-cmsis-nn-mattr +nomve --target-cmsis-nn-mcpu cortex-m55",
            "target",
            "c -keys=cpu -mcpu=cortex-m55+nomve",
        ),
        (
            "--target 'cmsis-nn -mcpu=cortex-m7, c' --executor-aot-workspace-byte-alignment 4",
            "target",
            "c -keys=cpu -mcpu=cortex-m7 -workspace-byte-alignment=4",
        ),
        (
            "--target opencl,llvm --target-llvm-mcpu haswell --target-opencl-max_num_threads 64",
            "target",
            "opencl -keys=opencl,gpu -max_num_threads=64",
        ),
        ("--workspace-pools sram --workspace-pools-targets sram:c", "workspace", "caller"),
        (
            "--workspace-pools=a,b,c --workspace-pools-size-hint-bytes=b:8 "
            "--workspace-pools-size-hint-bytes a:400 --workspace-pools-targets=a:c",
            "pools",
            {"a": 400, "b": 8, "c": None},
        ),
        ("--pass-config tir.usmp.enable=0 --workspace-pools a:1K", "workspace", None),
        ("--desired-layout NHWC:HWIO NCHW -v", "model", Path("m.onnx")),
        ("--target target.json", "target", "c -keys=cpu -model=esp32"),
        (
            "--target c --executor-aot-workspace-byte-alignment 4",
            "target",
            "c -keys=cpu -workspace-byte-alignment=4",
        ),
        (
            "--target-llvm-mattr -avx2 --target-llvm-mcpu haswell",
            "target",
            str(parse_target("llvm -mcpu=haswell -mattr=-avx2")),
        ),
    ],
)
def test_tvmc_flags_with_a_meaning(cli, built, flags, argument, value):
    Path("target.json").write_text('{"kind": "c", "model": "esp32"}')
    cli(f"compile {flags} m.onnx")
    assert built.get(argument) == value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-O3 -f vm", "choose mlf, so or wheel"),
        ("--model-format keras", "ONNX and TFLite only"),
        ("--mixed-precision", "own types"),
        ("--executor-aot-link-params 0", "--executor graph"),
        ("--workspace-pools a,b --workspace-pools-size-hint-bytes c:8", "size of a pool"),
        ("--executor-aot-constant-byte-alignment 128", "64 bytes"),
        ("--target-c-mcpu cortex-m4", "does not apply to the target llvm"),
        ("--target metal", "no target kind"),
        ("--constants absent.npz", "check the path"),
        ("-o absent/m.tar", "no folder absent"),
        ("-o .", "is a folder"),
        ("-o ./m.onnx", "this command reads it"),
    ],
)
def test_an_error_is_one_line(cli, flags, message):
    result = cli(f"compile m.onnx {flags}", status=1)
    (line,) = result.err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not result.out and not list(Path().iterdir())


@pytest.mark.parametrize(
    "flags",
    [
        "--input-shapes x:1,n",
        "--input-shapes x:[1,?]",
        "--input-shapes x:[-1]",
        "--input-shapes 'x:[1] x:[2]'",
        "--input-shapes 'x:[1] y'",
        "--dim batch",
        "--dim n=5:0",
        "--dump-code ptx",
        "--threads 0",
        "--runtime",
        "--no-such-flag",
    ],
)
def test_wrong_usage_names_the_flag(cli, built, flags):
    assert flags.split()[0] in cli(f"compile m.onnx {flags}", status=2).err
    assert not built
