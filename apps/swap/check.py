"""Runs two published packages on onnxruntime, and then with only the session class swapped.

Each run is a new process. The first of mlfc's compiles, unless the cache is warm, and the second
must not. The images are drawn here, and the embedder's model comes from Hugging Face.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

LINES = [
    "Invoice 20417 is due on 3 March",
    "The quick brown fox",
    "jumps over the lazy dog",
    "Total: 1,284.50 EUR",
    "Platform 9",
    "Keep this door closed at all times",
    "Serial number XK-4471-B",
    "Thank you",
]
PAGES = [(480, 640, 3), (720, 900, 8), (300, 800, 2), (1000, 760, 7), (600, 600, 1)]
"""The height, the width and the lines of each image."""
TOLERANCE = 1e-4

START = """
import sys, numpy, mlfc
session = mlfc.InferenceSession(sys.argv[1])
session.run(None, dict(numpy.load(sys.argv[2])))
assert not {"onnx", "onnxruntime", "mlfc.tir"} & set(sys.modules), "it compiled"
"""


def read_pages() -> dict[str, Any]:
    """RapidOCR runs three models: one finds the lines, one turns them, and one reads them."""
    import cv2
    from rapidocr_onnxruntime import RapidOCR

    ocr, found = RapidOCR(), []
    for height, width, count in PAGES:
        image = np.full((height, width, 3), 255, np.uint8)
        for n, line in enumerate(LINES[:count]):
            cv2.putText(image, line, (20, 70 + 80 * n), cv2.FONT_HERSHEY_SIMPLEX, 1, (0, 0, 0), 2)
        found += ocr(image)[0]
    return {"exact": [[box, text] for box, text, _ in found], "close": [x[2] for x in found]}


def embed_texts() -> dict[str, Any]:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    files = ["*.json", "onnx/model.onnx"]
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files)
    TextEmbedding.add_custom_model(
        "minilm",
        pooling=PoolingType.MEAN,
        normalization=True,
        sources=ModelSource(hf="Xenova/all-MiniLM-L6-v2"),
        dim=384,
        model_file="onnx/model.onnx",
    )
    embedder = TextEmbedding("minilm", specific_model_path=folder)
    batches = [LINES[:1], LINES[1:2], LINES, [" ".join(LINES * 3)], LINES * 5, LINES[3:6]]
    vectors = [x.tolist() for batch in batches for x in embedder.embed(batch)]
    return {"exact": [len(x) for x in vectors], "close": vectors}


PACKAGES = {"rapidocr": read_pages, "fastembed": embed_texts}


def answer(package: str, engine: str, folder: Path) -> None:
    """Prints the package's results, and saves the last feeds of each of its models."""
    import onnxruntime

    import mlfc

    base = mlfc.InferenceSession if engine == "mlfc" else onnxruntime.InferenceSession
    last = {}

    class Recording(base):
        def run(self, output_names, input_feed, run_options=None):
            last[str(self._model_path)] = input_feed
            return super().run(output_names, input_feed, run_options)

    onnxruntime.InferenceSession = Recording
    results = PACKAGES[package]()
    feeds = {model: str(folder / f"{package}-{n}.npz") for n, model in enumerate(last)}
    for model, path in feeds.items():
        np.savez(path, **last[model])
    print(json.dumps({**results, "feeds": feeds}))


def in_new_process(package: str, engine: str, folder: Path) -> tuple[dict[str, Any], int]:
    """The results, and how often it compiled."""
    command = [sys.executable, __file__, package, "--engine", engine, "--folder", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    sys.stderr.write(done.stderr)
    if done.returncode:
        raise SystemExit(f"{package} failed on {engine}")
    return json.loads(done.stdout.splitlines()[-1]), done.stderr.count("mlfc is compiling")


def compare(package: str, folder: Path) -> None:
    expected, _ = in_new_process(package, "onnxruntime", folder)
    for process in ("first", "second"):
        actual, builds = in_new_process(package, "mlfc", folder)
        if actual["exact"] != expected["exact"] or not expected["exact"]:
            raise SystemExit(f"{package} gives {actual['exact']}, and not {expected['exact']}")
        error = np.abs(np.subtract(actual["close"], expected["close"])).max()
        count = len(actual["exact"])
        print(f"{package}, {process} process: {builds} builds, {count} answers within {error:.1e}")
        if not error <= TOLERANCE or (builds and process == "second"):
            raise SystemExit(f"{package} should be within {TOLERANCE}, and compile only once")
    (folder / f"{package}.json").write_text(json.dumps(actual["feeds"]))


def time_starts(package: str, folder: Path) -> None:
    """From starting Python to the first result, by the quickest of three."""
    for model, feeds in json.loads((folder / f"{package}.json").read_text()).items():
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", START, model, feeds], check=True)
            seconds.append(time.perf_counter() - start)
        print(f"{package}, {Path(model).name}: a new process has a result in {min(seconds):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("packages", nargs="*", default=list(PACKAGES), help=f"among {', '.join(PACKAGES)}")
    add("--folder", type=Path, default="build/swap", help="for the feeds that starts are timed on")
    add("--starts-only", action="store_true", help="only time the starts, after a whole run")
    add("--engine", choices=["onnxruntime", "mlfc"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.packages) - set(PACKAGES):
        parser.error(f"there is no check for {min(unknown)}")
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    options.folder.mkdir(parents=True, exist_ok=True)
    for package in options.packages:
        if options.engine:
            answer(package, options.engine, options.folder)
            continue
        if not options.starts_only:
            compare(package, options.folder)
        time_starts(package, options.folder)


if __name__ == "__main__":
    main()
