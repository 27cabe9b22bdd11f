"""Compiles the digits model to an archive, loads that, and classifies held-out handwriting."""

import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import mlfc

FOLDER = Path(__file__).parent
SHADES = " .:*#"
SHOWN = 4


def draw(images: NDArray[np.float32], captions: list[str]) -> str:
    """The 8x8 images side by side, each above its caption."""
    shades = np.rint(images[:, 0] * (len(SHADES) - 1)).astype(int)
    rows = [["".join(SHADES[s] * 2 for s in image[y]) for image in shades] for y in range(8)]
    return "\n".join("".join(cell.center(20) for cell in row).rstrip() for row in [*rows, captions])


def main(archive: Path) -> None:
    start = time.perf_counter()
    library = mlfc.build(FOLDER / "digits.onnx", target="llvm")
    seconds = time.perf_counter() - start
    archive.parent.mkdir(parents=True, exist_ok=True)
    library.export(archive)
    print(f"Compiled digits.onnx in {seconds:.1f} s to {archive}\n")

    model = mlfc.load(archive)
    with np.load(FOLDER / "samples.npz") as samples:
        images, labels = samples["images"], samples["labels"]
    scores = np.concatenate([model.run({"image": one[None]})["probabilities"] for one in images])
    print(draw(images[:SHOWN], [f"{row.argmax()} ({row.max():.0%})" for row in scores[:SHOWN]]))

    module = library.module
    correct = np.count_nonzero(scores.argmax(axis=1) == labels)
    io_bytes = sum(tensor.nbytes for tensor in (*module.inputs, *module.outputs))
    print(f"\nAccuracy          {correct} of {len(labels)} held-out digits")
    print(f"Weights           {module.constants_bytes:,} bytes")
    print(f"Workspace         {module.workspace_bytes:,} bytes")
    print(f"Input and output  {io_bytes:,} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/digits.tar"))
