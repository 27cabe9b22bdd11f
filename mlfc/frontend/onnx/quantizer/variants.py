"""What every mode of quantising offers: one model for each choice of its layers' precisions."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from mlfc.frontend.onnx.reference import Model

FLOAT = "float32"
"""The precision of a layer that is not quantised."""

Precisions = Mapping[str, str]
"""By the name of a layer. One that is not listed has its narrowest."""


class Precision(NamedTuple):
    """A precision that a layer can have, and the bytes that it takes beyond the narrowest."""

    name: str
    flash_bytes: int
    ram_bytes: int


class Variants(Protocol):
    """A model that has been quantised once, from which any mixture is quick to make."""

    @property
    def layers(self) -> Mapping[str, list[Precision]]:
        """The precisions of each layer, from the narrowest to `FLOAT`."""

    def model(self, precisions: Precisions) -> Model:
        """The model with those precisions, and the float model's ports."""
