"""`--labels`: the right class of each sample, and how many of those a model's runs chose."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from numpy.typing import NDArray
from typer import Option

from mlfc.cli.files import read_arrays
from mlfc.errors import InputError
from mlfc.mlf import TensorInfo
from mlfc.support.accuracy import Outputs, accuracy

Labels = Annotated[
    Path | None,
    Option("--labels", metavar="LABELS.npy", help="Each sample's class, to print the accuracy."),
]
"""`--labels`, the file that holds them."""


def read_labels(path: Path) -> NDArray[Any]:
    """The file's only array, or else the one called `labels`."""
    arrays = read_arrays(path)
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    if "labels" not in arrays:
        raise InputError(
            f"{path} holds the arrays {list(arrays)}; save the labels alone, or call them 'labels'"
        )
    return arrays["labels"]


def labels_for(inputs: Path | None, path: Path | None) -> NDArray[Any] | None:
    """The labels, if there are any. Made-up inputs have none."""
    if path and not inputs:
        raise InputError("--labels needs the samples that they belong to; give those as --inputs")
    return read_labels(path) if path else None


def accuracy_text(
    runs: Sequence[Outputs], ports: Sequence[TensorInfo], labels: NDArray[Any]
) -> str:
    """As in "97.50%", for outputs as `Model.run` gives them."""
    real = [{x.name: _dequantized(run[x.name], x) for x in ports} for run in runs]
    classes = next((x.labels for x in ports if x.labels), None)
    return f"{accuracy(real, labels, classes):.2%}"


def _dequantized(output: Any, port: TensorInfo) -> Any:
    if not port.quantization:
        return output
    return (output.astype(float) - port.quantization.zero_point) * port.quantization.scale
