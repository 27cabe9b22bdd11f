"""An ONNX backend, which compiles a model for the shapes of the inputs that it is given."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from mlfc.build import build
from mlfc.errors import InputError, OptionError
from mlfc.frontend import ModelSource
from mlfc.frontend.arguments import UnknownValueError
from mlfc.frontend.reader import read_model
from mlfc.runtime import Model, load
from mlfc.tir.dtype import Array

__all__ = ["Prepared", "prepare", "run_model", "supports_device"]


class Prepared:
    """What `prepare` returns. `specialised` names the inputs whose values are compiled in."""

    def __init__(self, model: ModelSource, options: Mapping[str, Any]) -> None:
        self._source, self._options = read_model(model), options
        self._compiled: dict[Hashable, Model] = {}
        self.specialised: tuple[str, ...] = ()

    def run(self, inputs: Sequence[Any] | Mapping[str, Any]) -> tuple[Any, ...]:
        graph = self._source.graph
        if not isinstance(inputs, Mapping):
            weights = {x.name for x in graph.initializer}
            names = [x.name for x in graph.input if x.name not in weights]
            if len(inputs) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        arrays = {
            name: np.asarray(x)
            for name, x in inputs.items()
            if isinstance(x, np.ndarray | np.generic)
        }
        model = self._model_for(arrays)
        results = model.run({info.name: arrays[info.name] for info in model.inputs})
        return tuple(results[info.name] for info in graph.output)

    def _model_for(self, arrays: Mapping[str, Array]) -> Model:
        shapes = {name: array.shape for name, array in arrays.items()}
        while True:
            constants = {name: arrays[name] for name in self.specialised}
            key = *shapes.items(), *(array.tobytes() for array in constants.values())
            if key in self._compiled:
                return self._compiled[key]
            try:
                library = build(self._source, shapes=shapes, constants=constants, **self._options)
                self._compiled[key] = load(library, threads=self._options.get("threads"))
            except UnknownValueError as error:
                # Axes and sizes are scalars or lists. Anything larger is data.
                if not error.inputs or any(arrays[name].ndim > 1 for name in error.inputs):
                    raise
                self.specialised += error.inputs


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: ModelSource, device: str = "CPU", **options: Any) -> Prepared:
    """`options` go to `mlfc.build`, which is called when the first inputs show their shapes."""
    if not supports_device(device):
        raise OptionError(f"the device is {device!r}; give 'CPU', and choose a back end by target=")
    return Prepared(model, options)


def run_model(
    model: ModelSource,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    **options: Any,
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)
