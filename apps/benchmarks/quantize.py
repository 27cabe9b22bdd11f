"""Prints what each mode of `mlfc.quantize` does to a sentence encoder's size, results and speed."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import mlfc

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The weather is lovely today.",
    "Bring an umbrella, since it may rain after lunch.",
    "He drove to the stadium.",
    "A compiler turns source code into machine code, and a linker joins the pieces.",
    "How do I reset my password?",
    "Quarterly revenue rose 4% as demand for chips recovered.",
    "Cats sleep for most of the day",
    "Paris is the capital of France.",
    "ok",
    "The patient was given 20 mg of atorvastatin daily.",
]
MODES = [("static", 8), ("dynamic", 8), ("weights", 8), ("dynamic", 4), ("weights", 4)]
ROUNDS = 3

Arrays = dict[str, NDArray[np.int64]]


def tokens() -> Arrays:
    """The sentences, each padded to 128 tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encodings = [tokenizer.encode(x) for x in SENTENCES]
    ids = np.array([x.ids for x in encodings])
    mask = np.array([x.attention_mask for x in encodings])
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def embed(model: mlfc.Model, data: Arrays) -> tuple[NDArray[np.float32], float]:
    """The sentences' unit embeddings, and the median time of a run."""
    rows, times = [], []
    for at, mask in enumerate(data["attention_mask"]):
        start = time.perf_counter()
        (states,) = model.run({name: x[at : at + 1] for name, x in data.items()}).values()
        times.append(time.perf_counter() - start)
        rows.append(mask @ states[0])
    return rows / np.linalg.norm(rows, axis=1, keepdims=True), statistics.median(times)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    path, data = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")), tokens()
    shapes = {name: x[:1].shape for name, x in data.items()}
    exact = mlfc.load(mlfc.build(path, shapes=shapes, threads=1))
    print("| Mode | Bits | Size | Least cosine | Mean cosine | Speed |\n|---|--:|--:|--:|--:|--:|")
    for mode, bits in MODES:
        result = mlfc.quantize(path, calibration=data, mode=mode, bits=bits)
        model = mlfc.load(mlfc.build(result.model, shapes=shapes, threads=1))
        rounds = [(*embed(exact, data), *embed(model, data)) for _ in range(ROUNDS)]
        expected, before, actual, after = zip(*rounds, strict=True)
        cosines = (expected[0] * actual[0]).sum(axis=1)
        print(
            f"| {mode} | {bits} | {len(result.model) / result.float_bytes:.2f}x "
            f"| {cosines.min():.3f} | {cosines.mean():.3f} | {min(before) / min(after):.2f}x |"
        )


if __name__ == "__main__":
    main()
