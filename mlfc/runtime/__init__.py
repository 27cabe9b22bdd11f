"""Loads an archive and runs it. `include` and `src` hold the C that ships inside one."""

from mlfc.runtime.model import Model, load

__all__ = ["Model", "load"]
