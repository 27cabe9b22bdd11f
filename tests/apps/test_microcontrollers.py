"""The microcontroller benchmark counts what it says it does."""

import math

import pytest
from onnx import shape_inference

from apps.benchmarks.microcontrollers import MACS, NETWORKS, PEERS, float_model, main
from tests.external import tool


@pytest.mark.parametrize("name", NETWORKS)
def test_multiply_accumulates_follow_from_the_shapes_that_onnx_infers(name):
    model, macs = float_model(NETWORKS[name])
    graph = shape_inference.infer_shapes(model, strict_mode=True).graph
    sizes = {
        x.name: math.prod(dim.dim_value for dim in x.type.tensor_type.shape.dim)
        for x in (*graph.value_info, *graph.output)
    }
    taps = {x.name: math.prod(x.dims[1:]) for x in graph.initializer}
    assert macs == sum(sizes[x.output[0]] * taps[x.input[1]] for x in graph.node if x.input[1:])


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["tiny", "micro"])
@pytest.mark.sampled(1)
def test_the_tables(shared, folder, capsys):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm")
    main([str(shared / folder), "--only", "ad", "dilated-1d", "--types"])
    lines = capsys.readouterr().out.replace(",", "").splitlines()
    rows = [line.replace("|", " ").split() for line in lines if line.startswith("|")]
    cells = {(row[0], row[1]): row[2:] for row in rows}
    for board, peer in zip(("cortex-m4", "cortex-m55"), PEERS["ad"].instructions, strict=True):
        count, ratio, *_ = cells[board, "ad"]
        assert ratio == f"{peer / int(count):.2f}x"
        macs, count, each, *_ = cells[board, "dilated-1d"]
        assert each == f"{int(count) / int(macs):.2f}"


@pytest.mark.slow
def test_clang_and_the_cost_of_a_multiply_accumulate(shared, capsys):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm"), tool("clang")
    main([str(shared / "tiny"), "--only", "ad", "--boards", "cortex-m4", "--compiler", "clang"])
    out = capsys.readouterr().out.replace(",", "").replace("|", " ")
    whole, *rows = (x.split() for x in out.splitlines() if x.strip().startswith("cortex-m4"))
    _, _, instructions, *_, cycles, _, over_gcc = whole
    assert [x[-1] for x in rows[:2]] == [
        f"{int(x) / MACS['ad']:.2f}" for x in (instructions, cycles)
    ]
    assert len(rows) == 4 and f"clang takes {over_gcc} gcc's" in out


def test_a_folder_without_the_models_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path)])
    assert "has no kws.tflite" in capsys.readouterr().err
