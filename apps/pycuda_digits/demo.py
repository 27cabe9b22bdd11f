"""Classifies handwriting on PyCUDA's arrays, which mlfc reads and fills where they lie."""

from pathlib import Path

import numpy as np
from pycuda import autoinit, gpuarray

import mlfc

DIGITS = Path(__file__).parents[1] / "digits"


def main() -> None:
    # Importing autoinit made a context current, and the model loads into that one.
    major, minor = autoinit.device.compute_capability()
    model = mlfc.load(mlfc.build(DIGITS / "digits.onnx", target=f"cuda -arch=sm_{major}{minor}"))
    with np.load(DIGITS / "samples.npz") as samples:
        images, labels = samples["images"], samples["labels"]

    scores, correct = gpuarray.empty((1, 10), np.float32), 0
    for image, label in zip(images, labels, strict=True):
        model.run({"image": gpuarray.to_gpu(image[None])}, outputs={"probabilities": scores})
        correct += scores.get().argmax() == label
    print(f"{correct} of {len(labels)} held-out digits are right")


if __name__ == "__main__":
    main()
