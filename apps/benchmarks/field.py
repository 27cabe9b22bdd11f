"""Writes recurrent layers and tree ensembles as ONNX files, in the form of `zoo.py`.

    pip install -r zoo-requirements.txt    # in an environment of its own
    python field.py DIR [NAME ...]

It prints the names. Everything is seeded, and the trees are fitted to synthetic data.
"""

import json
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import torch
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import datasets, ensemble

Ranges = dict[str, list[int]]


def save(path: Path, x: np.ndarray, dims: Ranges | None = None) -> None:
    if dims:
        path.with_suffix(".json").write_text(json.dumps({"dims": dims}))
    np.savez(path.with_suffix(".npz"), input=x)


class Tagger(torch.nn.Module):
    """Recurrent layers, and a dense one on the output of each step."""

    def __init__(self, layers: torch.nn.RNNBase) -> None:
        super().__init__()
        self.layers = layers
        self.head = torch.nn.Linear(layers.hidden_size * (1 + layers.bidirectional), 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(x)[0])


def recurrent(
    kind: type[torch.nn.RNNBase],
    shape: tuple[int, int, int],
    units: int,
    path: Path,
    *,
    bidirectional: bool = False,
    max_steps: int | None = None,
) -> None:
    """Two layers, on an input with the axes (batch, time, feature)."""
    torch.manual_seed(0)
    model = Tagger(kind(shape[2], units, 2, batch_first=True, bidirectional=bidirectional))
    x = torch.randn(shape)
    torch.onnx.export(
        model.eval(),
        (x,),
        path,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes=max_steps and {"input": {1: "steps"}, "output": {1: "steps"}},
        dynamo=False,
    )
    save(path, x.numpy(), max_steps and {"steps": [1, max_steps]})


@cache
def fitted(name: str) -> tuple[onnx.ModelProto, np.ndarray]:
    """The model with an open batch, and 1,000 rows that it has not seen."""
    estimator, features, classes, missing = ENSEMBLES[name]
    size = {"n_samples": 11_000, "n_features": features, "n_informative": features // 2}
    if classes:
        x, y = datasets.make_classification(**size, n_classes=classes, random_state=0)
    else:
        x, y = datasets.make_regression(**size, noise=10, random_state=0)
    x = x.astype(np.float32)
    x[np.random.default_rng(0).random(x.shape) < missing] = np.nan
    estimator.set_params(random_state=0).fit(x[1000:], y[1000:])
    types = [("input", FloatTensorType([None, features]))]
    if isinstance(estimator, xgboost.XGBModel):
        model = onnxmltools.convert_xgboost(estimator, initial_types=types)
    elif isinstance(estimator, lightgbm.LGBMModel):
        model = onnxmltools.convert_lightgbm(estimator, initial_types=types, zipmap=False)
    else:
        types = [("input", skl2onnx.common.data_types.FloatTensorType([None, features]))]
        options = {"zipmap": False} if classes else None
        model = skl2onnx.convert_sklearn(estimator, initial_types=types, options=options)
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "rows"
    return model, x[:1000]


def trees(name: str, rows: int, path: Path) -> None:
    model, x = fitted(name)
    onnx.save(model, path)
    save(path, x[:rows], {"rows": [1, 1000]})


ENSEMBLES = {
    "forest_deep": (ensemble.RandomForestClassifier(100), 30, 3, 0),
    "forest_shallow": (
        ensemble.RandomForestRegressor(100, max_depth=8, max_features=0.3),
        20,
        0,
        0,
    ),
    "boosting": (ensemble.GradientBoostingRegressor(n_estimators=200, max_features=0.3), 20, 0, 0),
    "xgboost": (xgboost.XGBClassifier(n_estimators=300, max_depth=6), 50, 2, 0.1),
    "lightgbm": (lightgbm.LGBMClassifier(n_estimators=100, verbose=-1), 40, 5, 0.1),
}
"""Each with its features, its classes or else zero, and the share of values that are missing."""

LSTM, GRU = torch.nn.LSTM, torch.nn.GRU
MODELS: dict[str, Callable[[Path], None]] = {
    "lstm": partial(recurrent, LSTM, (1, 100, 128), 512),
    "gru": partial(recurrent, GRU, (1, 100, 128), 384),
    "lstm_bidirectional": partial(recurrent, LSTM, (1, 80, 96), 128, bidirectional=True),
    "lstm_open": partial(recurrent, LSTM, (1, 60, 80), 256, max_steps=500),
    "gru_batch": partial(recurrent, GRU, (16, 50, 64), 256),
    **{f"{name}_{rows}": partial(trees, name, rows) for name in ENSEMBLES for rows in (1, 1000)},
}


def write(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or MODELS:
        path = folder / f"{name}.onnx"
        if not path.with_suffix(".npz").exists():
            MODELS[name](path)
        print(name)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if unknown := [name for name in sys.argv[2:] if name not in MODELS]:
        sys.exit(f"There is no model {unknown[0]!r}. Choose from {', '.join(MODELS)}.")
    warnings.simplefilter("ignore")
    write(Path(sys.argv[1]), sys.argv[2:])
