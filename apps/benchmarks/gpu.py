"""Prints mlfc's latency and error on a GPU beside PyTorch's, in float32.

Its CUDA path has not yet run on hardware. Weights are seeded, since speed does not depend on them.
On CUDA, inputs and outputs stay on the device, and each run is waited for. With an OpenCL target
mlfc's time includes the copies, and PyTorch runs on the CPU, only to check the results.
"""

import argparse
import gc
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers as hf

import mlfc
from apps.benchmarks import zoo
from apps.benchmarks.engines import median_ms
from mlfc.runtime.gpu import cuda

TOLERANCE = 1e-3
"""Of the error's norm, relative to the result's."""
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "resnet18": lambda: zoo.untrained(hf.ResNetConfig(**zoo.RESNET18)),
    "resnet50": lambda: zoo.untrained(hf.ResNetConfig()),
    "mobilenetv2": lambda: zoo.untrained(hf.MobileNetV2Config(tf_padding=False)),
    "minilm": lambda: hf.BertModel(hf.BertConfig(**MINILM), add_pooling_layer=False),
}


def pytorch_ms(model: torch.nn.Module, x: torch.Tensor, seconds: float) -> list[float]:
    """Eagerly, and then replaying a CUDA graph."""
    eager = median_ms(lambda: (model(x), torch.cuda.synchronize()), seconds)
    # PyTorch asks for a warm-up on a side stream, and nothing may free memory during a capture.
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for _ in range(3):
            model(x)
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        model(x)
    return [eager, median_ms(lambda: (graph.replay(), torch.cuda.synchronize()), seconds)]


def measure(name: str, batch: int, target: str, seconds: float) -> tuple[float, list[float]]:
    """mlfc's error, and the times of mlfc and, on CUDA, of PyTorch."""
    torch.manual_seed(0)
    network, is_text = MODELS[name](), name == "minilm"
    x = torch.randint(1000, 20000, (batch, 128)) if is_text else torch.randn(batch, 3, 224, 224)
    with tempfile.TemporaryDirectory() as folder:
        zoo.export(network, path := Path(folder, "model.onnx"), x)
        library = mlfc.build(path, target=target)
    network = zoo.FirstOutput(network).eval()
    with torch.no_grad():
        if target.startswith("cuda"):
            network, x = network.cuda(), x.cuda()
            expected, model = network(x), mlfc.load(library)
            actual = torch.empty(expected.shape, device="cuda")
            own = median_ms(lambda: model.run({"input": x}, outputs={"output": actual}), seconds)
            times = [own, *pytorch_ms(network, x, seconds)]
        else:
            expected, model, feeds = network(x), mlfc.load(library), {"input": x.numpy()}
            times = [median_ms(lambda: model.run(feeds), seconds)]
            actual = torch.from_numpy(model.run(feeds)["output"])
    return float((actual - expected).norm() / expected.norm()), times


def main() -> int:
    parser = argparse.ArgumentParser("python -m apps.benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["resnet50", "minilm"], help=", ".join(MODELS))
    add("--target", help="default: that of the first CUDA device")
    add("--batches", type=int, nargs="+", default=[1, 32])
    add("--seconds", type=float, default=2.0, help="time for which each engine is measured")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    target = options.target or cuda.devices()[0].target
    if target.startswith("cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; install a build of it that suits the driver")
    # TF32 is on by default for cuDNN, and keeps only 10 bits of each float32 fraction.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True

    print("| model | batch | error | mlfc, ms | PyTorch, ms | with CUDA graphs, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    correct = True
    for name in options.models:
        for batch in options.batches:
            error, times = measure(name, batch, target, options.seconds)
            cells = [*(f"{x:.2f}" for x in times), "-", "-"][:3]
            print(f"| {name} | {batch} | {error:.1e} | {' | '.join(cells)} |", flush=True)
            correct &= error < TOLERANCE
    return 0 if correct else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except mlfc.Error as error:
        sys.exit(str(error))
