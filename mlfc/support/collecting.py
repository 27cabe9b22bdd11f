"""Keeps Python's garbage collector from searching the compiler's many small objects for cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARE_COLLECTION = 1_000_000
"""A threshold for the youngest generation."""


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raises the threshold for a block, unless it is high already or collection is off."""
    young, *older = gc.get_threshold()
    if not 0 < young < RARE_COLLECTION:
        yield
        return
    gc.set_threshold(RARE_COLLECTION, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
