"""Loads an archive and runs it. `include` holds the C headers that ship inside one."""

from mlfc.runtime.model import Model, load

__all__ = ["Model", "load"]
