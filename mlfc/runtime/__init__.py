"""Loads an archive and runs it. `include` and `src` hold the C that ships inside one."""

from mlfc.runtime.loading import load
from mlfc.runtime.model import Model

__all__ = ["Model", "load"]
