"""mlfc compiles ONNX and TFLite models to Model Library Format archives, and runs them."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mlfc.errors import ArchiveError, Error, InputError, ModelError, OptionError, UnsupportedError
from mlfc.library import Library, export
from mlfc.runtime import Model, load
from mlfc.support.forking import fork_waits

if TYPE_CHECKING:
    from mlfc.build import build
    from mlfc.frontend.onnx.custom import register_op
    from mlfc.quantize import quantize
    from mlfc.session import InferenceSession
    from mlfc.tune import tune

__all__ = [
    "ArchiveError",
    "Error",
    "InferenceSession",
    "InputError",
    "Library",
    "Model",
    "ModelError",
    "OptionError",
    "UnsupportedError",
    "build",
    "export",
    "load",
    "quantize",
    "register_op",
    "tune",
]

_COMPILER = {
    "InferenceSession": "mlfc.session",
    "build": "mlfc.build",
    "quantize": "mlfc.quantize",
    "register_op": "mlfc.frontend.onnx.custom",
    "tune": "mlfc.tune",
}
"""The names that are imported on first use, so that running an archive never imports onnx."""
_MODULES = ("backend", "tensor", "tuning")
"""The public modules that are imported on first use."""


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in (*_MODULES, *_COMPILER):
            raise AttributeError(f"module 'mlfc' has no attribute {name!r}")
        with fork_waits():
            module = importlib.import_module(_COMPILER.get(name, f"mlfc.{name}"))
        return module if name in _MODULES else getattr(module, name)

    def __setattr__(self, name: str, value: object) -> None:
        # Importing a submodule binds its name here, which would hide the function of that name.
        if not (name in _COMPILER and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_COMPILER, *_MODULES})


sys.modules[__name__].__class__ = _Package
