"""Prints the emulated instructions, RAM and flash of int8 models on Cortex-M4 and Cortex-M55."""

import argparse
import logging
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import mlfc
from apps.benchmarks.report import table
from mlfc.boards import BoardRun, run_on_board
from mlfc.boards.board import find_board

BOARDS = ("cortex-m4", "cortex-m55")


@dataclass(frozen=True)
class Peer:
    """What TFLite Micro with CMSIS-NN takes. RAM and flash were measured on the M4 alone."""

    instructions: tuple[int, int]
    """On each of `BOARDS`."""
    ram: int
    flash: int


PEERS = {
    "kws": Peer((7_225_877, 1_696_646), 24_280, 107_428),
    "resnet8": Peer((28_507_015, 4_422_354), 56_456, 149_760),
    "vww": Peer((22_609_009, 6_034_851), 102_168, 386_780),
    "ad": Peer((573_209, 63_306), 3_648, 305_164),
}
PEER_CREDIT = """\
The peer is TFLite Micro (90b983c2) with CMSIS-NN (4ab83cc3), measured elsewhere under QEMU 7.2 and
not by this command. It is the best of several builds: gcc 12.2 -O2 with assembly requantisation on
the M4, and clang 19 -Ofast on the M55. Each ratio is the peer's figure over mlfc's."""


@dataclass(frozen=True)
class Conv:
    """Padded to keep its size at stride 1, and followed by a Relu."""

    channels: int | None
    """None makes it depthwise."""
    size: int
    stride: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class Network:
    """Convolutions, a global average and a dense layer, with seeded weights."""

    shape: tuple[int, ...]
    layers: tuple[Conv, ...]
    classes: int


NETWORKS = {
    "odd-channels": Network(
        (1, 3, 32, 32),
        (Conv(13, 3), Conv(19, 3, stride=2), Conv(27, 1), Conv(35, 3, stride=2), Conv(41, 1)),
        classes=7,
    ),
    "depthwise-5x5": Network(
        (1, 3, 48, 48),
        (
            Conv(16, 3, stride=2),
            *(Conv(None, 5), Conv(24, 1)),
            *(Conv(None, 5, stride=2), Conv(48, 1)),
            *(Conv(None, 5), Conv(64, 1)),
        ),
        classes=10,
    ),
    "dilated-1d": Network(
        (1, 6, 128),
        (Conv(24, 5), *(Conv(24, 3, dilation=2**n) for n in (1, 2, 3)), Conv(32, 3, dilation=16)),
        classes=6,
    ),
}


def float_model(network: Network) -> tuple[onnx.ModelProto, int]:
    """With its multiply-accumulates, counted as is usual: taps on the padding are included."""
    rng = np.random.default_rng(0)
    nodes, weights = [], []

    def add(op: str, shape: Sequence[int] = (), **attributes: object) -> None:
        name = f"{op}{len(nodes)}"
        inputs = [nodes[-1].output[0] if nodes else "input"]
        if shape:
            weight = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
            for role, array in ("weight", weight), ("bias", rng.normal(0, 0.1, shape[0])):
                weights.append(numpy_helper.from_array(np.float32(array), f"{name}.{role}"))
                inputs.append(weights[-1].name)
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))

    _, channels, *extents = network.shape
    rank, macs = len(extents), 0
    for layer in network.layers:
        group = 1 if layer.channels else channels
        shape = (layer.channels or channels, channels // group, *[layer.size] * rank)
        add(
            "Conv",
            shape,
            group=group,
            strides=[layer.stride] * rank,
            dilations=[layer.dilation] * rank,
            pads=[layer.dilation * (layer.size // 2)] * 2 * rank,
        )
        add("Relu")
        channels, extents = shape[0], [-(-extent // layer.stride) for extent in extents]
        macs += int(np.prod([*shape, *extents]))
    add("GlobalAveragePool")
    add("Flatten")
    add("Gemm", (network.classes, channels), transB=1)

    source = helper.make_tensor_value_info("input", TensorProto.FLOAT, network.shape)
    result = helper.make_tensor_value_info(nodes[-1].name, TensorProto.FLOAT, (1, network.classes))
    graph = helper.make_graph(nodes, "network", [source], [result], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model, macs + network.classes * channels


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, samples: np.ndarray) -> None:
        self._feeds = ({"input": sample} for sample in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantized(model: onnx.ModelProto, samples: np.ndarray) -> onnx.ModelProto:
    """By onnxruntime: int8 in QDQ form, per channel, with float inputs and outputs."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantization.quantize_static(model, path, Calibration(samples), per_channel=True)
        return onnx.load(path)


def measure(model: Path | onnx.ModelProto, sample: np.ndarray, board: str) -> BoardRun:
    """A figure counts only if the board computes what the host does."""
    library = mlfc.build(model, target=find_board(board).target, io_in_workspace=True)
    inputs = {library.module.inputs[0].name: sample}
    run = run_on_board(library.module, board, inputs)
    for name, expected in mlfc.load(mlfc.build(model)).run(inputs).items():
        if not np.array_equal(run.outputs[name], expected):
            sys.exit(f"error: {board} and the host differ on the output {name!r}")
    return run


def tiny_report(folder: Path, names: Sequence[str]) -> Iterator[str]:
    rows = [["board", "model", "instructions", "ratio", "RAM", "ratio", "flash", "ratio"]]
    means = []
    for column, board in enumerate(BOARDS):
        ratios = []
        for name in names:
            sample = np.load(folder / f"{name}_int8.npz")["input"][:1]
            run, peer = measure(folder / f"{name}_int8.onnx", sample, board), PEERS[name]
            ratios.append(peer.instructions[column] / run.instructions)
            row = [board, name, f"{run.instructions:,}", f"{ratios[-1]:.2f}x"]
            for ours, theirs in (run.ram.total, peer.ram), (run.flash, peer.flash):
                row += [f"{ours:,}", f"{theirs / ours:.2f}x" if board == "cortex-m4" else ""]
            rows.append(row)
        means.append(f"{statistics.geometric_mean(ratios):.2f}x on {board}")
    yield from table(rows)
    yield from ("", f"Instructions, geometric mean: {', '.join(means)}.", "", PEER_CREDIT, "")


def network_report(names: Sequence[str]) -> Iterator[str]:
    rows = [["board", "network", "MACs", "instructions", "per MAC", "RAM", "flash"]]
    for name in names:
        network = NETWORKS[name]
        samples = np.random.default_rng(1).standard_normal((8, *network.shape), np.float32)
        model, macs = float_model(network)
        model = quantized(model, samples)
        for board in BOARDS:
            run = measure(model, samples[0], board)
            counts = f"{macs:,}", f"{run.instructions:,}", f"{run.instructions / macs:.2f}"
            rows.append([board, name, *counts, f"{run.ram.total:,}", f"{run.flash:,}"])
    yield from table(rows)
    yield from ("", "A MAC is a multiply-accumulate.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m apps.benchmarks.microcontrollers", description=__doc__
    )
    known = [*PEERS, *NETWORKS]
    add = parser.add_argument
    add("folder", type=Path, help="holds MLPerf Tiny's NAME_int8.onnx, and inputs in NAME_int8.npz")
    add("--only", nargs="+", choices=known, default=known, help="the models to measure")
    options = parser.parse_args(arguments)
    tiny = [name for name in PEERS if name in options.only]
    networks = [name for name in NETWORKS if name in options.only]
    for name in (f"{name}_int8.{kind}" for name in tiny for kind in ("onnx", "npz")):
        if not (options.folder / name).is_file():
            parser.error(f"{options.folder} has no {name}")

    print("Emulated instruction counts, not cycles, with gcc -O2 and io_in_workspace. Sizes are")
    print("bytes. RAM is the workspace with inputs and outputs, static data and the stack.\n")
    try:
        if tiny:
            print(*tiny_report(options.folder, tiny), sep="\n", flush=True)
        if networks:
            print(*network_report(networks), sep="\n")
    except mlfc.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    # mlfc's notes and the quantiser's advice would repeat for every build.
    logging.disable(logging.WARNING)
    main()
